"""The card's peak at real models' shapes, with gradients on the host. Large tensors are counted, but not computed."""

import gc
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM

from pulse_swarm.node.footprint import PROMPT_TOKENS, Workload, card_bytes
from pulse_swarm.protocol.exchanges import DITHERED
from pulse_swarm.rl import offload
from pulse_swarm.rl.decoder import row_bytes
from pulse_swarm.rl.logprobs import LogprobReader
from pulse_swarm.rl.loss import Objective
from pulse_swarm.rl.rollouts import GPU_SAMPLING_SHARE, Rollout
from tests.gpu.simulated import tensor
from tests.gpu.simulated.card import card

FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
# The kind, those fields, whether the embeddings are tied, and the card in GB.
MODELS = {
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2, 151_936), True, 8),
    "Qwen3-4B": ("qwen3", (2560, 9728, 36, 32, 8, 151_936), True, 12),
    "Qwen2.5-7B": ("qwen2", (3584, 18944, 28, 28, 4, 152_064), False, 24),
}
TOKENS = 1024


def hollow(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Pages that are never written cost the host nothing."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if operator.is_view or not any(each.is_floating_point() and each.numel() > 1 << 14 for each in tensors):
        return operator(*args, **kwargs)
    if operator._schema.is_mutable:
        return args[0]
    if operator is torch.ops.aten.equal.default:
        return True
    args, kwargs = tree_map_only(Tensor, lambda each: _like(each, "meta"), (args, kwargs))
    result = operator(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    if operator is torch.ops.aten._unsafe_view.default:
        return tensors[0].view(result.shape)
    return tree_map_only(Tensor, lambda each: _like(each, "cpu"), result)


def _like(example: Tensor, device: str) -> Tensor:
    return torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device=device)


def measure(kind: str, sizes: tuple[int, ...], tied: bool, gigabytes: int) -> list[str]:
    config = AutoConfig.for_model(
        kind, tie_word_embeddings=tied, **dict(zip(FIELDS.split(), sizes, strict=True))
    )
    gc.collect()
    before = card.used
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.to_empty(device="cuda").tie_weights()
    card.peak = card.used
    weights, shapes = card.used - before, {name: p.shape for name, p in model.named_parameters()}
    with mock.patch.object(offload, "zeros", lambda like, *_: {n: _like(t, "meta") for n, t in like.items()}):
        offload.GradientsOnHost(model, None)
    rollout = Rollout([1] * PROMPT_TOKENS, [2] * TOKENS, [0.0] * TOKENS)
    Objective().backward(LogprobReader(model, 1.0, TOKENS), [rollout], [1.0], None)
    work = Workload.guess(model.num_parameters(), DITHERED).measured(shapes)
    room = GPU_SAMPLING_SHARE * (gigabytes * 10**9 - card_bytes(weights))
    peaks = card.peak - before, work.needs("host", "adamw8bit", "host").gpu
    rows = int(room // row_bytes(model, PROMPT_TOKENS + TOKENS))
    return [
        f"{work.parameters:,}",
        *(f"{card_bytes(peak) / 1e9:.1f}" for peak in peaks),
        f"{rows} on {gigabytes} GB",
    ]


def run(_: Path) -> None:
    print("| model | parameters | card with the driver's share, GB | planned | rows sampled at once |")
    print("| --- " * 5 + "|")
    with mock.patch.object(tensor, "compute", hollow), card.leaving(10**12):
        for name, model in MODELS.items():
            print(f"| {name} |", " | ".join(measure(*model)), "|", flush=True)
