"""LoRA adapters as PEFT saves them: reading their folder, and applying one to the model that it adapts.

An adapter is applied beside the frozen weights, as PEFT does. Merging it into BF16 weights would round away
most of what RL has taught it.
"""

import json
import math
import os
import re
import shutil
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.models import files
from pulse_swarm.models.files import CONFIG, read_json, weight_files

if TYPE_CHECKING:
    from torch import Tensor, nn

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_DIGEST = "pulse_base_digest.json"  # names the base model by its content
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
    has_adapter = all(os.path.isfile(folder / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS))
    return has_adapter and not (os.path.isfile(folder / CONFIG) and weight_files(folder)[0].is_file())


def read_settings(folder: Path) -> dict[str, Any]:
    """The adapter's config. Refuses all but plain LoRA, which every engine can apply."""
    stored = read_json(folder / ADAPTER_CONFIG)
    if stored.get("peft_type") != "LORA":
        raise PulseError(f"{folder} holds an adapter of the kind {stored.get('peft_type')!r}. Use LoRA.")
    for key, value in stored.items():
        is_known = key in _KEPT or _IGNORED.fullmatch(key) or value in _PLAIN_VALUES.get(key, ())
        if value and not is_known:
            raise PulseError(f"The adapter in {folder} sets {key}, which is not supported. Use plain LoRA.")
    alpha, base = stored.get("lora_alpha"), stored.get("base_model_name_or_path")
    if not (isinstance(alpha, int | float) and math.isfinite(alpha) and base and isinstance(base, str)):
        raise PulseError(f"{folder / ADAPTER_CONFIG} needs lora_alpha and base_model_name_or_path. Add them.")
    return {key: stored[key] for key in _KEPT if key in stored}


def config_file(settings: Mapping[str, Any]) -> bytes:
    return json.dumps(settings, indent=2).encode() + b"\n"


def companion_files(folder: Path) -> list[Path]:
    """The tokenizer, chat template and generation settings that were saved beside an adapter."""
    names = {*files.SUPPORT_FILES, files.TEMPLATE_OPTIONS, BASE_DIGEST} - {CONFIG}
    return [folder / name for name in sorted(names) if (folder / name).is_file()]


def copy_companion_files(folder: Path, out: Path) -> None:
    for path in companion_files(folder):
        is_json = path.name in files.SETTINGS
        write_atomically(
            out / path.name, config_file(files.safe_settings(path)) if is_json else path.read_bytes()
        )


def base_folder_for(adapter: Path, base: Path, out: Path) -> Path:
    """Make `out` a folder of the base model in which the adapter's own tokenizer and chat template prevail."""
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    files.write_export_files(base, out)
    if (
        adapter / "tokenizer_config.json"
    ).is_file():  # it may hold a template, which this file would override
        (out / "chat_template.jinja").unlink(missing_ok=True)
    copy_companion_files(adapter, out)
    for path in (*weight_files(base), base / files.INDEX, base / files.CHECKPOINT_MAP):
        if path.is_file():
            (out / path.name).symlink_to(path.resolve())
    return out


def scaling_of(settings: Mapping[str, Any], rank: int) -> float:
    return float(settings["lora_alpha"] / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def merged(weight: "Tensor", down: "Tensor", up: "Tensor", scaling: float, transposed: bool) -> "Tensor":
    """In FP32, and in PEFT's order of operations."""
    change = up.float() @ down.float()
    return weight.float() + (change.T if transposed else change) * scaling


def targets(
    adapter: Mapping[str, "Tensor"], base: Mapping[str, "Tensor"], settings: Mapping[str, Any]
) -> dict[str, tuple[str, str]]:
    """For each weight that the adapter changes, the names of its two matrices: lora_A and lora_B."""
    found = {}
    for name in adapter:
        if not (half := _HALF.fullmatch(name)):
            raise PulseError(f"The adapter's {name} is not LoRA on a linear layer. Train it without that.")
        target, down, up = (f"{half[1]}.weight", *(f"{PREFIX}{half[1]}.lora_{x}.weight" for x in "AB"))
        places = ((base, target), (adapter, down), (adapter, up))
        match [tensors[key].shape for tensors, key in places if key in tensors]:
            case [shape, (rank, inputs), (outputs, other)] if rank == other > 0 and shape == (
                (inputs, outputs) if settings.get("fan_in_fan_out") else (outputs, inputs)
            ):
                found[target] = down, up
            case _:
                raise PulseError(
                    f"The adapter's {name} does not fit its base model. Check base_model_name_or_path."
                )
    return found


def attach(model: "nn.Module", folder: Path) -> dict[str, "Tensor"]:
    """Have the model compute with the adapter in `folder`, rounded to BF16 as a run holds it.

    Returns the FP32 tensors that the model now reads, so that writing to them changes the adapter.
    """
    from pulse_swarm.models.bare import bare_weights

    settings, parameters = read_settings(folder), dict(model.named_parameters())
    stored, attached = bare_weights(folder / ADAPTER_WEIGHTS), dict[str, "Tensor"]()
    layers = {getattr(layer, "weight", None): layer for layer in model.modules()}
    for target, names in targets(stored, parameters, settings).items():
        down, up = (stored[name].to(parameters[target].device).float() for name in names)
        attached |= zip(names, (down, up), strict=True)
        layer, scaling = layers[parameters[target]], scaling_of(settings, len(down))
        layer.forward = partial(_adapted, layer.forward, down, up, scaling)
    return attached


def _adapted(
    frozen: Callable[["Tensor"], "Tensor"], down: "Tensor", up: "Tensor", scaling: float, inputs: "Tensor"
) -> "Tensor":
    outputs = frozen(inputs)
    return (outputs + inputs.float() @ down.T @ up.T * scaling).to(outputs.dtype)
