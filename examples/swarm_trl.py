"""TRL's GRPOTrainer as one trainer of a swarm, teaching a model to use a calculator. Needs `pip install trl`.

pulse-swarm init run --model Qwen/Qwen3-0.6B --task external --lr 3e-6 --rounds 20
pulse-swarm bootstrap run &
python examples/swarm_trl.py run/join.txt --home first &
torchrun --nproc-per-node 2 examples/swarm_trl.py run/join.txt --home second
"""

import argparse
import random
from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import pulse_swarm

parser = argparse.ArgumentParser()
parser.add_argument("join", help="a join code, or a file that holds one")
parser.add_argument("--model", default="Qwen/Qwen3-0.6B", help="the run's model, which must know tool calls")
parser.add_argument("--home", help="each trainer on one machine needs its own")
parser.add_argument("--seed", type=int, default=0, help="picks the example's data")
parser.add_argument("--lr", type=float, default=3e-6)
parser.add_argument("--max-tokens", type=int, default=128)
parser.add_argument("--out", default="trained")
arguments = parser.parse_args()


def multiply(a: int, b: int) -> int:
    """Multiply two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return a * b


def correct(completions: list[list[dict[str, Any]]], answer: list[str], **_: object) -> list[float]:
    """Most for the product in the last reply, and a little for trying the tool."""
    return [
        float(product in str(turns[-1].get("content"))) + 0.1 * any(turn["role"] == "tool" for turn in turns)
        for turns, product in zip(completions, answer, strict=True)
    ]


rng = random.Random(arguments.seed)
pairs = [(rng.randrange(100, 1000), rng.randrange(100, 1000)) for _ in range(1000)]
rows = [
    {"prompt": [{"role": "user", "content": f"What is {a} * {b}?"}], "answer": str(a * b)} for a, b in pairs
]
config = GRPOConfig(
    arguments.out,
    max_steps=1_000_000,  # the run's end stops it
    learning_rate=arguments.lr,
    lr_scheduler_type="constant",
    max_completion_length=arguments.max_tokens,
    chat_template_kwargs={"enable_thinking": False},
    logging_steps=1,  # the swarm shows the reward that was last logged
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
)
swarm = pulse_swarm.SwarmCallback(arguments.join, home=arguments.home)
trainer = GRPOTrainer(
    arguments.model, correct, config, Dataset.from_list(rows), tools=[multiply], callbacks=[swarm]
)
trainer.train()
trainer.save_model()
