"""What the log holds: commits with their certificates, and the seal of the newest round."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.invites import Ticket
from pulse_swarm.protocol.memory import Memory
from pulse_swarm.protocol.rate_scale import MAX_CROWD, MeanReward, RateScale
from pulse_swarm.protocol.spec import MAX_SLICES, Rate, Ref, TaskSpec, Voters, Weights
from pulse_swarm.protocol.wire import Count, Hash, Message, PeerId, Signature, Text

MAX_ENTRIES = 1024
MAX_ADMISSIONS = 256
MAX_BOOTSTRAPS = 8
COPIES = 2  # holders of a slice


class Entry(Message):
    peer: PeerId
    payload: Ref
    reward: MeanReward | None = None  # as its trainer reported it
    parts: Hash | None = None  # where it went to holders in slices: the hash of their manifest


class Slice(Message):
    """Who holds a slice in the round after a version."""

    holders: Annotated[tuple[Count, ...], Field(max_length=COPIES)]  # places in the version's `holders`
    since: Count  # the round from whose weights they started afresh


class Version(Message):
    """The weights after a round. `digest` names the BF16 weights and `state` the FP32 outer state. `patch` leads
    to them from round `base`, which is the last sealed round before."""

    round: Count
    digest: Hash
    state: Hash
    base: Count
    patch: Ref
    scale: RateScale = RateScale()  # of the next round
    memory: Memory = Memory()
    # Where the trainers take the outer step in slices:
    holders: Annotated[tuple[PeerId, ...], Field(max_length=COPIES * MAX_SLICES)] = ()
    slices: Annotated[tuple[Slice, ...], Field(max_length=MAX_SLICES)] = ()
    missed: Annotated[
        tuple[Count, ...], Field(max_length=MAX_SLICES)
    ] = ()  # slices sealed without their work

    @model_validator(mode="after")
    def _names_its_holders(self) -> Self:
        if any(place >= len(self.holders) for each in self.slices for place in each.holders):
            raise ValueError("a slice has a holder that the version does not list")
        return self

    def holders_of(self, index: int) -> tuple[bytes, ...]:
        return tuple(self.holders[place] for place in self.slices[index].holders)

    def held_by(self, peer: bytes) -> list[int]:
        return [index for index in range(len(self.slices)) if peer in self.holders_of(index)]


class Anchor(Message):
    """A sealed round's BF16 weights as one payload. It makes older patches unnecessary."""

    round: Count
    digest: Hash
    payload: Ref
    whole: bool = False  # a safetensors file, and not a patch from the base model


class Snapshot(Message):
    """What a log of codec 1 or 2 has in place of an anchor: one with the FP32 outer `state` of its round."""

    round: Count
    digest: Hash
    state: Ref
    anchor: Ref


class Admission(Message):
    peer: PeerId
    ticket: Ticket


class Rollback(Message):
    """An earlier version's weights, as a patch from the base model. The commit's round ends on them."""

    round: Count
    digest: Hash
    patch: Ref


class TaskChange(Message):
    """What trainers work on from round `start`. None leaves a thing as it is by then."""

    start: Count
    name: Text | None = None
    task: TaskSpec | None = None  # goes with `name`; with none, that names a built-in task
    prompts_per_step: Annotated[int, Field(ge=1, le=4096)] | None = None
    group_size: Annotated[int, Field(ge=2, le=1024)] | None = None
    weights: Weights = ()  # of all the sources of a mix


class RuleChange(Message):
    """New values for the settings of the same names. None leaves one as it is."""

    max_crowd: Annotated[int, Field(ge=1, le=MAX_CROWD)]
    outer_lr: Annotated[float, Field(gt=0, le=10)] | None = None
    outer_momentum: Annotated[float, Field(ge=0, lt=1)] | None = None
    adam_beta1: Annotated[float, Field(ge=0, lt=1)] | None = None
    choose_prompts: bool | None = None


class Amendment(Message):
    """The owner's change to a run. It holds from the round after the commit that carries it."""

    number: Count
    voters: Voters | None = None
    lr: Rate | None = None
    rounds: Count | None = None
    revoke: PeerId | None = None  # a peer's key, or a ticket's
    verifiers: Annotated[tuple[PeerId, ...], Field(min_length=1, max_length=16)] | None = None
    rollback: Rollback | None = None
    task_change: TaskChange | None = None
    bootstraps: Annotated[tuple[PeerId, ...], Field(max_length=MAX_BOOTSTRAPS)] | None = None
    rule: RuleChange | None = None
    slices: Annotated[int, Field(ge=1, le=MAX_SLICES)] | None = None  # the trainers replace the verifiers

    def payloads(self) -> list[Ref]:
        task = self.task_change.task if self.task_change else None
        return ([self.rollback.patch] if self.rollback else []) + ([task.examples] if task else [])


SignedAmendment = Signed[Amendment]


class Commit(Message):
    """What the voters decide in a round: above all, which contributions count."""

    round: Count
    parent: Hash
    entries: Annotated[tuple[Entry, ...], Field(max_length=MAX_ENTRIES)] = ()
    sealed: Version | None = None  # the round before, if it was sealed
    snapshot: Snapshot | None = None
    admissions: Annotated[tuple[Admission, ...], Field(max_length=MAX_ADMISSIONS)] = ()
    amendment: SignedAmendment | None = None
    anchor: Anchor | None = None
    restart: bool = False  # of the outer state, from the sealed weights; see `Chain.fresh`

    def whole_contributions(self) -> list[Ref]:
        """Those that went to the voters, and not to holders in parts."""
        return [entry.payload for entry in self.entries if not entry.parts]

    def payloads(self) -> list[Ref]:
        """What a voter holds on disk before it accepts this commit."""
        refs = self.whole_contributions()
        if self.sealed:
            refs.append(self.sealed.patch)
        if self.anchor:
            refs.append(self.anchor.payload)
        return refs + (self.amendment.body.payloads() if self.amendment else [])


class Vote(Message):
    """What a voter signs when it accepts a commit."""

    voters: Voters
    round: Count
    ballot: Count
    commit: Hash


class Sealing(Message):
    """What a voter signs to seal a version. A trainer's attestation can never pass for it."""

    voters: Voters
    version: Version


Signatures = Annotated[tuple[tuple[PeerId, Signature], ...], Field(max_length=5)]


class Certificate(Message):
    commit: Commit
    ballot: Count
    signatures: Signatures


class Seal(Message):
    version: Version
    signatures: Signatures
