"""A model of 90,000 parameters that knows some English, on which a GRPO step takes milliseconds."""

import random
import re
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import LlamaForCausalLM

from pulse_swarm.tasks.task import load_task
from scripts.experiments.learning.parts import HELD_OUT_TOPIC, TEXT_ROW
from tests.tiny import make_tiny_model, tiny_tokenizer

STEPS, QUESTIONS, PASSAGES = 400, 16, 6


def make_small_model(folder: Path) -> Path:
    """The tests' tiny model, taught prose too. It still answers the demo's task with either number."""
    if (done := folder / "done").exists():
        return folder
    model, tokenizer = LlamaForCausalLM.from_pretrained(make_tiny_model(folder)).float(), tiny_tokenizer()
    words = " ".join(text for name, text in sorted(topics.items()) if name != HELD_OUT_TOPIC).split()
    prose = torch.tensor(tokenizer(" ".join(words)[:200_000])["input_ids"])
    rng, examples = random.Random(0), load_task("smaller-number").examples(0)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
    for step in range(STEPS):
        texts = []
        for example in islice(examples, QUESTIONS):
            question = example.messages[0]["content"]
            number = rng.choice(re.findall(r"\d+", question))
            texts.append(f"<|user|>{question}<|end|><|assistant|>{example.prefill}{number}")
        ids = torch.tensor(tokenizer(texts)["input_ids"])
        logits = model(input_ids=ids[:, :-1], logits_to_keep=2, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -2:].flatten())
        starts = [rng.randrange(len(prose) - TEXT_ROW) for _ in range(PASSAGES)]
        ids = torch.stack([prose[start : start + TEXT_ROW] for start in starts])
        (loss + model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 3e-3 * min(1, 2 * (1 - step / STEPS))
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    done.touch()
    return folder
