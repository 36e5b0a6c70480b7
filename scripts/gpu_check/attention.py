"""Logits of a model with one KV head against plain FP32 attention on the CPU, at lengths that kernels get wrong."""

import copy
from argparse import Namespace

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from pulse_swarm.models.loading import compute_dtype
from pulse_swarm.rl.decoder import make_decoder
from scripts.gpu_check.outcome import require

MAX_ERROR = 0.1  # of the logits' norm; BF16 rounding gives about a tenth of this


@torch.no_grad()
def run(options: Namespace) -> None:
    device = torch.device(options.device)
    torch.manual_seed(0)
    for head_dim in 64, 256, 512:
        sizes = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
        config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=1, head_dim=head_dim)
        reference = AutoModelForCausalLM.from_config(config).bfloat16().float().eval()
        model = copy.deepcopy(reference).to(device, compute_dtype(device))
        reference.set_attn_implementation("eager")
        errors = []
        # Two prompts share a masked forward pass of 33, 64, 65 or 129 tokens, and then each grows by a token.
        for first, second in (16, 17), (32, 32), (33, 32), (65, 64):
            prompts = [list(range(1, 1 + first)), list(range(100, 100 + second))]
            decoder = make_decoder(model)
            rows = [*prompts, *([*prompt, 5] for prompt in prompts)]
            logits = torch.cat([decoder.add(prompts), decoder.step([5, 5])]).cpu()
            plain = torch.stack([reference(torch.tensor([row])).logits[0, -1] for row in rows])
            errors.append(((logits - plain).norm(dim=1) / plain.norm(dim=1)).max())
        error = torch.stack(errors).max()
        print(f"- one KV head of size {head_dim}: logits are off by {error:.2%} at most")
        require(bool(error < MAX_ERROR), "attention gives wrong logits")
