"""Choosing where a model runs, and how much of a GPU it may take."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.models.driver import CONTEXT_BYTES, SPARE_BYTES, torch_remedy

# Only torch's CUDA allocator raises OutOfMemoryError. The CPU allocator, CUDA's runtime and driver, cuBLAS, cuDNN
# and Triton raise a plain RuntimeError, each in its own words.
_SHORTAGE = re.compile(
    r"out.of.memory|can(no|')t allocate memory|ALLOC(ATION)?_FAILED|bad_alloc", re.IGNORECASE
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and bool(_SHORTAGE.search(str(error)))


@contextmanager
def explain_out_of_memory(message: str, kind: type[PulseError] = PulseError) -> Iterator[None]:
    """If memory runs out in the block, raise `kind(message)` in place of the library's error."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise kind(message) from None
        raise


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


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
        cause = first_line(error).replace(";", ",")
        remedy = "stop other programs that use it" if is_out_of_memory(error) else torch_remedy()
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
