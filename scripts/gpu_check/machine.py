"""Describes the machine, and writes the model that the other parts load."""

import math
import os
import platform
from argparse import Namespace
from importlib import metadata

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import pick_device, require_working
from scripts.gpu_check.outcome import Skipped

PACKAGES = ("torch", "transformers", "triton", "bitsandbytes", "numba")


def run(options: Namespace) -> None:
    print(
        f"- Python {platform.python_version()}, " + ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    print(
        f"- {platform.system()} {platform.machine()}, {torch.get_num_threads()} threads, {memory / 1e9:.0f} GB"
    )
    try:
        device = pick_device(options.device)
    except PulseError as error:
        raise Skipped(str(error).rstrip(".")) from None
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        print(
            f"- {card.name}, {card.total_memory / 1e9:.1f} GB, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}"
        )
        require_working(device)
    if not options.random:
        print(f"- the model in {options.model.name}, on {device}")
        return
    print(f"- random weights: {write_model(options):,} parameters in {options.layers} layers, on {device}")


def version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "missing"


def write_model(options: Namespace) -> int:
    config = Qwen2Config(
        vocab_size=options.vocabulary,
        hidden_size=options.width,
        intermediate_size=options.width * 35 // 6,
        num_hidden_layers=options.layers,
        num_attention_heads=12,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        eos_token_id=0,
    )
    config.save_pretrained(options.model)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()}
    # Drawing billions of numbers would take longer than some of the checks. The length is a prime.
    noise = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    weights = {}
    for index, (name, shape) in enumerate(shapes.items()):
        values = noise.roll(7919 * index).repeat(math.ceil(shape.numel() / len(noise)))[: shape.numel()]
        weights[name] = (values + ("norm" in name)).view(shape)
    save_file(weights, options.model / "model.safetensors", {"format": "pt"})

    pieces = ["<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=pieces[0], chat_template=template)
    wrapped.save_pretrained(options.model)
    return sum(shape.numel() for shape in shapes.values())
