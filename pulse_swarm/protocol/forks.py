"""Two histories for one run, which a voter makes if it is started from a backup or a copy of its home."""

from typing import Literal

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.paxos import BALLOT_STRIDE
from pulse_swarm.protocol.records import Certificate, Commit, SignedAmendment
from pulse_swarm.protocol.wire import Count, Message

FORKED = "the run has two histories"


class ForkRecord(Message):
    """What a home remembers of a fork."""

    other: Count = 0  # a voter has seen another history reach this round, and the owner has yet to choose
    excused: Count = 0  # the last round of the histories that the owner has given up
    recovering: bool = False
    given_up: bool = False  # this peer's own history

    @property
    def reason_to_halt(self) -> str | None:
        if self.recovering:
            return "it is being recovered; if `pulse-swarm recover` was cut short, run that again"
        if self.other:
            return (
                f"{FORKED}, because a voter was started from a backup or a copy; a peer holds the other up to "
                f"round {self.other}. The organiser has to stop the voter and run `pulse-swarm recover`"
            )
        return None


class TellFork(Message):
    certificate: Certificate


class Ruling(Message):
    """On the history that the certificate belongs to."""

    on: Literal["open", "kept", "given up"]


def is_decided(chain: Chain, certificate: Certificate) -> bool:
    return chain.has_majority(chain.vote(certificate.ballot, certificate.commit), certificate.signatures)


def proves_fork(chain: Chain, certificate: Certificate, ours: Commit | None) -> bool:
    """Whether the present voters have decided a commit that can never be in this history.

    `ours` is this history's commit of the same round, if it has one.
    """
    theirs = certificate.commit
    differs = ours != theirs if ours else theirs.round == chain.round + 1 and theirs.parent != chain.head
    return differs and is_decided(chain, certificate)


def decide_alone(voter: Identity, chain: Chain, amendment: SignedAmendment) -> Certificate:
    """A commit of nothing but the amendment, by a lone voter that is not running."""
    sealed = chain.seal.version if chain.seal else None
    commit = Commit(round=chain.round + 1, parent=chain.head, sealed=sealed, amendment=amendment)
    signature = voter.sign(chain.run.id, chain.vote(BALLOT_STRIDE, commit))
    return Certificate(commit=commit, ballot=BALLOT_STRIDE, signatures=((voter.id, signature),))
