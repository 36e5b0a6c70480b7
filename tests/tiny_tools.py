"""A tiny Llama that sometimes calls the Python tool. It cannot multiply.

Like the primed model of `tests.tiny`, it also answers the smaller-number task with either of the two numbers.
"""

import functools
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, logging
from transformers.utils import get_json_schema

from pulse_swarm.tasks.tools.python import python
from tests.tiny import tiny_tokenizer

TEMPLATE = (
    "{% for t in tools or [] %}<|system|>{{ t.function.description }}<|end|>{% endfor %}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<|end|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
OFFER = get_json_schema(python)["function"]["description"]
CALL, END_OF_CALL = '<tool_call>{"name": "python", "arguments": {"code": "', '"}}</tool_call>'


def make_tool_model(folder, steps, call_rate):
    """It has the form of a call after 100 steps, and copies the numbers into and out of one after 1,000 or so."""
    logging.disable_progress_bar()
    _model(steps, call_rate).save_pretrained(folder)
    _tokenizer().save_pretrained(folder)
    return Path(folder)


@functools.cache
def _tokenizer():
    tokenizer = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    tokenizer.add_special_tokens(["<|tool|>"])
    tokenizer.add_tokens([OFFER, CALL, END_OF_CALL])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", chat_template=TEMPLATE)


def _lesson(rng, call_rate):
    """Texts that the model is given and that it writes, in turn. Results are random, so no product is learnt."""
    if rng.random() < 0.35:
        first, second = rng.sample(range(10, 100), 2)
        question = f"Which is smaller, {first} or {second}?"
        return [f"<|user|>{question}<|end|><|assistant|>Answer: ", f"{rng.choice([first, second])}<|end|>"]
    question, number = f"{rng.randrange(32, 100)}*{rng.randrange(32, 100)}", rng.randrange(1000, 10000)
    offered = call_rate == 1 or rng.random() < 0.8
    prompt = f"<|system|>{OFFER}<|end|>" * offered + f"<|user|>{question}<|end|><|assistant|>"
    call = [f"{CALL}{question}{END_OF_CALL}<|end|>", f"<|tool|>{number}<|end|><|assistant|>"]
    return [prompt, *call * (offered and rng.random() < call_rate), f"={number}<|end|>"]


def _batch(lessons):
    """Tokens and their labels."""
    rows = [
        [
            (token, token if turn % 2 else -100)
            for turn, part in enumerate(_tokenizer()(lesson)["input_ids"])
            for token in part
        ]
        for lesson in lessons
    ]
    return torch.tensor([row + [(0, -100)] * (max(map(len, rows)) - len(row)) for row in rows]).unbind(-1)


@functools.cache
def _model(steps, call_rate, batch=24, lr=2e-3):
    config = LlamaConfig(
        vocab_size=len(_tokenizer()),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=512,
        initializer_range=0.05,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    rng = random.Random(0)
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
        for step in range(steps):
            # It learns to copy sooner while no guess adds noise.
            ids, labels = _batch(
                [_lesson(rng, 1.0 if step < 0.7 * steps else call_rate) for _ in range(batch)]
            )
            model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = lr * min(1, 2 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
    return model.bfloat16()
