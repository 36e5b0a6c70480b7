"""Loading a stranger's causal language model with transformers."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.integrations import sdpa_attention

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import explain_out_of_memory
from pulse_swarm.models.files import (
    CHECKPOINT_MAP,
    CONFIG,
    SUPPORT_FILES,
    map_tensors,
    model_files,
    read_json,
    weight_files,
    write_support_files,
)


def _repeat_kv(hidden_states: torch.Tensor, n_rep: int) -> torch.Tensor:
    """Copy each key or value head for the query heads that share it.

    For a model with one KV head, transformers' own function returns a view whose head stride is 0. Given that
    and a mask, CUDA's memory-efficient attention is silently wrong at lengths of 1 modulo 32:
    https://github.com/pytorch/pytorch/issues/191937
    """
    return hidden_states.unsqueeze(2).expand(-1, -1, n_rep, -1, -1).flatten(1, 2).contiguous()


sdpa_attention.repeat_kv = _repeat_kv


def compute_dtype(device: torch.device) -> torch.dtype:
    # Without BF16 instructions a CPU multiplies BF16 matrices 9 to 37 times slower than FP32 ones.
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def check_fit(parameters: Mapping[str, torch.Tensor], weights: Mapping[str, torch.Tensor]) -> None:
    for name in sorted(parameters.keys() | weights.keys()):
        if name not in parameters or name not in weights or parameters[name].shape != weights[name].shape:
            raise PulseError(f"The weights and the model differ at {name}. Use the run's own base model.")


@contextmanager
def safe_view(folder: Path) -> Iterator[Path]:
    """A temporary folder with the model's own files only, made safe. transformers sees no other.

    Whatever fails in the block becomes a PulseError, since a bad config can raise anything.
    """
    files = model_files(folder)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(prefix="pulse-model-") as name:
        view = Path(name)
        write_support_files(folder, view, Path.write_bytes)
        for path in files:
            if path.name not in SUPPORT_FILES:
                (view / path.name).symlink_to(path.resolve())
        try:
            with explain_out_of_memory(f"The model in {folder} does not fit in memory. Use a larger device."):
                yield view
        except PulseError:
            raise
        except Exception as error:
            cause = " ".join(str(error).replace(name, str(folder)).split())[:200] or type(error).__name__
            raise PulseError(f"Can't load the model in {folder} ({cause}). Check its files.") from error


def parameter_shapes(folder: Path) -> tuple[dict[str, torch.Size], dict[str, str]]:
    """From the config alone: each parameter's shape, and for those that are tied, the first name they have."""
    with safe_view(folder) as view, torch.device("meta"):
        model = AutoModelForCausalLM.from_config(_config(view, folder), trust_remote_code=False)
    first = {parameter: name for name, parameter in model.named_parameters()}
    named = dict(model.named_parameters(remove_duplicate=False))
    tied = {name: first[parameter] for name, parameter in named.items() if first[parameter] != name}
    return {name: parameter.shape for name, parameter in named.items()}, tied


def load_model(folder: Path, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    """The model in evaluation mode, which training keeps: dropout would make sampling and scoring differ."""
    # cuDNN's attention builds a plan for each new length, so for each token, and is reported to corrupt
    # generation on some cards: https://github.com/pytorch/pytorch/issues/193893
    torch.backends.cuda.enable_cudnn_sdp(False)
    with safe_view(folder) as view:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            view,
            config=_config(view, folder),
            dtype=dtype,
            use_safetensors=True,
            use_kernels=False,
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
        # transformers fills a missing tensor at random, so no two peers would agree on it.
        if missing := sorted(loaded[1]["missing_keys"]):
            raise PulseError(
                f"The checkpoint in {folder} lacks {missing[0]}. Use a whole causal language model."
            )
        if (folder / CHECKPOINT_MAP).is_file():
            _use_run_names(loaded[0], folder)
        model: PreTrainedModel = loaded[0].to(device)
    return model


def _use_run_names(model: Any, folder: Path) -> None:
    """Where the founder's transformers named parameters otherwise, have `named_parameters` give those names."""
    from pulse_swarm.models.checkpoint_map import CheckpointMap  # scripts/check_gpu runs without pydantic

    stored, own = map_tensors(weight_files(folder)), dict(model.named_parameters())
    run = CheckpointMap.read(folder / CHECKPOINT_MAP, stored).parameters
    if own.keys() == run.keys():
        return
    made_of = {(source.shape, *source.parts): name for name, source in run.items()}
    traced = CheckpointMap.trace(stored, own).parameters
    names = {name: made_of.get((source.shape, *source.parts)) for name, source in traced.items()}
    if set(names.values()) != run.keys():
        raise PulseError(
            f"transformers {transformers.__version__} builds this model from other parameters than the run has. "
            "Install the version that the run's owner founded it with."
        )
    listed = model.named_parameters
    model.named_parameters = lambda *args, **kwargs: (
        (names.get(name, name), parameter) for name, parameter in listed(*args, **kwargs)
    )


def _config(view: Path, folder: Path) -> Any:
    kind = read_json(view / CONFIG).get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise PulseError(
            f"transformers {transformers.__version__} has no model type {kind!r}, which {folder} needs, and "
            "code that comes with a model is never run. Upgrade transformers or choose another model."
        )
    config = AutoConfig.from_pretrained(view, trust_remote_code=False, local_files_only=True)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise PulseError(f"{folder} holds a {kind} model, which is not a causal language model. Choose one.")
    return config
