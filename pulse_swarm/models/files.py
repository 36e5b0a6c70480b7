"""Which files make up a model folder, and copies of them that can't make a loader run code."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from torch import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
SETTINGS = (CONFIG, "generation_config.json", "tokenizer_config.json", "special_tokens_map.json")
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "spiece.model", "tekken.json", "vocab.json", "vocab.txt")
SUPPORT_FILES = (*SETTINGS, *VOCABULARIES, "merges.txt", "added_tokens.json", "chat_template.jinja")
# For pictures and sound. A run never reads them, but a multimodal model's folder loads only with them.
PROCESSOR_FILES = (
    "chat_template.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
# What a run adds to its model's folder.
TEMPLATE_OPTIONS = "chat_template_kwargs.json"
CHECKPOINT_MAP = "pulse_checkpoint_map.json"

# Keys with which a folder names code to import, a kernel to fetch, or another file to open.
_UNSAFE_KEY = re.compile(
    r"auto_map|custom_\w+|trust_remote_code|\w*_implementation\w*|\w*kernels|kernel_config|fusion_config"
    r"|transformers_weights|init_inputs|processor_class|\w+_files?|\w*name_or_path"
)
_TOKENIZER_CLASS = re.compile(r"(?!Auto|Rag)\w+Tokenizer(Fast)?|TokenizersBackend")
_PROCESSOR_CLASS = re.compile(r"(?!Auto)\w+Processor")
# In these tables a key is a token or a label, and may be any word.
_DATA_TABLES = ("added_tokens_decoder", "id2label", "label2id")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise PulseError(f"Can't read {path} ({error}). Restore the file or fetch the model again.") from None
    if not isinstance(content, dict):
        raise PulseError(f"{path} is not a JSON object. Restore the file or fetch the model again.")
    return content


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that hold the model, whether or not they exist yet."""
    if (folder / WEIGHTS).is_file() or not (folder / INDEX).is_file():
        return [folder / WEIGHTS]
    shards = read_json(folder / INDEX).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(n, str) and re.fullmatch(r"[\w.-]+\.safetensors", n) for n in names):
        raise PulseError(f"{folder / INDEX} must list safetensors files beside it. Save the model again.")
    return [folder / name for name in sorted(set(names))]


def map_tensors(files: list[Path]) -> dict[str, "Tensor"]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            tensors.update(load_file(path))
        except (SafetensorError, OSError) as error:
            raise PulseError(f"Can't read {path} ({error}). Delete it and fetch the model again.") from None
    return tensors


def model_files(folder: Path) -> list[Path]:
    """The config, tokenizer and weight files of a model folder, sorted. A loader sees no other file."""
    if not (folder / CONFIG).is_file():
        raise PulseError(f"{folder} has no {CONFIG}. Give a folder that save_pretrained wrote.")
    weights = weight_files(folder)
    for path in weights:
        if not path.is_file():
            raise PulseError(
                f"{folder} has no {path.name}. Save the model as safetensors; pickles are not read."
            )
    if not any((folder / name).is_file() for name in VOCABULARIES):
        raise PulseError(f"{folder} has no tokenizer. Write one there with tokenizer.save_pretrained.")
    index = [] if weights == [folder / WEIGHTS] else [folder / INDEX]
    return sorted([*weights, *index, *(folder / name for name in SUPPORT_FILES if (folder / name).is_file())])


def bare_file(path: Path) -> Path | None:
    """The weights, if the path names a safetensors file, or a folder that holds nothing else of a model."""
    if os.path.isfile(path / WEIGHTS) and not any((path / name).exists() for name in SUPPORT_FILES):
        return path / WEIGHTS
    return path if os.path.isfile(path) else None


def processor_files(folder: Path) -> list[Path]:
    return [folder / name for name in PROCESSOR_FILES if (folder / name).is_file()]


def template_options(folder: Path) -> dict[str, Any]:
    return read_json(folder / TEMPLATE_OPTIONS) if (folder / TEMPLATE_OPTIONS).is_file() else {}


def safe_settings(path: Path) -> dict[str, Any]:
    """One of the SETTINGS files, less every key that leads outside the folder."""
    settings: dict[str, Any] = _without_unsafe_keys(read_json(path))
    if settings.get("quantization_config"):
        raise PulseError(f"{path.parent} holds a quantized model. Use its BF16, FP16 or FP32 original.")
    return settings


def write_support_files(
    folder: Path, out: Path, write: Callable[[Path, bytes], object] = write_atomically
) -> None:
    """Copy the config and tokenizer to `out`, made safe, as the description of a BF16 model."""
    for name in SUPPORT_FILES:
        if not (folder / name).is_file():
            continue
        if name in SETTINGS:
            settings = safe_settings(folder / name)
            if name == CONFIG:
                settings.update(dict.fromkeys({"dtype"} | {"torch_dtype"} & settings.keys(), "bfloat16"))
            content = json.dumps(settings, indent=2).encode() + b"\n"
        else:
            content = (folder / name).read_bytes()
        write(out / name, content)


def write_export_files(folder: Path, out: Path) -> None:
    """All that goes beside the weights in a folder for other programs."""
    write_support_files(folder, out)
    if (folder / TEMPLATE_OPTIONS).is_file():
        write_atomically(out / TEMPLATE_OPTIONS, (folder / TEMPLATE_OPTIONS).read_bytes())
    for path in processor_files(folder):
        stored = read_json(path)
        settings = _without_unsafe_keys(stored)
        if _PROCESSOR_CLASS.fullmatch(str(stored.get("processor_class"))):
            settings["processor_class"] = stored["processor_class"]
        content = path.read_bytes() if settings == stored else json.dumps(settings, indent=2).encode() + b"\n"
        write_atomically(out / path.name, content)


def _without_unsafe_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_unsafe_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in _DATA_TABLES else _without_unsafe_keys(item)
        for key, item in value.items()
        if not _UNSAFE_KEY.fullmatch(key)
        and (key != "tokenizer_class" or _TOKENIZER_CLASS.fullmatch(str(item)))
    }


def context_length(config: dict[str, Any]) -> int | None:
    """How many tokens a model with this config.json reads in all, if it says."""
    if isinstance(config.get("text_config"), dict):
        config = config | config["text_config"]
    context = config.get("max_position_embeddings") or config.get("n_positions")
    return context if isinstance(context, int) else None
