"""Single-decree Paxos for one round's commit: its messages, an acceptor's state and a proposer's ballot."""

from dataclasses import dataclass, field
from typing import Self

from pulse_swarm.protocol.records import Commit, Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.wire import Count, Message, Signature

BALLOT_STRIDE = 8  # ballot = attempt * 8 + the proposer's seat, so no two voters share one


class Prepare(Message):
    round: Count
    ballot: Count


class Accept(Message):
    round: Count
    ballot: Count
    commit: Commit


class Promise(Message):
    round: Count
    ballot: Count
    accepted: Accept | None
    sealed: Version | None


class Accepted(Message):
    round: Count
    ballot: Count
    signature: Signature


class Outbid(Message):
    round: Count
    ballot: Count


class Votes(Message):
    """All that a voter has bound itself to in the open round. It is on disk before any reply leaves.

    A voter signs a seal only before its first promise. Any quorum of promises therefore shows a seal that
    a majority signed, the commit names it, and the next patch starts from it: sealed versions form one line.
    """

    round: Count = 0
    promised: Count = 0
    accepted: Accept | None = None
    witnessed: Version | None = None
    sealed: Version | None = None

    def admits(self, ballot: int) -> bool:
        return ballot >= self.promised

    def promise(self, ballot: int) -> Self:
        return self.model_copy(update={"promised": ballot})

    def accept(self, request: Accept) -> Self:
        return self.model_copy(update={"promised": request.ballot, "accepted": request})


class UncertainVotes:
    """Payloads named by votes whose write failed. Such a write may have landed all the same, and a restart
    would then stand by those votes, so the payloads stay until a write succeeds or the round is over."""

    def __init__(self) -> None:
        self._round = 0
        self._payloads: set[Ref] = set()

    def note(self, votes: Votes, stored: bool) -> None:
        if stored or votes.round != self._round:
            self._round, self._payloads = votes.round, set()
        if not stored:
            self._payloads.update(votes.accepted.commit.payloads() if votes.accepted else ())
            self._payloads.update([votes.sealed.patch] if votes.sealed else ())

    def payloads(self, round: int) -> set[Ref]:
        return self._payloads if round == self._round else set()


@dataclass
class Ballot:
    """A proposer's attempt. It is never stored: after a crash the proposer starts a higher one."""

    number: int
    sent_at: float
    promises: dict[bytes, Promise] = field(default_factory=dict)
    request: Accept | None = None
    signatures: dict[bytes, bytes] = field(default_factory=dict)

    def inherited(self) -> Commit | None:
        """The commit that may already be decided, and so must be proposed again."""
        accepted = [promise.accepted for promise in self.promises.values() if promise.accepted]
        return max(accepted, key=lambda request: request.ballot).commit if accepted else None

    def sealed(self) -> Version | None:
        """The version that a majority may have signed, and so must be named."""
        return next((promise.sealed for promise in self.promises.values() if promise.sealed), None)
