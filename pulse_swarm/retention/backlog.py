"""What a server keeps behind the newest anchor for peers that are still on their way there."""

from collections.abc import Callable

from pulse_swarm.protocol.records import Anchor
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.history import History

DEPTH = 2  # older anchors that are kept while they are being fetched
PATCH_BYTES = 8  # a parameter, of the patches that lead on from them


class Backlog:
    def __init__(self, history: History) -> None:
        self._history = history
        self._behind: Anchor | None = None
        self._patches: list[tuple[int, Ref]] = []

    def anchors(self, in_demand: Callable[[Ref], bool]) -> list[Ref]:
        return [anchor.payload for anchor in self._history.anchors[:-1] if in_demand(anchor.payload)][-DEPTH:]

    def after(self, round: int) -> list[Ref]:
        """The patches that lead on from a round, as far back as any are kept."""
        chain = self._history.chain
        if chain.anchor is None or round >= chain.anchor.round:
            return []
        if chain.anchor != self._behind:
            self._behind, self._patches = chain.anchor, []
            budget = PATCH_BYTES * chain.run.spec.model.parameters
            for version in self._history.versions_back(chain.anchor.round):
                if (budget := budget - version.patch.size) < 0:
                    break
                self._patches.append((version.round, version.patch))
        return [ref for made, ref in self._patches if made > round]
