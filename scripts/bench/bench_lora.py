"""What the exchanges save on a LoRA adapter, at LoRA's learning rates. One trainer and a bootstrap, on loopback.

The trainer takes GRPO steps on a question whose answer is one digit, so a group costs one forward pass.
"""

import argparse
import random
import subprocess
import sys
import time
from contextlib import closing
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pulse_swarm
from pulse_peers.organiser.config import DEFAULT_MODEL, load_config
from pulse_peers.organiser.founding import found_run
from pulse_swarm.models import hub
from pulse_swarm.rl.eight_bit import bitsandbytes
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home

PROMPTS, GROUP, INNER_STEPS, RANK = 4, 8, 4, 8


def backward(model, tokenizer, rng):
    """One on-policy GRPO gradient. Returns the mean reward."""
    pairs = [rng.sample(range(10), 2) for _ in range(PROMPTS)]
    prompts = tokenizer([f"Q: Which is smaller, {a} or {b}?\nA: " for a, b in pairs], return_tensors="pt")
    answers = tokenizer([str(min(pair)) for pair in pairs], return_tensors="pt").input_ids
    logprobs = model(**prompts, logits_to_keep=1).logits[:, -1].log_softmax(-1)
    drawn = logprobs.detach().exp().multinomial(GROUP, replacement=True)
    rewards = (drawn == answers).float()
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    (-advantages * logprobs.gather(1, drawn)).mean().backward()
    return rewards.mean().item()


def measure(model, tokenizer, folder, exchange, lr, rounds):
    """The mean sizes of a contribution and of a patch, and each step's reward."""
    settings = {
        "exchange": exchange,
        "lr": lr,
        "rounds": rounds,
        "inner_steps": INNER_STEPS,
        "slack_seconds": 600.0,
    }
    home = Home(folder / f"{exchange}-{lr}")
    run = found_run(home.path, load_config(None, {"model": str(folder / "adapter"), **settings}))
    command = [sys.executable, "-m", "pulse_peers", "bootstrap", home.path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as bootstrap:
        try:
            while not home.join_file.exists() and bootstrap.poll() is None:
                time.sleep(0.1)
            rng, rewards = random.Random(0), []
            torch.manual_seed(0)
            inner = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, weight_decay=0)
            with pulse_swarm.SwarmOptimizer(
                model, inner, home.join_file, home=f"{home.path}-trainer"
            ) as optimizer:
                while not optimizer.ended:
                    optimizer.zero_grad()
                    rewards.append(backward(model, tokenizer, rng))
                    optimizer.step()
        finally:
            bootstrap.terminate()
    with closing(History(home.log, run)) as history:
        sent = [
            entry.payload.size for round in range(1, rounds + 1) for entry in history.commit(round).entries
        ]
        patches = [version.patch.size for version in history.versions_back(rounds)]
    return fmean(sent), fmean(patches), rewards


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-5, 1e-4])
    parser.add_argument("--exchanges", nargs="+", default=["pulse", "dither"])
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    bitsandbytes()  # before PEFT imports it
    import peft

    revision = hub.resolve_revision(DEFAULT_MODEL)
    source = hub.download(DEFAULT_MODEL, revision)
    base = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    whole, tokenizer = base.num_parameters(), AutoTokenizer.from_pretrained(source)
    torch.manual_seed(0)
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    )
    model.peft_config["default"].base_model_name_or_path, model.peft_config["default"].revision = (
        DEFAULT_MODEL,
        revision,
    )
    size = model.get_nb_trainable_parameters()[0]
    print(f"The adapter has {size:,} parameters, and the model {whole:,}.")
    print(
        "exchange      lr  steps  contribution  against FP32  patch  against BF16  reward, first and last 8 steps"
    )
    with TemporaryDirectory() as name:
        model.save_pretrained(Path(name) / "adapter", save_embedding_layers=False)
        for lr, exchange in product(arguments.rates, arguments.exchanges):
            sent, patch, rewards = measure(model, tokenizer, Path(name), exchange, lr, arguments.rounds)
            print(
                f"{exchange:8}{lr:8g}{len(rewards):7}{sent / 1e6:11.2f} MB{4 * size / sent:13.1f}x"
                f"{patch / 1e6:5.2f} MB{2 * size / patch:12.1f}x  {fmean(rewards[:8]):.2f}, {fmean(rewards[-8:]):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
