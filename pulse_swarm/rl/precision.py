"""FP32 master weights behind a model whose forward and backward passes see their BF16 rounding."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pulse_swarm.rl.linear import accumulate_in_place

# Small enough that a block's temporaries stay in the CPU's cache.
_BLOCK = 1 << 16

# A weight's name, and the FP32 gradient of its entries from some index on, flat and on the weight's device.
GradientPart = tuple[str, int, Tensor]


class MasterWeights(Protocol):
    weights: dict[str, Tensor]
    """FP32, by canonical name. They may be changed in place between steps."""

    def rounded(self) -> AbstractContextManager[None]:
        """Within the block, the model computes with bf16(weights), and `weights` must not be used."""

    def replaced(self, others: Mapping[str, Tensor]) -> AbstractContextManager[None]:
        """Within the block, the model computes with other BF16 weights. Gradients are overwritten."""

    def clear_gradients(self) -> None:
        """Call this before the backward passes, whose gradients then add up."""

    def gradient_norm(self) -> float:
        """Call this after them."""

    def gradients(self, scale: float) -> Iterator[GradientPart]:
        """Each part once, scaled. A part's weights may be updated as soon as it is given."""


def master_weights(model: nn.Module, dtype: torch.dtype) -> MasterWeights:
    """On the model's device. They start from the BF16 rounding of its parameters, which it holds in `dtype`."""
    return _RoundedInPlace(model) if dtype == torch.float32 else _Mirrored(model)


def zeros(
    like: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device, folder: Path | None = None
) -> dict[str, Tensor]:
    """With a `folder`, they lie in a mapped file there."""
    if folder is None:
        return {name: torch.zeros(tensor.shape, dtype=dtype, device=device) for name, tensor in like.items()}
    from pulse_swarm.loco import (
        layout,
    )  # scripts/check_gpu takes steps where the packages that it needs are missing

    return layout.zeros(like, dtype, device, folder)


def norm_of(tensors: Iterable[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(tensor) for tensor in tensors]
    return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0


class _BesideModel:
    """Gradients add up in the masters' `.grad`, in FP32, and the model never holds more than one tensor's."""

    def __init__(self, model: nn.Module, weights: dict[str, Tensor]) -> None:
        self._parameters, self.weights = dict(model.named_parameters()), weights
        for name, parameter in self._parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(_move_gradient, weights[name]))

    def clear_gradients(self) -> None:
        for name, weight in self.weights.items():
            self._parameters[name].grad = None
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.zero_()

    def gradient_norm(self) -> float:
        return norm_of(weight.grad for weight in self.weights.values() if weight.grad is not None)

    def gradients(self, scale: float) -> Iterator[GradientPart]:
        for name, weight in self.weights.items():
            assert weight.grad is not None
            yield name, 0, (weight.grad if scale == 1 else weight.grad.mul_(scale)).view(-1)


class _RoundedInPlace(_BesideModel):
    """The CPU's way: the FP32 parameters are the masters, and what rounding takes off them is set aside.

    That costs 2 bytes a parameter, where a rounded copy would cost 4.
    """

    def __init__(self, model: nn.Module) -> None:
        weights: dict[str, Tensor] = {}
        self._blocks: list[NDArray[np.int32]] = []
        gradients: dict[Tensor, Tensor] = {}
        for name, parameter in model.named_parameters():
            parameter.data = parameter.data.contiguous()
            weight = weights[name] = parameter.detach()
            weight.grad = gradients[parameter] = torch.zeros_like(weight)
            for block in weight.view(-1).split(_BLOCK):
                self._blocks.append(block.copy_(block.bfloat16()).numpy().view(np.int32))
        self._remainders = np.empty(sum(map(len, self._blocks)), np.int16)
        accumulate_in_place(model, gradients)
        super().__init__(model, weights)

    @contextmanager
    def rounded(self) -> Iterator[None]:
        done, start = [], 0
        try:
            for bits in self._blocks:
                # Adding half a BF16 step and truncating leaves a remainder equal to the low half, signed.
                remainder = self._remainders[start : start + len(bits)]
                remainder[:] = bits
                start += len(bits)
                # That takes every tie away from zero, so those that belong at the even value below go back.
                ties = np.flatnonzero(remainder == -0x8000)
                lowered = ties[bits[ties] & 0x10000 == 0]
                bits -= remainder
                bits[lowered] -= 0x10000
                done.append((bits, remainder, lowered))
            yield
        finally:
            for bits, remainder, lowered in done:
                bits += remainder
                bits[lowered] += 0x10000

    @contextmanager
    def replaced(self, others: Mapping[str, Tensor]) -> Iterator[None]:
        # The gradients' memory holds the weights meanwhile, so a second model costs none.
        set_aside = []
        try:
            for name, weight in self.weights.items():
                assert weight.grad is not None
                set_aside.append((weight, weight.grad.copy_(weight)))
                weight.copy_(others[name])
            yield
        finally:
            for weight, own in set_aside:
                weight.copy_(own)


class _Mirrored(_BesideModel):
    """The GPU's way: a BF16 model, refreshed from separate masters."""

    def __init__(self, model: nn.Module) -> None:
        named = model.named_parameters()
        super().__init__(model, {name: p.detach().bfloat16().float().contiguous() for name, p in named})

    @contextmanager
    def rounded(self) -> Iterator[None]:
        self._show(self.weights)
        yield

    @contextmanager
    def replaced(self, others: Mapping[str, Tensor]) -> Iterator[None]:
        try:
            self._show(others)
            yield
        finally:
            self._show(self.weights)

    def _show(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.grad = self.weights[name].grad = None  # sampling can use the room
            # A copy rounds to BF16 with no temporary, but some models keep a few parameters in FP32.
            parameter.detach().copy_(
                weights[name] if parameter.dtype == torch.bfloat16 else weights[name].bfloat16()
            )


def _move_gradient(weight: Tensor, parameter: Tensor) -> None:
    if parameter.grad is not None and weight.grad is not None:
        weight.grad.add_(parameter.grad)
        parameter.grad = None
