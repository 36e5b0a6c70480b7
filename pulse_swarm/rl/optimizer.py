"""The inner optimizer, AdamW, and its state on disk."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.sync.checkpoint import write_safetensors

OptimizerKind = Literal["adamw", "adamw8bit"]

_FORMAT = "pulse-optimizer"
_VERSION = "1"
_DTYPES = {torch.float32: "F32", torch.uint8: "U8"}


def default_optimizer(device: torch.device) -> OptimizerKind:
    # On a CPU the 8-bit one is about 50 times slower than fused AdamW.
    return "adamw8bit" if device.type == "cuda" else "adamw"


class InnerOptimizer:
    """AdamW with no weight decay. All state is allocated here, so that a step can't run out halfway."""

    def __init__(
        self, weights: Mapping[str, Tensor], kind: OptimizerKind, betas: tuple[float, float]
    ) -> None:
        self.steps = 0
        self._weights, self._kind = weights, kind
        self._optimizer: Any
        if kind == "adamw8bit":
            from bitsandbytes.optim import AdamW8bit

            self._optimizer = AdamW8bit(weights.values(), betas=betas, weight_decay=0.0)
            for index, weight in enumerate(weights.values()):
                self._optimizer.init_state(self._optimizer.param_groups[0], weight, 0, index)
        else:
            self._optimizer = torch.optim.AdamW(weights.values(), betas=betas, weight_decay=0.0, fused=True)
            for weight in weights.values():
                self._optimizer.state[weight] = {
                    "step": torch.zeros((), device=weight.device),
                    "exp_avg": torch.zeros_like(weight),
                    "exp_avg_sq": torch.zeros_like(weight),
                }

    def step(self, lr: float) -> None:
        self._optimizer.param_groups[0]["lr"] = lr
        # bitsandbytes synchronises the thread's current device, which would open GPU 0 whichever is ours.
        with torch.cuda.device_of(next(iter(self._weights.values()))):
            self._optimizer.step()
        self.steps += 1

    def save(self, file: BinaryIO) -> None:
        metadata = {"format": _FORMAT, "version": _VERSION, "kind": self._kind, "steps": str(self.steps)}
        write_safetensors(file, self._moments(), metadata)

    def load(self, path: Path) -> None:
        """Take the state that `save` wrote. A file that does not fit changes nothing."""
        moments = self._moments()
        try:
            with safe_open(path, "pt") as file:
                steps = self._check(path, file, moments)
            # A mapping for each tensor, or the whole file would come to count as resident memory.
            for name in moments:
                with safe_open(path, "pt") as file:
                    if not file.get_tensor(name).sum(dtype=torch.float32).isfinite():
                        raise ValueError(f"{name} is not finite")
            for name, tensor in moments.items():
                with safe_open(path, "pt") as file:
                    tensor.copy_(file.get_tensor(name))
        except (SafetensorError, OSError, ValueError, KeyError) as error:
            raise PulseError(
                f"Can't use the optimizer state {path} ({error}). Delete it to start anew."
            ) from None
        self.steps = steps
        for state in self._optimizer.state.values():
            state["step"] = state["step"].fill_(steps) if isinstance(state["step"], Tensor) else steps

    def _check(self, path: Path, file: Any, moments: Mapping[str, Tensor]) -> int:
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
        if stored != {name: [*tensor.shape, _DTYPES[tensor.dtype]] for name, tensor in moments.items()}:
            raise ValueError("it is for another model")
        if not metadata["steps"].isdecimal():
            raise ValueError("its step count is damaged")
        return int(metadata["steps"])

    def _moments(self) -> dict[str, Tensor]:
        # The quantization maps are constants, and the step count is the same for every tensor.
        return {
            f"{name}:{key}": value
            for name, weight in self._weights.items()
            for key, value in self._optimizer.state[weight].items()
            if isinstance(value, Tensor) and key not in ("step", "qmap1", "qmap2")
        }
