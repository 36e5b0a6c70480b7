"""Choosing where a model runs, and how much of a GPU it may take."""

from typing import Any

import torch
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.models.driver import CONTEXT_BYTES, SPARE_BYTES, torch_remedy


def pick_device(name: str | None) -> torch.device:
    """The named device, checked; with no name, CUDA where there is one and else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise PulseError(f"Can't run on device {name!r}. Use cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        found = torch.cuda.device_count()
        raise PulseError(f"There is no device {name}: torch sees {found} CUDA devices. Use --device cpu.")
    return device


def require_working(device: torch.device) -> None:
    """torch lists a card for which its build has no kernels, and fails only when it computes there."""
    try:
        ones = torch.ones(8, 8, dtype=torch.bfloat16, device=device)
        (ones @ ones).cpu()
    except Exception as error:  # a driver can fail in any way at all
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)[:200].replace(";", ",")
        full = "out of memory" in cause or "ALLOC_FAILED" in cause
        remedy = "stop other programs that use it" if full else torch_remedy()
        raise PulseError(f"{device} does not work ({cause}); {remedy}") from None


def upload(values: Any, device: torch.device) -> Tensor:
    """Numbers, or a tensor on the host, on `device`. A plain copy would wait for all that a GPU has queued."""
    return torch.as_tensor(values).to(device, non_blocking=True)


def limit_gpu_memory(device: torch.device, size: int | None) -> None:
    """An allocation past `size`, or near what is free now, then fails in torch, and batches shrink to fit."""
    if device.type != "cuda":
        raise PulseError("--max-gpu-memory limits a GPU, and this peer runs on the CPU; drop the flag")
    free, total = torch.cuda.mem_get_info(device.index)
    allowed = free + torch.cuda.memory_reserved(device.index) - SPARE_BYTES
    if size is not None:
        allowed = min(allowed, size - CONTEXT_BYTES)
    torch.cuda.set_per_process_memory_fraction(max(0, allowed) / total, device.index)


def free_gpu_memory(device: torch.device) -> int:
    """What torch can still allocate, within any limit."""
    free, total = torch.cuda.mem_get_info(device.index)
    allowed = int(torch.cuda.get_per_process_memory_fraction(device.index) * total)
    usable = min(allowed, free + torch.cuda.memory_reserved(device.index))
    return usable - torch.cuda.memory_allocated(device.index)
