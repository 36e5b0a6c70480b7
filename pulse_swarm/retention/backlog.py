"""What a server keeps behind the newest snapshot for peers that are still on their way there."""

from collections.abc import Callable

from pulse_swarm.protocol.records import Snapshot
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.history import History

# Up to this many older snapshots are kept, and this many snapshots' worth of log. A peer with 1.5 times the
# downlink that rounds need has fallen at most 1.7 snapshots' worth behind by the time it has fetched one.
DEPTH = 2


class Backlog:
    def __init__(self, history: History) -> None:
        self._history = history
        self._behind: Snapshot | None = None
        self._payloads: list[tuple[int, Ref]] = []

    def snapshots(self, in_demand: Callable[[Ref], bool]) -> list[Ref]:
        """Those that are being fetched."""
        older = [(snapshot.state, snapshot.anchor) for snapshot in self._history.snapshots[:-1]]
        return [
            ref
            for parts in [parts for parts in older if any(map(in_demand, parts))][-DEPTH:]
            for ref in parts
        ]

    def after(self, round: int) -> list[Ref]:
        """The contributions and patches that lead on from a round, as far back as any are kept."""
        snapshot = self._history.chain.snapshot
        if snapshot is None or round >= snapshot.round:
            return []
        if snapshot != self._behind:
            self._behind, self._payloads = snapshot, self._walk(snapshot)
        return [ref for made, ref in self._payloads if made > round]

    def _walk(self, snapshot: Snapshot) -> list[tuple[int, Ref]]:
        """Each kind has a budget of its own, since a peer that follows patches needs no contributions."""
        payloads = []
        for_patches = for_contributions = DEPTH * snapshot.state.size
        for round in range(snapshot.round, 0, -1):
            version, entries = self._history.version(round), self._history.commit(round).entries
            for_patches -= version.patch.size if version else 0
            for_contributions -= sum(entry.payload.size for entry in entries)
            if for_patches < 0 and for_contributions < 0:
                break
            payloads += [(round, version.patch)] if version and for_patches >= 0 else []
            payloads += [(round, entry.payload) for entry in entries if for_contributions >= 0]
        return payloads
