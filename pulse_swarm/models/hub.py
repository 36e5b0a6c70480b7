"""Finding a run's base model, and its canonical BF16 weights.

Peers that never compute with the model use this module, so it imports torch and transformers only on need.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3

from pulse_swarm.disk import atomic_path
from pulse_swarm.errors import PulseError
from pulse_swarm.models.downloads import download, resolve_revision
from pulse_swarm.models.files import (
    CHECKPOINT_MAP,
    CONFIG,
    map_tensors,
    model_files,
    safe_settings,
    weight_files,
)

if TYPE_CHECKING:
    from torch import Tensor

    from pulse_swarm.models.checkpoint_map import CheckpointMap

__all__ = ["base_weights", "checkpoint_map", "download", "map_to_share", "model_files", "resolve_revision"]

HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
# These families save each parameter under its own name, which spares a bootstrap the seconds and the
# memory that importing transformers takes.
_PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_PLAIN_NAME = re.compile(
    r"(lm_head|model\.(embed_tokens|norm)|model\.layers\.\d+\.(\w+_layernorm|(self_attn|mlp)\.\w+_(proj|norm)))"
    r"\.(weight|bias)"
)


def base_weights(folder: Path, cache: Path) -> Mapping[str, "Tensor"]:
    """The model's parameters in BF16, tied ones once, sorted by name and mapped from disk copy-on-write.

    What the checkpoint holds in another form or dtype is converted into `cache` on the first call.
    """
    files, stored = model_files(folder), map_tensors(weight_files(folder))
    if (folder / CHECKPOINT_MAP).is_file():
        return _assembled(folder, stored, _converted(cache, [*files, folder / CHECKPOINT_MAP]))
    converted = _converted(cache, files)
    if not converted.is_file() and (names := _fitting_names(folder, stored)) is not None:
        return {name: stored[name] for name in sorted(names)}
    return dict(sorted(_cached(converted, lambda: _loaded(folder)).items()))


def checkpoint_map(folder: Path, base: Mapping[str, "Tensor"]) -> "CheckpointMap":
    """The map that the run was founded with, or else one traced from its base weights."""
    from pulse_swarm.models.checkpoint_map import CheckpointMap

    stored = map_tensors(weight_files(folder))
    if (folder / CHECKPOINT_MAP).is_file():
        return CheckpointMap.read(folder / CHECKPOINT_MAP, stored)
    return CheckpointMap.trace(stored, base)


def map_to_share(folder: Path, base: Mapping[str, "Tensor"]) -> bytes | None:
    """The map as a file for a new run, if its peers need one. Refuses a model that could not be exported."""
    from pulse_swarm.models.checkpoint_map import UnmappableError, same_bits

    stored = map_tensors(weight_files(folder))
    if _is_plain(folder, stored) and base.keys() <= stored.keys():
        return None
    traced = checkpoint_map(folder, base)
    for name, tensor in base.items():
        if not same_bits(traced.parameter(name, stored), tensor):
            raise UnmappableError.at(name)
    return traced.model_dump_json().encode()


def _assembled(folder: Path, stored: Mapping[str, "Tensor"], converted: Path) -> dict[str, "Tensor"]:
    shared = checkpoint_map(folder, {})
    whole = {name for name in shared.parameters if shared.is_stored_whole(name, stored)}
    weights = {name: shared.parameter(name, stored) for name in whole}
    if others := shared.parameters.keys() - whole:
        weights |= _cached(converted, lambda: {name: shared.parameter(name, stored) for name in others})
    return dict(sorted(weights.items()))


def _is_plain(folder: Path, stored: Mapping[str, "Tensor"]) -> bool:
    kind = safe_settings(folder / CONFIG).get("model_type")
    return kind in _PLAIN_FAMILIES and all(map(_PLAIN_NAME.fullmatch, stored))


def _fitting_names(folder: Path, stored: Mapping[str, "Tensor"]) -> set[str] | None:
    """The parameters' names, if the checkpoint holds each under that name in BF16."""
    import torch

    if _is_plain(folder, stored):
        names = {*stored, _EMBEDDING, HEAD}
        tied = {HEAD: _EMBEDDING} if safe_settings(folder / CONFIG).get("tie_word_embeddings") else {}
    else:
        from pulse_swarm.models.loading import parameter_shapes

        shapes, tied = parameter_shapes(folder)
        names = set(shapes)
        if any(name in stored and stored[name].shape != shape for name, shape in shapes.items()):
            return None
    for name, source in tied.items():
        # Whatever the config says, transformers ties two stored tensors only if they are equal.
        if name not in stored or source not in stored or torch.equal(stored[name], stored[source]):
            names.remove(name)
    return names if all(name in stored and stored[name].dtype == torch.bfloat16 for name in names) else None


def _loaded(folder: Path) -> dict[str, "Tensor"]:
    import torch

    from pulse_swarm.models.loading import load_model

    model = load_model(folder, torch.device("cpu"), torch.bfloat16)
    return {name: p.detach().bfloat16().contiguous() for name, p in model.named_parameters()}


def _cached(path: Path, make: Callable[[], dict[str, "Tensor"]]) -> dict[str, "Tensor"]:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    if not path.is_file():
        weights = make()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_path(path) as temporary:
                save_file(weights, temporary)
        except (OSError, SafetensorError) as error:
            raise PulseError(f"Can't write {path} ({error}). Make room there.") from None
    return map_tensors([path])


def _converted(cache: Path, files: list[Path]) -> Path:
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return cache / f"base-{blake3(repr(stamps).encode()).hexdigest(8)}.safetensors"
