"""The crowd's rule on the whole of SmolLM2-135M, with replies of 22 to 26 tokens. Four trainers take 14 GB."""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.task import read_task
from scripts.experiments.learning import swarms, trial
from scripts.experiments.learning.parts import SMOL, Rows, computing_in_bf16, model_folder
from scripts.experiments.learning.trial import Member, Pretrained, Trial

# At the demo's rate one trainer solves the task in three rounds, which leaves a crowd nothing to gain.
RUNS = {
    f"long-replies.{name}": Trial(
        members=(Member(steps=2),) * size,
        inner_steps=2,
        rounds=8,
        lr=3e-6,
        prompts=2,
        samples=10,
        scattered=scattered,
    )
    for name, size, scattered in (("1", 1, True), ("4", 4, True), ("4.centred", 4, False))
}


def run(settings: Trial, bf16: bool) -> Rows:
    with TemporaryDirectory(prefix="pulse-counting-") as scratch:
        (path := Path(scratch, "task.jsonl")).write_text("\n".join(map(json.dumps, swarms.counting((5, 6)))))
        config = load_config(None, {"task": str(path), "max_new_tokens": 28, **swarms.COUNTING})
        task = read_task(config, folder := model_folder(SMOL))[0].task
    with computing_in_bf16(bf16):
        return trial.run(settings, Pretrained(folder, task), partial(print, flush=True))
