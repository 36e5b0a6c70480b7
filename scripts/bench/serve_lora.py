"""How closely `pulse-swarm serve` computes a LoRA model, against PEFT on the run's export.

The adapter takes a few steps at an RL learning rate, a run is founded on it, and real peers serve it.
"""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pulse_peers.demo.children import Child
from pulse_peers.organiser.config import DEFAULT_MODEL
from pulse_swarm.rl.eight_bit import bitsandbytes

STEPS, LR = 8, 1e-5
LICENCE = (Path(__file__).parents[2] / "LICENSE").read_text()


@torch.no_grad()
def logprobs(model, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def served_logprobs(folder: Path, tokens: list[int], options: list[str]) -> torch.Tensor:
    with ExitStack() as stack:

        def start(ready, *arguments: object) -> Child:
            child = Child(str(arguments[0]), folder, arguments, 1)
            stack.callback(child.kill)
            while not ready(child):
                child.check()
                time.sleep(0.2)
            return child

        run = folder / "run"
        start(lambda _: (run / "join.txt").exists(), "bootstrap", run)
        flags = ["--home", folder / "server", "--port", 0, *options]
        server = start(lambda child: "serving round" in child.log.read_text(), "serve", run, *flags)
        request = {"prompt": tokens, "max_tokens": 1, "echo": True, "logprobs": 0}
        reply = httpx.post(f"{server.events('listening')[0]['url']}/completions", json=request, timeout=600)
        return torch.tensor(reply.json()["choices"][0]["logprobs"]["token_logprobs"][1 : len(tokens)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `serve`.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments, options = parser.parse_known_args()
    bitsandbytes()  # before PEFT imports it
    import peft

    def load():
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)

    torch.manual_seed(0)
    text = torch.tensor(AutoTokenizer.from_pretrained(arguments.model).encode(" ".join(LICENCE.split())))
    taught, tokens = text[None, :64], text[64:264]
    model = peft.get_peft_model(load(), peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), LR)
    for _ in range(STEPS):
        model(taught, labels=taught).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with TemporaryDirectory() as name:
        model.save_pretrained((folder := Path(name)) / "adapter")
        for command in ("init run --model adapter", "export run --out export"):
            subprocess.run([sys.executable, "-m", "pulse_peers", *command.split()], cwd=folder, check=True)
        found = {
            "serve": served_logprobs(folder, tokens.tolist(), options),
            "base model": logprobs(load(), tokens),
        }
        model = peft.PeftModel.from_pretrained(load(), folder / "export")
    expected = logprobs(model, tokens)
    merged = model.merge_and_unload()
    for parameter in merged.parameters():
        parameter.data = parameter.data.bfloat16().float()
    found["merged into BF16"] = logprobs(merged, tokens)
    for way, values in found.items():
        print(f"{way}: {(values - expected).abs().mean():.2e} nats a token from PEFT")
    print(f"serve: {(found['serve'] - found['base model']).abs().mean():.2e} from the base model")


if __name__ == "__main__":
    main()
