"""Tiny models of current families, saved as the hub's checkpoints are."""

import copy
import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.tiny import tiny_tokenizer

TEMPLATES = Path(find_spec("trl").origin).with_name("chat_templates")

_TEXT = {
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "eos_token_id": 0,
}
_EXPERTS = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_HYBRID = _TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA4 = {
    "text_config": _TEXT | {"vocab_size_per_layer_input": 272, "hidden_size_per_layer_input": 8},
    "vision_config": _VISION
    | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16, "use_clipped_linears": True},
}
# Each family's chat template and config.
FAMILIES = {
    "qwen3": ("qwen3", _TEXT | {"tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3", _TEXT | _EXPERTS),
    "mixtral": ("mistral", _TEXT | {"num_local_experts": 3}),
    "qwen3_5": ("qwen3_5_think", {"text_config": _HYBRID, "vision_config": _QWEN_VISION}),
    "qwen3_5_moe": (
        "qwen3_5_think",
        {
            "text_config": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 8},
            "vision_config": _QWEN_VISION,
        },
    ),
    "gemma3": (
        "gemma3",
        {"text_config": _TEXT, "vision_config": _VISION | {"image_size": 32}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4", _GEMMA4),
}


def save_family(kind, folder):
    template, settings = FAMILIES[kind]
    multimodal = "vision_config" in settings
    with torch.random.fork_rng():
        torch.manual_seed(0)
        auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
        auto.from_config(AutoConfig.for_model(kind, **copy.deepcopy(settings))).bfloat16().save_pretrained(
            folder
        )
        stored = load_file(folder / "model.safetensors")
        if kind == "qwen3":  # the small ones store their tied head
            stored["lm_head.weight"] = stored["model.embed_tokens.weight"].clone()
        if kind == "qwen3_5":  # these have a layer that transformers does not load, and a few tensors in FP32
            stored |= {name: torch.rand(t.shape) for name, t in stored.items() if name.endswith("A_log")}
            stored["mtp.norm.weight"] = stored["model.language_model.norm.weight"].clone()
    rewrite(folder, stored)
    if multimodal:
        (folder / "preprocessor_config.json").write_text('{"processor_class": "SomeProcessor", "size": 32}')
        (folder / "processor_config.json").write_text('{"image_seq_length": 4}')
    return add_template(folder, template)


def rewrite(folder, tensors):
    save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def add_template(folder, name):
    """Give the folder a real chat template. Gemma 4's marks of a thought are special tokens, as in the real one."""
    tiny_tokenizer().save_pretrained(folder)
    shutil.copy(TEMPLATES / f"{name}.jinja", folder / "chat_template.jinja")
    special = ["<|channel>", "<channel|>"] if name == "gemma4" else []
    edit(folder / "tokenizer_config.json", bos_token="<|system|>", extra_special_tokens=special)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
