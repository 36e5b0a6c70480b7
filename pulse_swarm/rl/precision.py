"""FP32 master weights behind a model whose forward and backward passes see their BF16 rounding."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pulse_swarm.rl.linear import accumulate_in_place

# Small enough that a block's temporaries stay in the CPU's cache.
_BLOCK = 1 << 16

# A weight's name, and the FP32 gradient of its entries from some index on, flat and on the weight's device.
GradientPart = tuple[str, int, Tensor]


class MasterWeights(ABC):
    """The FP32 weights that the optimizer updates, and their gradients."""

    weights: dict[str, Tensor]
    """By parameter name. They may be changed in place between steps."""

    @contextmanager
    def rounded(self) -> Iterator[None]:
        """Within the block, the model computes with bf16(weights), and `weights` must not be used."""
        self._copy_to_model(self.weights)
        yield

    @contextmanager
    def replaced(self, others: Mapping[str, Tensor]) -> Iterator[None]:
        """Within the block, the model computes with other BF16 weights. Gradients are overwritten."""
        try:
            self._copy_to_model(others)
            yield
        finally:
            self._copy_to_model(self.weights)

    def _copy_to_model(self, weights: Mapping[str, Tensor]) -> None:
        """Needed where the model's parameters are a BF16 copy, and not the master weights themselves."""
        raise NotImplementedError

    @abstractmethod
    def clear_gradients(self) -> None:
        """Call this before a step's backward passes, whose gradients then add up."""

    @abstractmethod
    def gradient_norm(self) -> float:
        """The norm of the summed gradient. Call this after the backward passes."""

    @abstractmethod
    def gradients(self, scale: float) -> Iterator[GradientPart]:
        """Yield the whole gradient in parts, times `scale`. A part's weights may be updated at once."""


def master_weights(model: nn.Module, dtype: torch.dtype) -> MasterWeights:
    """Master weights on the device of a model in `dtype`, starting from its parameters' BF16 rounding."""
    return _RoundedInPlace(model) if dtype == torch.float32 else _Mirrored(model)


def zeros(
    like: Mapping[str, Tensor], dtype: torch.dtype, device: torch.device, folder: Path | None = None
) -> dict[str, Tensor]:
    """Zeroed tensors of the same names and shapes. With a `folder`, they are memory-mapped from a file there."""
    if folder is None:
        return {name: torch.zeros(tensor.shape, dtype=dtype, device=device) for name, tensor in like.items()}
    from pulse_swarm.loco import layout  # imported late: scripts/check_gpu runs without its dependencies

    return layout.zeros(like, dtype, device, folder)


def norm_of(tensors: Iterable[Tensor]) -> float:
    norms = [torch.linalg.vector_norm(tensor) for tensor in tensors]
    return float(torch.linalg.vector_norm(torch.stack(norms))) if norms else 0.0


class _BesideModel(MasterWeights):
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
    """For a CPU. The FP32 parameters are the master weights, and their low bits are set aside during a step.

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
                # Adding half a BF16 spacing and truncating leaves a remainder equal to the low half, signed.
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
    """For a GPU. The model is in BF16, and is refreshed from separate master weights before each step."""

    def __init__(self, model: nn.Module) -> None:
        named = model.named_parameters()
        super().__init__(model, {name: p.detach().bfloat16().float().contiguous() for name, p in named})

    def _copy_to_model(self, weights: Mapping[str, Tensor]) -> None:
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
