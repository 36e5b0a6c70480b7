"""A tiny Llama for tests, made with no download."""

import functools
import hashlib
import inspect
import random
import re
from importlib import metadata
from itertools import islice
from pathlib import Path

import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, logging

from pulse_swarm.tasks.task import load_task

TINY_LR = 1e-3
"""The learning rate at which GRPO improves the tiny model within a few dozen steps."""

CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


def make_tiny_model(folder, primed=True):
    """Write a BF16 model and its tokenizer to `folder`.

    A primed model answers the smaller-number task with either of the two numbers, as a real base model
    does, so rewards vary from the first step. An unprimed one is random and writes varied text.
    """
    logging.disable_progress_bar()
    _model(primed).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


@functools.cache
def tiny_tokenizer():
    """Single bytes, so that any text can be encoded, plus the task's words."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = ["<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator([], trainer)
    tokenizer.add_tokens(["Which is smaller, ", " or ", "Answer: "])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


@functools.cache
def _model(primed):
    config = LlamaConfig(
        vocab_size=len(tiny_tokenizer()),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        initializer_range=0.05 if primed else 0.3,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    threads = torch.get_num_threads()
    # One thread gives the same weights on any number of cores, and is the fastest at this size.
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(), torch.enable_grad():
            torch.manual_seed(0)
            model = LlamaForCausalLM(config)
            if primed:
                _prime_once(model)
    finally:
        torch.set_num_threads(threads)
    return model.bfloat16()


def _prime_once(model):
    """Priming takes seconds, and several processes need it. They share it until its sources change."""
    sources = Path(__file__).read_bytes() + Path(inspect.getfile(load_task)).read_bytes()
    key = hashlib.sha256(sources + f"{torch.__version__} {metadata.version('transformers')}".encode())
    path = Path(__file__).with_name("__pycache__") / f"primed-{key.hexdigest()[:16]}.pt"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            _prime(model)
            torch.save(model.state_dict(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
    model.load_state_dict(torch.load(path))


def _prime(model, steps=150, batch=32):
    rng, examples = random.Random(0), load_task("smaller-number").examples(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    for step in range(steps):
        texts = []
        for example in islice(examples, batch):
            question = example.messages[0]["content"]
            number = rng.choice(re.findall(r"\d+", question))
            texts.append(f"<|user|>{question}<|end|><|assistant|>{example.prefill}{number}")
        ids = torch.tensor(tiny_tokenizer()(texts)["input_ids"])
        logits = model(input_ids=ids[:, :-1], logits_to_keep=2, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -2:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 5e-3 * min(1, 2 * (1 - step / steps))
        optimizer.step()
        optimizer.zero_grad()
