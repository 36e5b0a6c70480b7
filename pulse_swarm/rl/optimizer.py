"""The inner optimizer, AdamW, and its state on disk."""

import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.optim.adamw import adamw

from pulse_swarm.errors import PulseError
from pulse_swarm.rl import eight_bit
from pulse_swarm.rl.precision import GradientPart, zeros

OptimizerKind = Literal["adamw", "adamw8bit"]

_FORMAT = "pulse-optimizer"
_VERSION = "1"
_DTYPES = {torch.float32: "F32", torch.uint8: "U8"}
_LEAST_8_BIT = 4096  # entries in a tensor


def default_optimizer(device: torch.device) -> OptimizerKind:
    # A model that trains on a CPU is small, and FP32 state is faster there.
    return "adamw8bit" if device.type == "cuda" else "adamw"


class InnerOptimizer:
    """AdamW with no weight decay. All state is allocated here, so that a step can't run out halfway.

    The state is on the weights' device, or memory-mapped in `folder`. That of `embeddings` is always FP32: a rare
    token's second moment would round to zero beside a common one's.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        kind: OptimizerKind,
        betas: tuple[float, float],
        embeddings: Collection[str] = (),
        folder: Path | None = None,
    ) -> None:
        self.steps = 0
        self._weights, self._kind, self.betas = weights, kind, betas
        self._device = next(iter(weights.values())).device
        if kind == "adamw8bit":
            eight_bit.check(self._device)
        layout = self._layout(embeddings)
        self._moments: dict[str, Tensor] = {}
        for dtype in {tensor.dtype for tensor in layout.values()}:
            like = {name: tensor for name, tensor in layout.items() if tensor.dtype == dtype}
            self._moments |= zeros(like, dtype, self._device, folder)

    def step(self, lr: float, gradients: Iterable[GradientPart]) -> None:
        """`gradients` covers every weight once, in parts that start at multiples of `eight_bit.GROUP`."""
        for name, start, gradient in gradients:
            stop = start + len(gradient)
            weight = self._weights[name].view(-1)[start:stop]
            state = {key: self._moments[f"{name}:{key}"].view(-1)[start:stop] for key in self._keys}
            if state[self._keys[0]].dtype == torch.uint8:
                groups = slice(start // eight_bit.GROUP, math.ceil(stop / eight_bit.GROUP))
                state |= {key: self._moments[f"{name}:{key}"][groups] for key in ("absmax1", "absmax2")}
                eight_bit.update(weight, gradient, state, self.betas, lr, self.steps + 1)
            else:
                self._update(weight, gradient, *state.values(), lr=lr)
        self.steps += 1

    def save(self, file: BinaryIO) -> None:
        from pulse_swarm.sync.checkpoint import write_safetensors  # imported late, as in `zeros`

        metadata = {"format": _FORMAT, "version": _VERSION, "kind": self._kind, "steps": str(self.steps)}
        write_safetensors(file, self._moments, metadata)

    def load(self, path: Path) -> None:
        """Take the state that `save` wrote. A file that does not fit changes nothing."""

        def read(name: str) -> Tensor:
            # A mapping for each tensor, or the whole file would come to count as resident memory.
            with safe_open(path, "pt") as file:
                tensor: Tensor = file.get_tensor(name)
                return tensor

        try:
            with safe_open(path, "pt") as file:
                steps, names = self._check(path, file), file.keys()
            for name in names:
                if not read(name).sum(dtype=torch.float32).isfinite():
                    raise ValueError(f"{name} is not finite")
            for name, tensor in self._moments.items():
                stored = read(name)
                if stored.dtype != tensor.dtype:
                    scales = read(f"{name.rpartition(':')[0]}:absmax{name[-1]}")
                    stored = eight_bit.expand(stored, scales, int(name[-1]))
                tensor.copy_(stored)
        except (SafetensorError, OSError, ValueError, KeyError) as error:
            raise PulseError(
                f"Can't use the optimizer state {path} ({error}). Delete it to start anew."
            ) from None
        self.steps = steps

    @property
    def _keys(self) -> tuple[str, str]:
        """The two moments' names in a file, which are torch's or bitsandbytes'."""
        return ("exp_avg", "exp_avg_sq") if self._kind == "adamw" else ("state1", "state2")

    def _layout(self, embeddings: Collection[str]) -> dict[str, Tensor]:
        """The state's names, shapes and types."""
        layout = {}
        for name, weight in self._weights.items():
            coded = self._kind == "adamw8bit" and weight.numel() >= _LEAST_8_BIT and name not in embeddings
            for moment, key in enumerate(self._keys, 1):
                dtype = torch.uint8 if coded else torch.float32
                layout[f"{name}:{key}"] = torch.empty(weight.shape, dtype=dtype, device="meta")
                if coded:
                    groups = math.ceil(weight.numel() / eight_bit.GROUP)
                    layout[f"{name}:absmax{moment}"] = torch.empty(groups, dtype=torch.float32, device="meta")
        return layout

    def _update(self, weight: Tensor, gradient: Tensor, *moments: Tensor, lr: float) -> None:
        (mean, square), (beta1, beta2) = moments, self.betas
        count = weight.new_full((), self.steps)  # torch adds this step to it
        adamw(
            [weight], [gradient], [mean], [square], [], [count], fused=True, amsgrad=False, maximize=False,
            beta1=beta1, beta2=beta2, lr=lr, weight_decay=0.0, eps=eight_bit.EPSILON,
        )  # fmt: skip

    def _check(self, path: Path, file: Any) -> int:
        metadata = file.metadata() or {}
        if metadata.get("format") != _FORMAT:
            raise ValueError("it is another kind of file")
        if metadata["version"] != _VERSION:
            raise PulseError(f"{path} has optimizer format {metadata['version']}. Upgrade pulse-swarm.")
        if metadata["kind"] != self._kind:
            raise ValueError(f"it is for {metadata['kind']}, not {self._kind}")
        names = file.keys()
        parts = {name: file.get_slice(name) for name in names}
        stored = {name: [*part.get_shape(), part.get_dtype()] for name, part in parts.items()}
        # A file may also hold the embeddings' state in 8 bits, which `load` expands.
        if stored not in (
            {name: [*tensor.shape, _DTYPES[tensor.dtype]] for name, tensor in layout.items()}
            for layout in (self._moments, self._layout(()))
        ):
            raise ValueError("it is for another model")
        if not metadata["steps"].isdecimal():
            raise ValueError("its step count is damaged")
        return int(metadata["steps"])
