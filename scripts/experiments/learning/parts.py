"""What the experiments share: the model, greedy scoring, and results kept on disk so that a run can resume."""

import json
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from filelock import FileLock, Timeout

from pulse_swarm.disk import write_atomically
from pulse_swarm.models import hub
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.devices import pick_device
from pulse_swarm.models.loading import compute_dtype, load_model
from pulse_swarm.rl.decoder import make_decoder
from pulse_swarm.tasks.task import Example, Task

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Rows = list[dict[str, Any]]

# Every Python comes with its language reference, which is mostly plain English.
HELD_OUT_TOPIC = "objects"
TEXT_TOKENS, TEXT_ROW = 512, 64
_PROSE = Example([{"role": "user", "content": " ".join(topics[HELD_OUT_TOPIC].split())}], "", chat=False)


def model_folder(name: str) -> Path:
    return Path(name) if Path(name).is_dir() else hub.download(name, hub.resolve_revision(name))


@contextmanager
def computing_in_bf16(wanted: bool) -> Iterator[None]:
    """Make a CPU compute as a GPU does, which is quicker only if it has BF16 instructions."""
    with ExitStack() as patches:
        for module in ("pulse_swarm.rl.grpo", __name__) * wanted:
            patches.enter_context(patch(f"{module}.compute_dtype", lambda _: torch.bfloat16))
        yield


def visible(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: weight.detach().to("cpu", torch.bfloat16) for name, weight in weights.items()}


def print_table(title: str, head: Sequence[object], rows: Iterable[Sequence[object]]) -> None:
    if rows := list(rows):
        print(f"\n{title}\n")
        for row in (head, ["---"] * len(head), *rows):
            print("| " + " | ".join(map(str, row)) + " |")


class Examiner:
    """Scores greedy answers to the held-out prompts, with BF16 weights, as an inference peer would."""

    def __init__(self, folder: Path, task: Task) -> None:
        device = pick_device(None)
        self._model, self._tokenizer = (
            load_model(folder, device, compute_dtype(device)),
            ChatTokenizer(folder),
        )
        self._task = task

    def weights(self) -> dict[str, torch.Tensor]:
        """A BF16 copy of those that were last scored, or the model's own."""
        return {
            name: weight.clone() for name, weight in visible(dict(self._model.named_parameters())).items()
        }

    @torch.no_grad()
    def accuracy(self, weights: Mapping[str, torch.Tensor]) -> float:
        for name, parameter in self._model.named_parameters():
            parameter.copy_(weights[name].to(torch.bfloat16))
        examples, decoder = self._task.held_out(), make_decoder(self._model)
        answers: list[list[int]] = [[] for _ in examples]
        active, logits = answers, decoder.add([self._tokenizer.encode_example(e) for e in examples])
        while True:
            for answer, token in zip(active, logits.argmax(-1).tolist(), strict=True):
                answer.append(token)
            rows = [row for row, answer in enumerate(active) if answer[-1] not in self._tokenizer.end_tokens]
            if not rows or len(active[0]) == self._task.max_new_tokens:
                return fmean(map(self._task.reward, examples, map(self._tokenizer.decode, answers)))
            active = [active[row] for row in rows]
            decoder.keep(rows)
            logits = decoder.step([answer[-1] for answer in active])

    @torch.no_grad()
    def text_loss(self) -> float:
        """Of the weights that were last scored, on prose that no task trains on."""
        tokens = torch.tensor(self._tokenizer.encode_example(_PROSE)[:TEXT_TOKENS], device=self._model.device)
        rows = tokens.view(-1, TEXT_ROW)
        return float(self._model(input_ids=rows, labels=rows, use_cache=False).loss)


def _in_own_process(run: Callable[[], Rows]) -> Rows:
    """A trainer's gigabytes outlive it in reference cycles."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run).result()


class Results:
    """One JSON file for each finished run. Several processes may share the folder, and so the work."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(parents=True, exist_ok=True)

    def get(self, name: str) -> Rows | None:
        path = self._folder / f"{name}.json"
        return json.loads(path.read_bytes()) if path.exists() else None

    def produce(self, name: str, run: Callable[[], Rows], small: bool = False) -> None:
        with suppress(Timeout), FileLock(self._folder / f"{name}.lock", blocking=False):
            if self.get(name) is None:
                print(f"running {name}", flush=True)
                rows = run() if small else _in_own_process(run)
                write_atomically(self._folder / f"{name}.json", json.dumps(rows, indent=1).encode())
