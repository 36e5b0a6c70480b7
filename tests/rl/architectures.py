"""Tiny random models of the kinds that need different treatment."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import tiny_tokenizer

_LLAMA = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
ARCHITECTURES = {
    "llama": _LLAMA,
    "qwen2": _LLAMA | {"tie_word_embeddings": True, "vocab_size": 512},  # Biases, and ids with no token.
    "gpt2": {"n_head": 4},  # Learned positions, Conv1D layers, dropout.
    "mistral": _LLAMA | {"sliding_window": 6},
    "gemma2": _LLAMA | {"head_dim": 8, "sliding_window": 64},  # Two kinds of layer, scaled embeddings.
    "mixtral": _LLAMA | {"num_local_experts": 4},  # Experts, which are renamed and fused on loading.
    "cohere": _LLAMA | {"logit_scale": 0.3},  # Scales its logits.
    "bloom": {"n_head": 4},  # ALiBi.
    "mamba": {"state_size": 4, "tie_word_embeddings": False},
    # Hybrids: a recurrence, a convolution, both kinds of state in one layer, and layers that share their keys.
    "qwen3_5_text": _LLAMA
    | {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"]}
    | {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "lfm2": _LLAMA | {"layer_types": ["conv", "full_attention"]},
    "falcon_h1": _LLAMA | {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 8},
    "gemma4_text": _LLAMA
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
    }
    | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 6}
    | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 512},
    # Other rotary frequencies for sequences of over 6 tokens.
    "phi3": _LLAMA
    | {"original_max_position_embeddings": 6, "max_position_embeddings": 128}
    | {"rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}},
}


def save_architecture(kind, folder, dtype=torch.bfloat16):
    config = AutoConfig.for_model(
        kind,
        hidden_size=32,
        initializer_range=0.2,
        bos_token_id=None,
        pad_token_id=None,
        eos_token_id=0,
        **{"vocab_size": len(tiny_tokenizer()), "num_hidden_layers": 2} | copy.deepcopy(ARCHITECTURES[kind]),
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
