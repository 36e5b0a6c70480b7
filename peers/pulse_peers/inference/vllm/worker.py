"""What runs inside vLLM's worker: finding the run's tensors among its own, writing to them, and hashing them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from blake3 import blake3
from safetensors.torch import load_file
from torch import Tensor

# For these vLLM only stacks the checkpoint's matrices. For others it may derive state that a write would miss.
_STACKED_ONLY = {"llama", "mistral", "qwen2", "qwen3"}

# In a file of changes: how many entries each tensor has, in the order given to `pulse_locate`, and those entries.
COUNTS, INDICES, VALUES = "sparse counts", "sparse indices", "sparse values"

Part = tuple[str, int, int]
"""A tensor's name, and a range of its rows."""


class NotInPlace(Exception):
    pass


class PulseWorker:
    """vLLM mixes this class into its worker, and calls the methods between two steps, with text as arguments."""

    vllm_config: Any
    model_runner: Any

    def pulse_locate(self, shapes: str) -> dict[str, str]:
        """Find the run's tensors. Returns {"obstacle": reason} if they can't be patched in place."""
        try:
            _require_plain(self.vllm_config)
            self._pulse_places = locate(self.model_runner.get_model(), json.loads(shapes))
        except NotInPlace as obstacle:
            return {"obstacle": str(obstacle)}
        return {}

    @torch.inference_mode()
    def pulse_write(self, path: str) -> None:
        changes, views = load_file(path), self._pulse_views()
        for name in views.keys() & changes.keys():
            views[name].copy_(changes[name])
        if COUNTS in changes:
            counts = changes[COUNTS].tolist()
            split = changes[INDICES].split(counts), changes[VALUES].view(torch.int16).split(counts)
            for view, indices, values in zip(views.values(), *split, strict=True):
                # put_ starts threads for a few thousand entries, which is slow on busy cores.
                bits = view.view(torch.int16).view(-1)
                bits.scatter_(0, indices.to(bits.device).long(), values.to(bits.device))
        if not next(iter(views.values())).is_cpu:
            torch.accelerator.synchronize()

    def pulse_hash(self, parts: str) -> dict[str, str]:
        return {"hash": hash_parts(self._pulse_views(), json.loads(parts))}

    def _pulse_views(self) -> dict[str, Tensor]:
        """Looked up afresh, so that a parameter which vLLM has replaced is never written to or vouched for."""
        parameters = dict(self.model_runner.get_model().named_parameters(remove_duplicate=False))
        places = self._pulse_places.items()
        return {name: parameters[holder].detach()[start:stop] for name, (holder, start, stop) in places}


def hash_parts(weights: Mapping[str, Tensor], parts: Iterable[Part]) -> str:
    hashed = blake3()
    for name, start, stop in parts:
        hashed.update(weights[name][start:stop].cpu().contiguous().view(torch.uint8).numpy().data)
    return hashed.hexdigest()


def locate(model: Any, shapes: Mapping[str, Sequence[int]]) -> dict[str, Part]:
    """For each of the run's tensors, the rows of vLLM's parameter that hold it."""
    parameters, places = dict(model.named_parameters(remove_duplicate=False)), {}
    stacks: Mapping[str, Sequence[str]] = getattr(model, "packed_modules_mapping", {})
    for name, shape in shapes.items():
        holder, before = name, []
        for stack, members in stacks.items():
            for place, member in enumerate(members):
                if name not in parameters and f".{member}." in name:
                    holder = name.replace(f".{member}.", f".{stack}.")
                    before = [name.replace(f".{member}.", f".{other}.") for other in members[:place]]
        if holder not in parameters or not set(before) <= shapes.keys():
            raise NotInPlace(f"it has no place for {name}")
        start, parameter = sum(shapes[other][0] for other in before), parameters[holder]
        if parameter.dtype != torch.bfloat16:
            raise NotInPlace(f"it holds {name} as {parameter.dtype}")
        # Embeddings may have spare rows at the end.
        if parameter[start : start + shape[0]].shape != tuple(shape) or not parameter.is_contiguous():
            raise NotInPlace(f"it has repacked {name}")
        places[name] = holder, start, start + shape[0]
    held = {parameters[holder].data_ptr() for holder, _, _ in places.values()}
    for name, parameter in parameters.items():
        if parameter.data_ptr() not in held:
            raise NotInPlace(f"its {name} is none of the run's tensors")
    return places


def _require_plain(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    obstacles = {
        f"the layout of {model.hf_config.model_type} is unknown": model.hf_config.model_type
        not in _STACKED_ONLY,
        "the weights are quantised": model.quantization,
        "it runs on several workers": parallel.world_size > 1 or parallel.data_parallel_size > 1,
        "a draft model may derive from the weights": config.speculative_config,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise NotInPlace(obstacle)
