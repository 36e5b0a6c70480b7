"""The weights that rank 0's peer works on, and how they come from and go back to the job's ranks."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pulse_swarm.integrations import shards
from pulse_swarm.integrations.masters import Masters
from pulse_swarm.integrations.ranks import Ranks


class JobWeights:
    """Whole masters are the peer's own. For sharded ones it has a copy in rank 0's host memory."""

    def __init__(self, masters: Masters, ranks: Ranks) -> None:
        self._masters, self._ranks = masters, ranks
        self.is_sharded = shards.is_sharded(masters.trained.values())
        self.weights: Mapping[str, Tensor] = {}
        if not self.is_sharded:
            self.weights = masters.weights
        elif ranks.leads:
            self.weights = {name: torch.zeros(t.shape, device="cpu") for name, t in masters.trained.items()}

    def load(self, theta: Mapping[str, Tensor]) -> None:
        """For the peer's thread."""
        if not self.is_sharded:
            self._masters.load(theta)
            return
        for name, weight in self.weights.items():
            weight.copy_(theta[name])

    @torch.no_grad()
    def gather(self) -> None:
        """For the loop's thread on every rank, like `spread`."""
        with self._ranks.together("step"):
            for name, tensor in self._masters.trained.items():
                whole = shards.whole(tensor, torch.float32)
                if self._ranks.leads:
                    self.weights[name].copy_(whole)

    @torch.no_grad()
    def spread(self) -> None:
        """Give every rank's module what the peer has made of the weights."""
        self._masters.synchronize()
        if self._ranks.many or self.is_sharded:
            self._masters.mend_optimizer()
            with self._ranks.together("step"):
                for name, tensor in self._masters.trained.items():
                    shards.receive(tensor, self.weights[name] if self._ranks.leads else None)
        self._masters.write_back()
