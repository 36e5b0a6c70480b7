"""Which old versions a run's hubs keep. This lies beside the log, so that older peers need not read it."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.invites import Pass
from pulse_swarm.protocol.presence import Score
from pulse_swarm.protocol.spec import Ref, RunSpec
from pulse_swarm.protocol.wire import Count, Extension, Hash, Message, PeerId

BUDGET_BYTES_PER_PARAMETER = 8  # three versions at the very least, and dozens while few weights have changed
CLOSEST = 4  # rounds between the newest versions of the series
MAX_PINS = 32
MAX_SCORES = 16
MAX_KEPT = 1024

Reason = Literal["pinned", "best", "best of a scorer or task", "every", "series"]
_ORDER: tuple[Reason, ...] = get_args(Reason)


class Keeping(Message):
    """The owner's rules."""

    number: Count = 0  # the highest holds
    every: Count = 0
    pinned: Annotated[tuple[Count, ...], Field(max_length=MAX_PINS)] = ()
    budget: Count | None = None  # in bytes

    def budget_for(self, spec: RunSpec) -> int:
        return BUDGET_BYTES_PER_PARAMETER * spec.model.parameters if self.budget is None else self.budget


SignedKeeping = Signed[Keeping]


class BestScore(Message):
    peer: PeerId
    score: Score


class KeptVersion(Message):
    round: Count
    digest: Hash
    reason: Reason
    patch: Ref | None  # from the base model; None while the log's own payloads still lead to the round


class SwapKept(Extension):
    rules: SignedKeeping | None = None


class Kept(Message):
    """A hub's answer, and the record in its home."""

    signed: SignedKeeping | None = None
    scores: Annotated[tuple[BestScore, ...], Field(max_length=MAX_SCORES)] = ()  # the best comes first
    versions: Annotated[tuple[KeptVersion, ...], Field(max_length=MAX_KEPT)] = ()

    @property
    def rules(self) -> Keeping:
        return self.signed.body if self.signed else Keeping()

    @property
    def best(self) -> Score | None:
        return self.scores[0].score if self.scores else None

    def with_rules(self, signed: SignedKeeping | None, chain: Chain) -> "Kept":
        """Unchanged, unless they are newer and the owner's."""
        newer = signed and signed.body.number > self.rules.number
        if signed and newer and signed.signer == chain.run.spec.owner and signed.holds(chain.run.id):
            return self.model_copy(update={"signed": signed})
        return self

    def with_scores(self, scores: Iterable[BestScore], chain: Chain) -> "Kept":
        """Each scorer's best on each task. Scores on different tasks don't compare, so a later task's lead."""

        def task(best: BestScore) -> int:
            return sum(
                bool(change.name) and change.start <= best.score.round for change in chain.task_changes
            )

        def merit(best: BestScore) -> tuple[int, float, int, bytes]:
            return task(best), best.score.accuracy, -best.score.round, best.peer

        leading: dict[tuple[bytes, int], BestScore] = {}
        for best in sorted({*self.scores, *scores}, key=merit, reverse=True):
            if best.peer not in chain.revoked:
                leading.setdefault((best.peer, task(best)), best)
        return self.model_copy(update={"scores": tuple(leading.values())[:MAX_SCORES]})

    def reason(self, round: int, edge: int) -> Reason | None:
        """The weightiest reason to keep a round, when those from `edge` on can be rebuilt anyway."""
        rules, scored = self.rules, [best.score.round for best in self.scores]
        holds = (
            round in rules.pinned,
            round in scored[:1],
            round in scored,
            rules.every and round % rules.every == 0,
            round < edge and round % spacing(edge - round) == 0,
        )
        return next((reason for reason, held in zip(_ORDER, holds, strict=True) if held), None)


def spacing(age: int) -> int:
    """The series has two versions for each doubling of age. Spacings are powers of two, so it only ever thins."""
    return max(CLOSEST, 1 << max(0, age.bit_length() - 2))


def is_promised(reason: Reason) -> bool:
    return reason in ("pinned", "best")


def by_worth(versions: Iterable[KeptVersion], every: int) -> list[KeptVersion]:
    """Among equals the roundest numbers come first, so that what a budget leaves is spread over the run."""

    def worth(version: KeptVersion) -> tuple[int, int, int]:
        number = version.round // every if version.reason == "every" else version.round
        return -_ORDER.index(version.reason), number & -number, version.round

    return sorted(versions, key=worth, reverse=True)


def within(versions: Sequence[KeptVersion], budget: int) -> list[KeptVersion]:
    """The first that fit. The best and the pinned stay even if they don't."""
    kept = []
    for version in versions[:MAX_KEPT]:
        budget -= version.patch.size if version.patch else 0
        if budget >= 0 or is_promised(version.reason) or not version.patch:
            kept.append(version)
    return kept


def may_score(chain: Chain, peer: bytes, shown: Pass | None) -> bool:
    """Whether the owner trusts the peer to train. An open run lets anyone, so there only named peers count."""
    if chain.run.spec.settings.open:
        return peer in (*chain.voters, *chain.verifiers) and peer not in chain.revoked
    return not chain.refusal(peer, shown, "trainer")
