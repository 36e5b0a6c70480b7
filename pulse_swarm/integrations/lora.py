"""Reading PEFT's layers. They are known by their attributes, so PEFT need not be installed."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn

from pulse_swarm.errors import PulseError
from pulse_swarm.models.adapters import read_settings, scaling_of


class Adapter(NamedTuple):
    base: Tensor
    down: Tensor
    up: Tensor
    scaling: float
    transposed: bool


def _wrapping(module: nn.Module, inner: str) -> Iterator[tuple[str, Any]]:
    return ((name, part) for name, part in module.named_modules() if inner in part._modules)


def _active(layer: Any, table: str) -> list[str]:
    return [name for name in getattr(layer, "active_adapters", ()) if name in getattr(layer, table, ())]


def saved_names(module: nn.Module) -> dict[str, nn.Parameter]:
    """Parameters by the names that they have in the base model, and in the file that PEFT saves."""
    names: dict[str, nn.Parameter] = {}
    for path, layer in _wrapping(module, "base_layer"):
        names |= dict(layer.base_layer.named_parameters(path))
        for table in ("lora_A", "lora_B"):
            for adapter in _active(layer, table):
                names[f"{path}.{table}.weight"] = getattr(layer, table)[adapter].weight
    for path, layer in _wrapping(module, "original_module"):
        copies = [layer.modules_to_save[adapter] for adapter in _active(layer, "modules_to_save")]
        names |= dict([layer.original_module, *copies][-1].named_parameters(path))
    return names


def adapters_of(module: nn.Module, held: Collection[Tensor]) -> list[Adapter]:
    """What has to be added to the `held` parameters to give the weights that the module computes with."""
    uses = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    found = []
    for path, layer in _wrapping(module, "base_layer"):
        # A run may also hold adapters as they are, beside their base or alone.
        in_run = {parameter for parameter in layer.parameters() if parameter in held}
        if in_run and in_run <= set(layer.base_layer.parameters()):
            _require_untied(path, layer.base_layer, uses)
            found += _plain_lora(path, layer)
    if found:
        for path, layer in _wrapping(module, "original_module"):
            _require_untied(path, layer.original_module, uses)
    return found


def _require_untied(path: str, original: nn.Module, uses: Counter[nn.Parameter]) -> None:
    if any(uses[parameter] > 1 for parameter in original.parameters()):
        raise PulseError(f"PEFT trains {path} apart from the tensor that it is tied to; leave that layer out")


def _plain_lora(path: str, layer: Any) -> list[Adapter]:
    if (
        type(layer).__name__.removeprefix("FSDP") != "Linear"
        or not hasattr(layer, "lora_A")
        or getattr(layer, "lora_variant", None)
        or any(up.bias is not None for up in layer.lora_B.values())
    ):
        raise PulseError(
            f"{path} is not plain LoRA on a linear layer, and can't be merged here. DoRA, QLoRA, LoRA on embeddings "
            "or experts, and PEFT's other methods are not supported"
        )
    return [
        Adapter(
            layer.base_layer.weight,
            layer.lora_A[name].weight,
            layer.lora_B[name].weight,
            0.0 if name in layer.merged_adapters else layer.scaling[name],  # the base has it already
            layer.fan_in_fan_out,
        )
        for name in _active(layer, "lora_A")
    ]


def require_runs_scaling(module: nn.Module, model_folder: Path) -> None:
    """With another lora_alpha the same tensors would fit, and mean another model."""
    settings = read_settings(model_folder)
    for path, layer in _wrapping(module, "base_layer"):
        for name in _active(layer, "lora_A"):
            if not math.isclose(layer.scaling[name], scaling_of(settings, layer.r[name])):
                raise PulseError(
                    f"the adapter of {path} is scaled otherwise than the run's; use lora_alpha = "
                    f"{settings['lora_alpha']} and use_rslora = {bool(settings.get('use_rslora'))}"
                )
