"""FP32 master weights between a module and the optimizer that trains it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pulse_swarm.errors import PulseError
from pulse_swarm.integrations import shards
from pulse_swarm.integrations.ranks import Ranks
from pulse_swarm.sync.tensors import synchronize


class Masters:
    """A parameter of 32 bits or more is its own master. A narrower one would lose most updates to rounding.

    The peer works on `weights`. These are the masters themselves, or if those are sharded over the ranks of a job,
    a whole copy in rank 0's host memory.
    """

    def __init__(
        self, parameters: Mapping[str, nn.Parameter], optimizer: torch.optim.Optimizer, ranks: Ranks
    ) -> None:
        known = set(parameters.values())
        trained = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
        if not known.issuperset(trained):
            raise PulseError("the optimizer trains a tensor that is not the module's; give the whole module")
        self._optimizer, self._ranks = optimizer, ranks
        self._masters: dict[Tensor, Tensor] = {
            parameter: nn.Parameter(parameter.detach().float(), parameter.requires_grad)
            for parameter in parameters.values()
            if parameter.element_size() < 4
        }
        self._trained = {name: self._masters.get(p, p) for name, p in parameters.items()}
        self.is_sharded = shards.is_sharded(self._trained.values())
        self.weights = {name: tensor.detach() for name, tensor in self._trained.items()}
        if self.is_sharded and ranks.leads:
            self.weights = {name: torch.zeros(t.shape, device="cpu") for name, t in self._trained.items()}
        self._places = {p: (name, self._place(p)) for name, p in parameters.items()}

    def _place(self, parameter: Tensor) -> tuple[torch.device, int | None]:
        """Its address matters only where the peer works on the parameter's own memory."""
        copied = parameter in self._masters or shards.is_sharded([parameter])
        return parameter.device, None if copied else parameter.data_ptr()

    def require_unmoved(self, module: nn.Module) -> None:
        """`Module.to` and `fully_shard` give parameters new memory, and the run would go on with the old."""
        shards.reshard(module)
        present = set(module.parameters())
        for parameter, (name, place) in self._places.items():
            if parameter not in present or self._place(parameter) != place:
                raise PulseError(
                    f"parameter {name} has moved; move, cast or shard the module before wrapping its optimizer"
                )

    def synchronize(self) -> None:
        """The loop and the peer take turns with the weights, and may use different CUDA streams."""
        synchronize(self._trained)

    def take_over(self) -> None:
        """Have the optimizer train the masters, with whatever state it has so far."""
        state = self._optimizer.state
        for group in self._optimizer.param_groups:
            group["params"][:] = [self._masters.get(parameter, parameter) for parameter in group["params"]]
        for parameter, master in self._masters.items():
            if parameter in state:
                state[master] = {
                    key: value.float()
                    if isinstance(value, Tensor) and value.dtype == parameter.dtype
                    else value
                    for key, value in state.pop(parameter).items()
                }

    @torch.no_grad()
    def _mend_optimizer(self) -> None:
        """If the weights hold NaN or infinity, so do the optimizer's moments. Zero those, or no later step works."""
        if not all(shards.local(weight).sum().isfinite() for weight in self._trained.values()):
            for value in (value for state in self._optimizer.state.values() for value in state.values()):
                if isinstance(value, Tensor) and value.is_floating_point():
                    shards.local(value).nan_to_num_(0, 0, 0)

    def load(self, theta: Mapping[str, Tensor]) -> None:
        """Set `weights`, on the peer's thread. Sharded masters follow at the next `spread`."""
        if not self.is_sharded:
            self._mend_optimizer()
        for name, weight in self.weights.items():
            weight.copy_(theta[name])
        if not self.is_sharded:
            self.write_back()
            self.synchronize()

    @torch.no_grad()
    def gather(self) -> None:
        """Copy the shards into rank 0's `weights`. Every rank calls this on the loop's thread."""
        with self._ranks.together("step"):
            for name, tensor in self._trained.items():
                whole = shards.whole(tensor, torch.float32)
                if self._ranks.leads:
                    self.weights[name].copy_(whole)

    @torch.no_grad()
    def spread(self) -> None:
        """Copy rank 0's `weights` into every rank's module. Every rank calls this on the loop's thread."""
        self.synchronize()
        if self._ranks.many or self.is_sharded:
            self._mend_optimizer()
            with self._ranks.together("step"):
                for name, tensor in self._trained.items():
                    shards.receive(tensor, self.weights[name] if self._ranks.leads else None)
        self.write_back()

    def write_back(self) -> None:
        for parameter, master in self._masters.items():
            parameter.detach().copy_(master.detach())

    def read_gradients(self) -> None:
        for parameter, master in self._masters.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()

    def zero_gradients(self, set_to_none: bool) -> None:
        for parameter in self._masters:
            parameter.grad = (
                None if set_to_none or parameter.grad is None else parameter.grad.detach().zero_()
            )
