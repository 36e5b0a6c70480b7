"""Which of a module's parameters is which of a run's tensors."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.integrations import lora, shards
from pulse_swarm.models.adapters import PREFIX, merged
from pulse_swarm.node.base_model import BaseModel, fetch_whole_model
from pulse_swarm.node.process import compute
from pulse_swarm.sync import digest

if TYPE_CHECKING:
    from pulse_swarm.net.interfaces import PayloadAccess

# What DistributedDataParallel, torch.compile and activation checkpointing put into names.
_WRAPPERS = ("module", "_orig_mod", "_checkpoint_wrapped_module")


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS).removeprefix(PREFIX)


def bind(module: nn.Module, run: Mapping[str, Tensor], merging: bool = False) -> dict[str, nn.Parameter]:
    """The parameter for each of the run's tensors. Frozen parameters may stay outside the run.

    So may LoRA adapters of the run's tensors, if the caller is `merging` them into those.
    """
    shards.reshard(module)
    shards.require_supported(module)
    exact = dict(module.named_parameters(remove_duplicate=False))
    unwrapped = {
        _unwrapped(name): parameter for name, parameter in (exact | lora.saved_names(module)).items()
    }
    buffers = {_unwrapped(name) for name, _ in module.named_buffers()}
    bound: dict[str, nn.Parameter] = {}
    names: dict[nn.Parameter, str] = {}
    remedy = "use the run's own model, or found the run on this one's named_parameters()"
    for name, tensor in run.items():
        parameter = exact.get(name, unwrapped.get(_unwrapped(name)))
        if parameter is None:
            kind = "a buffer" if _unwrapped(name) in buffers else "no parameter"
            raise PulseError(f"the run's tensor {name!r} is {kind} of this module; {remedy}")
        if parameter.shape != tensor.shape:
            raise PulseError(
                f"{name!r} has shape {list(parameter.shape)} here and {list(tensor.shape)} in the run; {remedy}"
            )
        if parameter in names:
            raise PulseError(f"{names[parameter]!r} and {name!r} are tied here but not in the run; {remedy}")
        bound[name], names[parameter] = parameter, name
    adapters = {p for adapter in lora.adapters_of(module, names) for p in (adapter.down, adapter.up)}
    if adapters and not merging:
        raise PulseError(
            "this is a PEFT model, and the run trains the whole model; found one on the adapter's folder, "
            "since merging an adapter into BF16 weights rounds its small changes away"
        )
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and parameter not in names and parameter not in adapters:
            raise PulseError(f"the run has no tensor for the parameter {name!r}; freeze it, or {remedy}")
    return bound


async def require_runs_adapter(module: nn.Module, swarm: "PayloadAccess", base: BaseModel) -> None:
    """If the run trains a LoRA adapter, the module must scale it alike and have the same frozen weights."""
    if not (adapted := swarm.run.spec.adapts):
        return
    lora.require_runs_scaling(module, base.folder)
    named = module.named_parameters()
    frozen = {_unwrapped(name).replace(".base_layer", ""): p for name, p in named if ".lora_" not in name}
    # The digest spares a download. It can't match for weights that are sharded, quantised or in FP16.
    if await compute(_bf16_digest, frozen) != adapted.digest:
        runs = (await fetch_whole_model(swarm)).weights()
        if name := await compute(_first_difference, frozen, runs):
            raise PulseError(
                f"the run adapts {adapted.name!r}, and this model's {name} differs; load that model"
            )


def _bf16_digest(weights: Mapping[str, Tensor]) -> bytes | None:
    if any(type(weight) is not nn.Parameter for weight in weights.values()):
        return None
    is_bf16 = all(weight.dtype == torch.bfloat16 for weight in weights.values())
    return digest(
        weights if is_bf16 else {n: w.detach().to("cpu", torch.bfloat16) for n, w in weights.items()}
    )


def _first_difference(ours: Mapping[str, Tensor], runs: Mapping[str, Tensor]) -> str | None:
    """Compares this rank's shards. Quantised tensors are passed over, which leaves the embeddings and norms."""
    for name in sorted(ours.keys() & runs.keys()):
        weight, expected = ours[name], runs[name]
        if type(weight) not in (nn.Parameter, DTensor) or weight.dtype.itemsize < 2:
            continue
        if weight.shape != expected.shape:
            return name
        if isinstance(weight, DTensor):
            expected = distribute_tensor(expected, weight.device_mesh, weight.placements, src_data_rank=None)
        found, expected = (shards.local(t.detach()).to("cpu", torch.bfloat16) for t in (weight, expected))
        rtol, atol = (2**-7, 2**-24) if weight.dtype == torch.float16 else (0, 0)  # FP16 has rounded them too
        if not torch.allclose(found, expected, rtol, atol):
            return name
    return None


class CurrentWeights(Mapping[str, Tensor]):
    """A module's weights as they are now, in BF16, with adapters merged. Each is computed as it is read.

    Wrappers such as FSDP2 replace parameters, so this is made anew for each use. If it `is_sharded`, every
    rank has to read the same names in the same order.
    """

    def __init__(self, module: nn.Module, run: Mapping[str, Tensor], merging: bool = True) -> None:
        self._parameters = bind(module, run, merging)
        self._adapters: dict[Tensor, list[lora.Adapter]] = {}
        for adapter in lora.adapters_of(module, set(self._parameters.values())):
            self._adapters.setdefault(adapter.base, []).append(adapter)
        self.is_sharded = shards.is_sharded(module.parameters())

    def __getitem__(self, name: str) -> Tensor:
        parameter = self._parameters[name]
        if parameter not in self._adapters:
            return shards.whole(parameter, torch.bfloat16)
        weight = shards.whole(parameter, torch.float32)
        for adapter in self._adapters[parameter]:
            down, up = (shards.whole(half, torch.float32) for half in (adapter.down, adapter.up))
            weight = merged(weight, down, up, adapter.scaling, adapter.transposed)
        return weight.bfloat16()

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)


def shapes_of(weights: Mapping[str, Tensor]) -> dict[str, list[int]]:
    return {name: list(tensor.shape) for name, tensor in weights.items()}


def like(shapes: Mapping[str, list[int]]) -> dict[str, Tensor]:
    """All that binding needs of a run's tensors, for ranks that hold none of them."""
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
