"""A LoRA adapter's folder, as PEFT saves it, and its merging into the model that it adapts."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import CONFIG, read_json, weight_files

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of every name in a PEFT model

_HALF = re.compile(rf"{re.escape(PREFIX)}(.+)\.lora_[AB]\.weight")
# Only these settings travel. Some others name code to import.
_KEPT = (
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "fan_in_fan_out"),
    *("r", "rank_pattern", "lora_alpha", "use_rslora", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
)
# These change nothing about what trained tensors mean.
_IGNORED = re.compile(
    r"auto_mapping|inference_mode|peft_version|megatron_core|qalora_group_size|runtime_config|eva_config|"
    r"ensure_weight_tying"
)
_PLAIN_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def is_adapter(folder: Path) -> bool:
    """A whole model's folder may have an adapter's files too, and then it is the model that counts."""
    config, weights, model = (
        os.path.isfile(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG)
    )
    return config and weights and not (model and weight_files(folder)[0].is_file())


def read_settings(folder: Path) -> dict[str, Any]:
    """Refuses all but plain LoRA, which is what any peer can merge."""
    stored = read_json(folder / ADAPTER_CONFIG)
    if stored.get("peft_type") != "LORA":
        raise PulseError(f"{folder} holds an adapter of the kind {stored.get('peft_type')!r}. Use LoRA.")
    for key, value in stored.items():
        if (
            value
            and key not in _KEPT
            and not _IGNORED.fullmatch(key)
            and value not in _PLAIN_VALUES.get(key, ())
        ):
            raise PulseError(f"The adapter in {folder} sets {key}, which is not supported. Use plain LoRA.")
    alpha, base = stored.get("lora_alpha"), stored.get("base_model_name_or_path")
    if (
        not isinstance(alpha, int | float)
        or not math.isfinite(alpha)
        or not base
        or not isinstance(base, str)
    ):
        raise PulseError(f"{folder / ADAPTER_CONFIG} needs lora_alpha and base_model_name_or_path. Add them.")
    return {key: stored[key] for key in _KEPT if key in stored}


def config_file(settings: Mapping[str, Any]) -> bytes:
    return json.dumps(settings, indent=2).encode() + b"\n"


def scaling_of(settings: Mapping[str, Any], rank: int) -> float:
    return float(settings["lora_alpha"] / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def merged(weight: "Tensor", down: "Tensor", up: "Tensor", scaling: float, transposed: bool) -> "Tensor":
    """In FP32, and in PEFT's order of operations."""
    change = up.float() @ down.float()
    return weight.float() + (change.T if transposed else change) * scaling


def targets(
    adapter: Mapping[str, "Tensor"], base: Mapping[str, "Tensor"], settings: Mapping[str, Any]
) -> dict[str, tuple[str, str]]:
    """For each weight that the adapter changes, the names of its two halves."""
    found = {}
    for name in adapter:
        if not (half := _HALF.fullmatch(name)):
            raise PulseError(f"The adapter's {name} is not LoRA on a linear layer. Train it without that.")
        target, down, up = (f"{half[1]}.weight", *(f"{PREFIX}{half[1]}.lora_{x}.weight" for x in "AB"))
        match [
            tensors[key].shape
            for tensors, key in ((base, target), (adapter, down), (adapter, up))
            if key in tensors
        ]:
            case [shape, (rank, inputs), (outputs, other)] if rank == other > 0 and shape == (
                (inputs, outputs) if settings.get("fan_in_fan_out") else (outputs, inputs)
            ):
                found[target] = down, up
            case _:
                raise PulseError(
                    f"The adapter's {name} does not fit its base model. Check base_model_name_or_path."
                )
    return found


def merged_model(
    adapter: Mapping[str, "Tensor"], base: Mapping[str, "Tensor"], settings: Mapping[str, Any]
) -> dict[str, "Tensor"]:
    weights, transposed = dict(base), bool(settings.get("fan_in_fan_out"))
    for name, (down, up) in targets(adapter, base, settings).items():
        scaling = scaling_of(settings, len(adapter[down]))
        weights[name] = merged(base[name], adapter[down], adapter[up], scaling, transposed).bfloat16()
    return weights
