"""Which payloads are retained, and the cheapest way through them to a sealed version."""

from collections import deque
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.chain import REPLAY_WINDOW
from pulse_swarm.protocol.records import Anchor, Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.history import History
from pulse_swarm.storage.payloads import Store

# Rounds whose contributions are kept whatever their size, so that a short lag costs no fresh start.
ROUNDS_BEHIND = 4


@dataclass
class _Read:
    """What has been read of a log since its newest anchor, so that no call decodes a commit twice."""

    anchor: Anchor | None
    round: int
    patches: dict[Ref, int] = field(default_factory=dict)
    spare: list[Ref] | None = None


@dataclass
class _Window:
    """The latest rounds' contributions, oldest first."""

    round: int = 0
    size: int = 0
    rounds: deque[tuple[int, list[Ref]]] = field(default_factory=deque)


_read: WeakKeyDictionary[History, _Read] = WeakKeyDictionary()
_windows: WeakKeyDictionary[History, _Window] = WeakKeyDictionary()


def _since_anchor(history: History) -> _Read:
    anchor, floor = history.chain.anchor, history.chain.anchor_round
    if history not in _read or _read[history].anchor != anchor:
        _read[history] = _Read(anchor, floor)
    read = _read[history]
    for commit in history.commits(read.round):
        if commit.sealed and commit.sealed.round > floor:
            read.patches[commit.sealed.patch] = commit.sealed.round
        read.round = commit.round
    return read


def replayable(history: History) -> deque[tuple[int, list[Ref]]]:
    """The rounds whose contributions servers keep while they have room, oldest first."""
    chain, window = history.chain, _windows.setdefault(history, _Window())
    floor = chain.snapshot.round - ROUNDS_BEHIND if chain.snapshot else chain.fresh.after
    budget = REPLAY_WINDOW * chain.run.spec.model.parameters
    last = min(chain.round - ROUNDS_BEHIND, chain.sealed_round)  # that may go for its size

    def trim() -> None:
        while window.rounds and (
            window.rounds[0][0] <= floor
            or (window.size > budget and window.rounds[0][0] <= last and not chain.taking_over)
        ):
            window.size -= sum(ref.size for ref in window.rounds.popleft()[1])

    for commit in history.commits(max(window.round, floor)):
        window.rounds.append((commit.round, refs := commit.whole_contributions()))
        window.round, window.size = commit.round, window.size + sum(ref.size for ref in refs)
        trim()
    trim()
    return window.rounds


def essential(history: History) -> dict[Ref, int]:
    """What a run must not lose, oldest first with its round: its files, the newest anchor and the patches since.
    The contributions of rounds that are not sealed yet come last."""
    chain = history.chain
    rounds = dict.fromkeys(chain.files, 0)
    if chain.anchor:
        rounds[chain.anchor.payload] = chain.anchor.round
    rounds |= _since_anchor(history).patches
    if chain.seal:
        rounds[chain.seal.version.patch] = chain.round
    for round, refs in replayable(history):
        rounds |= dict.fromkeys(refs if round > chain.sealed_round else (), round)
    return rounds


def spare(history: History) -> list[Ref]:
    """What is kept while there is room: patches that are a cheaper way forward than the anchor, and whatever
    rebuilds the outer state."""
    read, chain = _since_anchor(history), history.chain
    if read.spare is None:
        read.spare = _behind(history, read.anchor) if read.anchor else []
    state = [chain.snapshot.state] if chain.snapshot and chain.taking_over else []
    return [*read.spare, *state, *(ref for _, refs in replayable(history) for ref in refs)]


def _behind(history: History, anchor: Anchor) -> list[Ref]:
    refs, budget = [], anchor.payload.size
    for version in history.versions_back(anchor.round):
        budget -= version.patch.size
        if budget < 0 and version.round <= anchor.round - ROUNDS_BEHIND:
            break
        refs.append(version.patch)
    return refs


def cost(refs: list[Ref], store: Store) -> int:
    return sum(ref.size for ref in refs if not store.holds(ref))


@dataclass(frozen=True)
class CatchUpPlan:
    """Start from the weights of round `start`, or from the anchor if there is one, and apply the patches."""

    start: int
    anchor: Anchor | None
    versions: tuple[Version, ...]

    @property
    def whole(self) -> Ref | None:
        """The safetensors file to which `patches` apply. With none, an anchor starts from the base model."""
        return self.anchor.payload if self.anchor and self.anchor.whole else None

    @property
    def patches(self) -> list[Ref]:
        return self.payloads[1:] if self.whole else self.payloads

    @property
    def payloads(self) -> list[Ref]:
        return ([self.anchor.payload] if self.anchor else []) + [version.patch for version in self.versions]


def plans(history: History, store: Store, start: int, target: int) -> list[CatchUpPlan]:
    """Ways from `start` to the sealed round `target` over held or retained payloads, cheapest first."""
    retained = {*essential(history), *spare(history)}
    anchors = {anchor.round: anchor for anchor in history.anchors}
    found = []
    path: list[Version] = []
    round = target
    while True:
        anchor = anchors.get(round)
        if round == start:
            found.append(CatchUpPlan(round, None, tuple(reversed(path))))
        if anchor and (anchor.payload in retained or store.holds(anchor.payload)):
            found.append(CatchUpPlan(round, anchor, tuple(reversed(path))))
        if kept := history.kept.get(round):
            found.append(CatchUpPlan(round, kept, tuple(reversed(path))))
        version = history.version(round) if round != start else None
        if version is None or not (version.patch in retained or store.holds(version.patch)):
            return sorted(found, key=lambda plan: cost(plan.payloads, store))
        path.append(version)
        round = version.base


def local_plan(history: History, store: Store, target: int) -> CatchUpPlan | None:
    """A way from the base model to `target` that needs no network."""
    return next((plan for plan in plans(history, store, 0, target) if not cost(plan.payloads, store)), None)


def digest_at(history: History, round: int) -> bytes:
    if (digest := history.digest(round)) is None:
        newest = history.chain.sealed_round
        raise PulseError(f"round {round} has no sealed version; the newest is round {newest}")
    return digest


def require_plans(history: History, store: Store, target: int) -> list[CatchUpPlan]:
    """Ways to `target` for a peer that has only the base model."""
    digest_at(history, target)
    found = plans(history, store, 0, target)
    if not found:
        oldest = history.chain.anchor_round
        nearest = sorted(sorted(history.kept, key=lambda round: abs(round - target))[:4])
        others = f", or a kept one, such as {', '.join(map(str, nearest))}" if nearest else ""
        raise PulseError(f"round {target} has been pruned; choose a round from {oldest} on{others}")
    return found
