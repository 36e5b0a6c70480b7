"""Master weights on the host or on disk, behind a BF16 model on a GPU."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from pulse_swarm.models.devices import upload
from pulse_swarm.rl.precision import GradientPart, MasterWeights, norm_of, zeros

# In entries. It bounds every temporary, and is a multiple of the 8-bit optimizer's group.
BLOCK = 1 << 22
HOST = torch.device("cpu")


class Offloaded(MasterWeights):
    """The host keeps a copy of the GPU's BF16 weights, so that it uploads only the entries that changed."""

    def __init__(self, model: PreTrainedModel, folder: Path | None) -> None:
        self._parameters = dict(model.named_parameters())
        self.weights = zeros(self._parameters, torch.float32, HOST, folder)
        self._copies = zeros(self._parameters, torch.bfloat16, HOST)
        self._overwritten: set[str] = set()
        """The names of the copies whose memory holds gradients for now."""
        for name, parameter in self._parameters.items():
            parameter.data = parameter.data.contiguous()
            self.weights[name].copy_(self._copies[name].copy_(parameter.detach()))
            if parameter.dtype != torch.bfloat16:  # such as a router's, which transformers keeps in FP32
                parameter.data.copy_(self._copies[name])
            parameter.register_post_accumulate_grad_hook(partial(self._take_gradient, name))

    @abstractmethod
    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        """Add a parameter's new gradient to the step's sum. Autograd calls this as soon as there is one."""

    def _copy_to_model(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            for source, copy, target in _blocks(weights[name], self._copies[name], parameter.detach()):
                new = source.to(HOST, torch.bfloat16)
                changed = np.flatnonzero(new.view(torch.int16).numpy() != copy.view(torch.int16).numpy())
                # A change takes 6 bytes with its position, against 2 for each entry of a whole block.
                if name in self._overwritten or 3 * len(changed) > len(new):
                    target.copy_(copy.copy_(new))
                elif len(changed):
                    positions = torch.from_numpy(changed.astype(np.int32))
                    values = new[positions]
                    target[upload(positions, target.device)] = upload(values, target.device).to(target.dtype)
                    copy[positions] = values
            self._overwritten.discard(name)


class GradientsOnCard(Offloaded):
    """Gradients add up on the GPU in FP32, go to the host once a step, and are freed before sampling."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, None)
        self._totals: dict[str, Tensor] = {}

    def clear_gradients(self) -> None:
        self._totals.clear()
        for name, parameter in self._parameters.items():
            parameter.grad, self._totals[name] = None, torch.zeros_like(parameter, dtype=torch.float32)

    def gradient_norm(self) -> float:
        return norm_of(self._totals.values())

    def gradients(self, scale: float) -> Iterator[GradientPart]:
        for name in self._parameters:
            for index, (part,) in enumerate(_blocks(self._totals.pop(name).mul_(scale))):
                yield name, index * BLOCK, part.to(HOST)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        if parameter.grad is not None:
            self._totals[name].add_(parameter.grad)
            parameter.grad = None

    def _copy_to_model(self, weights: Mapping[str, Tensor]) -> None:
        self._totals.clear()
        super()._copy_to_model(weights)


class GradientsOnHost(Offloaded):
    """Gradients add up on the host in BF16, reusing the memory of its copy of the GPU's weights."""

    def __init__(self, model: PreTrainedModel, folder: Path | None) -> None:
        super().__init__(model, folder)
        head = getattr(model.get_output_embeddings(), "weight", None)
        self._head = next((name for name, parameter in self._parameters.items() if parameter is head), None)
        self._summed: set[str] = set()

    def clear_gradients(self) -> None:
        self._summed.clear()
        for parameter in self._parameters.values():
            parameter.grad = None

    def gradient_norm(self) -> float:
        self._fetch(self._head)
        return norm_of(
            part.float() for name in sorted(self._summed) for (part,) in _blocks(self._copies[name])
        )

    def gradients(self, scale: float) -> Iterator[GradientPart]:
        for name, weight in self.weights.items():
            for index, (own, copy) in enumerate(_blocks(weight, self._copies[name])):
                gradient = copy.float().mul_(scale) if name in self._summed else torch.zeros_like(own)
                copy.copy_(own)  # the card holds the rounding of the weights before their update
                yield name, index * BLOCK, gradient
            self._overwritten.discard(name)

    def _take_gradient(self, name: str, parameter: Tensor) -> None:
        # The output layer gets a gradient from each chunk of logits. Only their sum is worth sending.
        if name != self._head:
            self._fetch(self._head)
            self._fetch(name)

    def _fetch(self, name: str | None) -> None:
        if name is None or (gradient := self._parameters[name].grad) is None:
            return
        self._overwritten.add(name)
        for part, total in _blocks(gradient, self._copies[name]):
            if name in self._summed:
                total.add_(part.to(HOST))
            else:
                total.copy_(part)
        self._summed.add(name)
        self._parameters[name].grad = None

    def _copy_to_model(self, weights: Mapping[str, Tensor]) -> None:
        self.clear_gradients()
        super()._copy_to_model(weights)


def _blocks(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.reshape(-1).split(BLOCK) for tensor in tensors), strict=True)
