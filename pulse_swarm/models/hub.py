"""Finding a run's base model, and its canonical BF16 weights.

Peers that never compute with the model use this module, so it imports torch and transformers only on need.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from blake3 import blake3
from huggingface_hub import HfApi, errors, snapshot_download, try_to_load_from_cache

from pulse_swarm.disk import atomic_file
from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import (
    CONFIG,
    INDEX,
    SUPPORT_FILES,
    WEIGHTS,
    model_files,
    safe_settings,
    weight_files,
)

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["base_weights", "download", "model_files", "resolve_revision"]

# These families save each parameter under its own name, which spares a bootstrap the seconds and the
# memory that importing transformers takes.
_PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_PLAIN_NAME = re.compile(
    r"(lm_head|model\.(embed_tokens|norm)|model\.layers\.\d+\.(\w+_layernorm|(self_attn|mlp)\.\w+_(proj|norm)))"
    r"\.(weight|bias)"
)


def resolve_revision(name: str) -> str:
    """The commit that the model's main branch is at; with the hub out of reach, the one last downloaded."""
    try:
        with _explained(name):
            return str(HfApi().model_info(name, timeout=20).sha)
    except _UnreachableError:
        cached = try_to_load_from_cache(name, CONFIG)
        if not isinstance(cached, str):
            raise
        return Path(cached).parent.name


def download(name: str, revision: str) -> Path:
    """The folder in the Hugging Face cache that holds the model's weights, config and tokenizer."""

    def fetch(local_files_only: bool) -> Path:
        def get(files: list[str]) -> Path:
            return Path(
                snapshot_download(
                    name, revision=revision, allow_patterns=files, local_files_only=local_files_only
                )
            )

        # The index comes first because repositories often hold the same weights twice, under other names.
        folder = get([*SUPPORT_FILES, WEIGHTS, INDEX])
        get([path.name for path in weight_files(folder)])
        model_files(folder)
        return folder

    with _explained(name):
        try:
            return fetch(local_files_only=True)
        except (errors.LocalEntryNotFoundError, PulseError):
            return fetch(local_files_only=False)


def base_weights(folder: Path, cache: Path) -> Mapping[str, "Tensor"]:
    """The model's parameters in BF16, tied ones once, sorted by name and mapped from disk copy-on-write.

    A checkpoint with other names or another dtype is converted into `cache` on the first call.
    """
    converted = cache / f"base-{_fingerprint(model_files(folder))}.safetensors"
    if not converted.is_file():
        stored = map_tensors(weight_files(folder))
        names = _fitting_names(folder, stored)
        if names is not None:
            return {name: stored[name] for name in sorted(names)}
        del stored
        _convert(folder, converted)
    return dict(sorted(map_tensors([converted]).items()))


def map_tensors(files: list[Path]) -> dict[str, "Tensor"]:
    from pulse_swarm.sync.checkpoint import read_checkpoint

    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            tensors.update(read_checkpoint(path))
        except (PulseError, OSError) as error:
            raise PulseError(f"Can't read {path} ({error}). Delete it and fetch the model again.") from None
    return tensors


def _fitting_names(folder: Path, stored: Mapping[str, "Tensor"]) -> set[str] | None:
    """The parameters' names, if the checkpoint holds each under that name in BF16."""
    import torch

    config = safe_settings(folder / CONFIG)
    if config.get("model_type") in _PLAIN_FAMILIES and all(map(_PLAIN_NAME.fullmatch, stored)):
        names = {*stored, "model.embed_tokens.weight", "lm_head.weight"}
        if config.get("tie_word_embeddings"):
            names.remove("lm_head.weight")
    else:
        from pulse_swarm.models.loading import parameter_shapes

        shapes = parameter_shapes(folder)
        names = set(shapes)
        if any(name in stored and stored[name].shape != shape for name, shape in shapes.items()):
            return None
    return names if all(name in stored and stored[name].dtype == torch.bfloat16 for name in names) else None


def _convert(folder: Path, converted: Path) -> None:
    import torch

    from pulse_swarm.models.loading import load_model
    from pulse_swarm.sync.checkpoint import write_safetensors

    model = load_model(folder, torch.device("cpu"), torch.bfloat16)
    weights = {name: p.detach().bfloat16().contiguous() for name, p in model.named_parameters()}
    try:
        converted.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(converted) as file:
            write_safetensors(file, weights)
    except OSError as error:
        raise PulseError(f"Can't write {converted} ({error}). Make room there.") from None


def _fingerprint(files: list[Path]) -> str:
    stamps = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return blake3(repr(stamps).encode()).hexdigest(8)


class _UnreachableError(PulseError):
    pass


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise PulseError(
            f"{name!r} is neither a folder nor a model name. Give a path or OWNER/MODEL."
        ) from None
    except errors.GatedRepoError:
        raise PulseError(
            f"{name} is gated. Accept its terms on Hugging Face, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise PulseError(
            f"{name} no longer has the run's revision. Ask the run's owner for the model."
        ) from None
    except PulseError:
        raise
    except Exception as error:
        # The hub's client raises its HTTP library's errors, and that library differs between versions.
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            raise PulseError(
                f"Hugging Face has no model {name} that you may read. Check the name, or run `hf auth login`."
            ) from None
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise _UnreachableError(
            f"Can't fetch {name} ({cause}). Check the network and free disk space."
        ) from None
