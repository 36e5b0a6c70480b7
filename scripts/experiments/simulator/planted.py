"""Bugs to plant in the protocol, to show that the simulator would catch them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any
from unittest import mock

from pulse_swarm.protocol import slice_book
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.paxos import Accept, Ballot, Votes
from pulse_swarm.protocol.proposal import Proposal
from pulse_swarm.protocol.records import Amendment, Seal
from pulse_swarm.protocol.sealing import SealVote, SealVotes, Witness
from pulse_swarm.protocol.slice_book import SliceBook
from pulse_swarm.protocol.vote_recovery import VoteRecovery
from pulse_swarm.protocol.voter import Voter
from scripts.experiments.simulator.oracle import Violation
from scripts.experiments.simulator.schedule import play

_store, _count = Voter._store, SealVotes.count


def _store_all_but_promises(voter: Voter, votes: Votes) -> None:
    if votes == voter._votes.promise(votes.promised):
        voter._votes = votes
    else:
        _store(voter, votes)


def _accept_without_history(voter: Voter, request: Accept) -> bool:
    return all(map(voter._holds, request.commit.payloads()))


def _sign_unwitnessed(tally: SealVotes, voter: bytes, message: Witness | SealVote) -> Seal | None:
    if message.version.round == tally._chain.round:
        tally.agreed = tally.agreed or message.version
    return _count(tally, voter, message)


@dataclass(frozen=True)
class Bug:
    owner: object
    attribute: str
    replacement: Callable[..., Any]
    symptoms: tuple[str, ...]  # the kinds of Violation that it can lead to

    def planted(self) -> AbstractContextManager[object]:
        return mock.patch.object(self.owner, self.attribute, self.replacement)

    def catch(self, seeds: range) -> tuple[int, Violation] | None:
        with self.planted():
            for seed in seeds:
                try:
                    play(seed)
                except Violation as violation:
                    return seed, violation
        return None


_AMNESIA = ("broken promise", "forgotten vote", "reused ballot", "fork", "seal fork", "lost commit")
BUGS = {
    "ignores an inherited commit": Bug(Ballot, "inherited", lambda _: None, ("fork",)),
    "does not store a promise": Bug(
        Voter, "_store", _store_all_but_promises, ("broken promise", "reused ballot", "fork", "seal fork")
    ),
    "votes after losing its votes": Bug(VoteRecovery, "is_over", lambda _: True, _AMNESIA),
    "accepts without the payloads": Bug(Voter, "_can_accept", lambda *_: True, ("lost commit",)),
    "takes over without the history": Bug(Voter, "_can_accept", _accept_without_history, ("lost commit",)),
    "leaves a seal out of the commit": Bug(Voter, "_sealed", lambda *_: None, ("seal fork",)),
    "signs what no majority witnessed": Bug(SealVotes, "count", _sign_unwitnessed, ("seal fork",)),
    "overspends an invite": Bug(Chain, "has_room", lambda *_: True, ("admission",)),
    "rolls back to weights that it lacks": Bug(Amendment, "payloads", lambda _: [], ("lost commit",)),
    "waits for ever on verifiers that disagree": Bug(
        Proposal, "is_deadlocked", lambda *_: False, ("no progress",)
    ),
    "takes one holder's word": Bug(
        slice_book, "agreed", lambda claims, _: next(iter(claims.values())), ("piece",)
    ),
    "never replaces a holder": Bug(SliceBook, "_is_up", lambda *_: True, ("no progress",)),
    "never starts the outer state afresh": Bug(
        Proposal, "_is_restart_due", lambda *_: False, ("no progress",)
    ),
    "never recovers from lost votes": Bug(VoteRecovery, "is_over", lambda _: False, ("no progress",)),
}
