"""8-bit AdamW: bitsandbytes' kernel on a GPU, and ours, on the same state, on the host."""

import functools
import logging
import sys
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import first_line, is_out_of_memory

if TYPE_CHECKING:
    from pulse_kernels.adam import Levels

GROUP = 256  # entries that share a scale
EPSILON = 1e-8


@functools.cache
def bitsandbytes() -> Any:
    """Import and return the bitsandbytes module. Always import it through this function.

    On a CPU with AVX512-BF16 its import has `kernels` fetch unpinned native code from the hub and load it,
    for a 4-bit product that we never use. So that package is hidden meanwhile.
    """
    modules: dict[str, Any] = sys.modules
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    imported, modules["kernels"] = modules.get("kernels"), None
    try:
        return import_module("bitsandbytes")
    finally:
        del modules["kernels"]
        if imported:
            modules["kernels"] = imported


def update(
    weight: Tensor,
    gradient: Tensor,
    state: Mapping[str, Tensor],
    betas: tuple[float, float],
    lr: float,
    count: int,
) -> None:
    """Take the step numbered `count`, from 1, on flat tensors."""
    codes, scales = (state["state1"], state["state2"]), (state["absmax1"], state["absmax2"])
    if weight.is_cpu:
        from pulse_kernels import adam

        moments = [
            adam.Moment(c.numpy(), s.numpy(), t) for c, s, t in zip(codes, scales, _tables(), strict=True)
        ]
        adam.step(weight.numpy(), gradient.numpy(), moments, betas, lr, EPSILON, count)
    else:
        bitsandbytes().functional.optimizer_update_8bit_blockwise(
            "adam",
            gradient,
            weight,
            *codes,
            *betas,
            0.0,
            0.0,
            EPSILON,
            count,
            lr,
            *_levels(weight.device),
            *scales,
        )


def expand(codes: Tensor, scales: Tensor, moment: int) -> Tensor:
    """The first or the second moment in FP32."""
    values = _levels(codes.device)[moment - 1][codes.int()]
    return values.mul_(scales.repeat_interleave(GROUP)[: codes.numel()].view(codes.shape))


def check(device: torch.device) -> None:
    """Take a step. bitsandbytes imports without its native library, and fails only when it is used."""
    try:
        weight, state = torch.zeros(GROUP, device=device), {}
        for moment in "12":
            state[f"state{moment}"] = weight.new_zeros(GROUP, dtype=torch.uint8)
            state[f"absmax{moment}"] = weight.new_zeros(1)
        update(weight, torch.ones_like(weight), state, (0.9, 0.95), 1.0, 1)
        if not (weight + 1).abs().max() < 1e-3:
            raise ValueError("its step is wrong")
    except Exception as error:  # a native library can fail in any way at all
        if is_out_of_memory(error):
            raise
        raise PulseError(
            f"the 8-bit optimizer does not work on {device} ({first_line(error)}); "
            "reinstall bitsandbytes, or train with --optimizer adamw"
        ) from None


@functools.cache
def _levels(device: torch.device) -> list[Tensor]:
    return [
        bitsandbytes().functional.create_dynamic_map(signed=signed).to(device) for signed in (True, False)
    ]


@functools.cache
def _tables() -> list["Levels"]:
    from pulse_kernels.adam import Levels

    return [Levels.of(levels.numpy()) for levels in _levels(torch.device("cpu"))]
