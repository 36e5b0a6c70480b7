"""Moving one tensor at a time between the ranks' shards and rank 0, so that no card holds the whole model."""

from collections.abc import Iterable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from pulse_swarm.errors import PulseError


def is_sharded(tensors: Iterable[Tensor]) -> bool:
    return any(isinstance(tensor, DTensor) for tensor in tensors)


def require_supported(module: nn.Module) -> None:
    """These hide the parameters, or leave stale ones in their place."""
    for name, parameter in module.named_parameters():
        if name.endswith("_flat_param") or hasattr(parameter, "_fsdp_flattened"):
            raise PulseError("FSDP1 (FullyShardedDataParallel) is not supported; use FSDP2's fully_shard")
        if hasattr(parameter, "ds_id"):
            raise PulseError("DeepSpeed's ZeRO-3 is not supported; use FSDP2 or DDP")
        if parameter.is_meta:
            raise PulseError(
                f"the parameter {name!r} is offloaded or not loaded yet; load the whole model first"
            )


def reshard(module: nn.Module) -> None:
    """After a forward pass with no backward one, FSDP2 shows whole copies in place of some parameters."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A collective, if the tensor is sharded."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().to(dtype)
    moved = cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type, dtype))  # it may be offloaded
    return moved.full_tensor()


def receive(target: Tensor, source: Tensor | None) -> None:
    """A collective that sets every rank's `target`, or its shard of it, to rank 0's whole `source`."""
    device = target.device_mesh.device_type if isinstance(target, DTensor) else target.device
    buffer = torch.empty(target.shape, dtype=target.dtype, device=device)
    if source is not None:
        buffer.copy_(source)
    dist.broadcast(buffer, 0)
    if isinstance(target, DTensor):
        buffer = distribute_tensor(buffer, target.device_mesh, target.placements, src_data_rank=None)
    local(target).copy_(local(buffer))


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
