"""The rules for which old versions the servers keep, and the messages in which they say what they have.

The owner's rules travel in these messages and not in the log. An amendment waits for the next commit and uses
up a round, whereas a pin has to act before its round is pruned, and also on a run that has ended.
"""

from collections.abc import Iterable, Sequence
from typing import Annotated, Literal, get_args

from pydantic import Field

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Signed
from pulse_swarm.protocol.invites import Pass
from pulse_swarm.protocol.reports import Score
from pulse_swarm.protocol.spec import Ref, RunSpec
from pulse_swarm.protocol.wire import Count, Hash, Message, PeerId

BUDGET_BYTES_PER_PARAMETER = 8  # three versions at the very least, and dozens while few weights have changed
CLOSEST = 4  # rounds between the newest versions of the series
MAX_PINS = 32
MAX_SCORES = 16
MAX_KEPT = 1024
MAX_TITLE, MAX_PASSAGE = 100, 2000

Reason = Literal["pinned", "best", "best of a scorer or task", "every", "series"]
_ORDER: tuple[Reason, ...] = get_args(Reason)


class About(Message):
    """What the run's page says of it, for anyone to read."""

    title: Annotated[str, Field(max_length=MAX_TITLE)] = ""
    description: Annotated[str, Field(max_length=MAX_PASSAGE)] = ""
    how_to_join: Annotated[str, Field(max_length=MAX_PASSAGE)] = ""


class Keeping(Message):
    """The owner's rules, and all else that the owner can change without a commit."""

    number: Count = 0  # the highest holds
    every: Count = 0
    pinned: Annotated[tuple[Count, ...], Field(max_length=MAX_PINS)] = ()
    budget: Count | None = None  # in bytes
    about: About = About()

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


class SwapKept(Message):
    rules: SignedKeeping | None = None


class Kept(Message):
    """A server's answer, and the record in its home."""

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
        """With these rules in place of the present ones, if they are newer and the owner has signed them."""
        newer = signed and signed.body.number > self.rules.number
        if signed and newer and signed.signer == chain.run.spec.owner and signed.holds(chain.run.id):
            return self.model_copy(update={"signed": signed})
        return self

    def with_scores(self, scores: Iterable[BestScore], chain: Chain) -> "Kept":
        """Each scorer's best on each task. Scores on different tasks don't compare, so a later task's lead.

        The trainers' own score, which has the run's id as its peer, leads any that one peer has measured alone.
        """

        def task(best: BestScore) -> int:
            return sum(
                bool(change.name) and change.start <= best.score.round for change in chain.task_changes
            )

        def merit(best: BestScore) -> tuple[int, bool, float, int, bytes]:
            # The base model may be all that trainers have had time for, and must not hide better rounds.
            checked = best.peer == chain.run.id and best.score.round > 0
            return task(best), checked, best.score.accuracy, -best.score.round, best.peer

        leading: dict[tuple[bytes, int], BestScore] = {}
        for best in sorted({*self.scores, *scores}, key=merit, reverse=True):
            if best.peer not in chain.revoked:
                leading.setdefault((best.peer, task(best)), best)
        return self.model_copy(update={"scores": tuple(leading.values())[:MAX_SCORES]})

    def reason(self, round: int, anchor_round: int) -> Reason | None:
        """The most important reason to keep a round, or None. Rounds since the anchor are not thinned."""
        rules, scored = self.rules, [best.score.round for best in self.scores]
        holds = (
            round in rules.pinned,
            round in scored[:1],
            round in scored,
            rules.every and round % rules.every == 0,
            round < anchor_round and round % spacing(anchor_round - round) == 0,
        )
        return next((reason for reason, held in zip(_ORDER, holds, strict=True) if held), None)


def spacing(age: int) -> int:
    """How many rounds lie between the kept versions of this age, in the series that thins as rounds get older.

    The spacing is a power of two, so a round that has dropped out of the series is never wanted again.
    """
    return max(CLOSEST, 1 << max(0, age.bit_length() - 2))


def is_promised(reason: Reason) -> bool:
    """Whether a version kept for this reason stays even when the budget or the disk runs out."""
    return reason in ("pinned", "best")


def by_priority(versions: Iterable[KeptVersion], every: int) -> list[KeptVersion]:
    """Most important first. Within one reason, rounds that are divisible by a higher power of two come first,
    so that the versions which fit a budget are spread evenly over the run."""

    def priority(version: KeptVersion) -> tuple[int, int, int]:
        number = version.round // every if version.reason == "every" else version.round
        return -_ORDER.index(version.reason), number & -number, version.round

    return sorted(versions, key=priority, reverse=True)


def within(versions: Sequence[KeptVersion], budget: int) -> list[KeptVersion]:
    """As many versions from the front as fit the budget. The best and the pinned stay even if they do not."""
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
    return peer == chain.run.id or not chain.refusal(peer, shown, "trainer")
