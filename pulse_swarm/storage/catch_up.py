"""Which payloads are retained, and the cheapest way through them to a sealed version."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.records import Snapshot, Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.history import History
from pulse_swarm.storage.payloads import Store

ROUNDS_BEHIND = 4  # of contributions kept behind a snapshot, so that a short lag never costs a snapshot


@dataclass
class _Read:
    """What has been read of a log since its newest snapshot, so that no call decodes a commit twice."""

    snapshot: Snapshot | None
    round: int
    payloads: dict[Ref, int] = field(default_factory=dict)
    spare: list[Ref] | None = None


_read: WeakKeyDictionary[History, _Read] = WeakKeyDictionary()


def _since_snapshot(history: History) -> _Read:
    snapshot = history.chain.snapshot
    floor = snapshot.round if snapshot else 0
    if history not in _read or _read[history].snapshot != snapshot:
        _read[history] = _Read(snapshot, floor)
    read = _read[history]
    for commit in history.commits(read.round):
        if commit.sealed and commit.sealed.round > floor:
            read.payloads[commit.sealed.patch] = commit.sealed.round
        read.payloads |= {entry.payload: commit.round for entry in commit.entries}
        read.round = commit.round
    return read


def essential(history: History) -> dict[Ref, int]:
    """What rebuilds the run, oldest first with its round: its files, the newest snapshot, and all since."""
    chain = history.chain
    floor = chain.snapshot_round
    rounds = dict.fromkeys(chain.files, 0)
    if chain.snapshot:
        rounds |= {chain.snapshot.anchor: floor, chain.snapshot.state: floor}
    rounds |= _since_snapshot(history).payloads
    if chain.seal:
        rounds[chain.seal.version.patch] = chain.round
    return rounds


def spare(history: History) -> list[Ref]:
    """What is kept behind the snapshot while there is room, because it is a cheaper way forward."""
    read = _since_snapshot(history)
    if read.spare is None:
        read.spare = _behind(history, read.snapshot) if read.snapshot else []
    return list(read.spare)


def _behind(history: History, snapshot: Snapshot) -> list[Ref]:
    rounds = range(max(1, snapshot.round - ROUNDS_BEHIND + 1), snapshot.round + 1)
    refs = [entry.payload for round in rounds for entry in history.commit(round).entries]
    budget = snapshot.anchor.size
    for version in history.versions_back(snapshot.round):
        budget -= version.patch.size
        if budget < 0:
            break
        refs.append(version.patch)
    return refs


def cost(refs: list[Ref], store: Store) -> int:
    return sum(ref.size for ref in refs if not store.holds(ref))


@dataclass(frozen=True)
class CatchUpPlan:
    """Start from the weights of round `start`, or from the anchor if there is one, and apply the patches."""

    start: int
    anchor: Snapshot | None
    versions: tuple[Version, ...]
    coded: bool = False  # the anchor is a patch from the base model

    @property
    def whole(self) -> Ref | None:
        """The safetensors file to which `patches` apply. With none, an anchor starts from the base model."""
        return self.anchor.anchor if self.anchor and not self.coded else None

    @property
    def patches(self) -> list[Ref]:
        return self.payloads[1:] if self.whole else self.payloads

    @property
    def payloads(self) -> list[Ref]:
        return ([self.anchor.anchor] if self.anchor else []) + [version.patch for version in self.versions]


def plans(history: History, store: Store, start: int, target: int) -> list[CatchUpPlan]:
    """Ways from `start` to the sealed round `target` over held or retained payloads, cheapest first."""
    retained = {*essential(history), *spare(history)}
    anchors = {snapshot.round: snapshot for snapshot in history.snapshots}
    found = []
    path: list[Version] = []
    round = target
    while True:
        anchor = anchors.get(round)
        if round == start:
            found.append(CatchUpPlan(round, None, tuple(reversed(path))))
        if anchor and (anchor.anchor in retained or store.holds(anchor.anchor)):
            found.append(
                CatchUpPlan(
                    round, anchor, tuple(reversed(path)), history.chain.run.spec.exchange.anchor_is_patch
                )
            )
        if kept := history.kept.get(round):
            found.append(CatchUpPlan(round, kept, tuple(reversed(path)), coded=True))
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
        oldest = history.chain.snapshot_round
        nearest = sorted(sorted(history.kept, key=lambda round: abs(round - target))[:4])
        others = f", or a kept one, such as {', '.join(map(str, nearest))}" if nearest else ""
        raise PulseError(f"round {target} has been pruned; choose a round from {oldest} on{others}")
    return found
