"""A dithered trainer's whole round in one arrangement, held to the GPU memory that `plan` gives for it."""

import random
import resource
import shutil
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import util
from pathlib import Path

import torch

from pulse_swarm.models.devices import free_gpu_memory, limit_gpu_memory
from pulse_swarm.models.driver import CONTEXT_BYTES
from pulse_swarm.models.loading import parameter_shapes
from pulse_swarm.node.footprint import MemoryNeeds, Workload
from pulse_swarm.protocol.exchanges import DITHERED
from pulse_swarm.rl.arrangement import ARRANGEMENTS, Arrangement
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.rl.rollouts import Group, Rollout
from pulse_swarm.tasks.task import Example, Task
from scripts.gpu_check.outcome import PartlySkipped, Skipped, require

LR, STEPS = 1e-6, 2
EXCHANGE_PACKAGES = ("blake3", "numba", "pydantic")
EXAMPLE = Example([{"role": "user", "content": "Say anything."}], "")


class Lottery(Task):
    """Random weights write nothing worth a reward, but random rewards give gradients all the same."""

    name = "lottery"

    def __init__(self, max_new_tokens: int) -> None:
        self.max_new_tokens, self._draw = max_new_tokens, random.Random(0)

    def examples(self, seed: int) -> Iterator[Example]:
        while True:
            yield EXAMPLE

    def reward(self, example: Example, text: str) -> float:
        return self._draw.random()


@contextmanager
def timing(what: str, tokens: int = 0) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds = time.perf_counter() - started
    print(f"- {what}: {seconds:.1f} s" + (f", {tokens / seconds:,.0f} tokens/s" if tokens else ""))


def run(options: Namespace, arrangement: Arrangement) -> None:
    device = torch.device(options.device)
    on_gpu = device.type == "cuda"
    if not on_gpu and arrangement != "device":
        raise Skipped("a CPU has only one arrangement")
    print(f"A round with {ARRANGEMENTS[arrangement] if on_gpu else 'everything on the CPU'}.\n")
    optimizer = "adamw8bit" if on_gpu and util.find_spec("bitsandbytes") else "adamw"
    shapes, tied = parameter_shapes(options.model)
    parameters = sum(shape.numel() for name, shape in shapes.items() if name not in tied)
    work = Workload.guess(parameters, DITHERED).measured(shapes, tied)
    needs = work.needs(arrangement if on_gpu else None, optimizer, "host")
    make_room(needs, work.parameters, device, options.scratch)

    with timing(f"load, with {optimizer}"):
        settings = GrpoSettings(LR, prompts_per_step=2, group_size=options.group, optimizer=optimizer)
        task = Lottery(max(2, options.new_tokens // 8))
        learner = GrpoLearner(options.model, task, settings, device, 0, None, arrangement, options.scratch)
    missing = [name for name in EXCHANGE_PACKAGES if not util.find_spec(name)]
    with nullcontext() if missing else exchanging(learner, options.scratch):
        take_steps(learner, options)
        report_memory(needs, work.parameters, device)
    if missing:
        raise PartlySkipped(f"the exchange, which needs {' and '.join(missing)}. The steps passed")


def make_room(needs: MemoryNeeds, parameters: int, device: torch.device, scratch: Path) -> None:
    meminfo = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    # The check makes the patch itself, from another BF16 copy.
    wanted = [("memory", needs.host + 2 * parameters, 1024 * int(meminfo["MemAvailable:"]))]
    wanted.append(("disk", needs.disk, shutil.disk_usage(scratch).free))
    if device.type == "cuda":
        wanted.append(("GPU memory", needs.gpu, free_gpu_memory(device)))
    for what, needed, free in wanted:
        if needed > free:
            raise Skipped(f"it needs {needed / 1e9:.1f} GB of {what}, and {free / 1e9:.1f} GB is free")
    if device.type == "cuda":
        limit_gpu_memory(device, needs.gpu + CONTEXT_BYTES)
        torch.cuda.reset_peak_memory_stats(device)


def take_steps(learner: GrpoLearner, options: Namespace) -> None:
    """Each samples one short group, and is given a long one, which would take minutes to sample."""
    draw, length = random.Random(0), options.trained_tokens
    for step in range(STEPS):
        tokens = [draw.choices(range(1, learner.vocabulary), k=length) for _ in range(options.group)]
        # As if they had been certain. The ratios are then tiny, but the backward pass does all its work.
        rollouts = [Rollout([1, 2, 3], own, [0.0] * length) for own in tokens]
        with timing(f"step {step + 1}", options.group * length):
            norm = learner.step([Group(EXAMPLE, rollouts)]).grad_norm
        require(bool(norm), "the gradient is zero")


def report_memory(needs: MemoryNeeds, parameters: int, device: torch.device) -> None:
    if device.type == "cuda":
        peak, held = torch.cuda.max_memory_allocated(device), torch.cuda.memory_allocated(device)
        print(f"- peak GPU memory: {peak / 1e9:.2f} GB, of {needs.gpu / 1e9:.2f} allowed")
        print(f"- on the GPU between steps: {held / parameters:.2f} bytes a parameter")
    host = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"- peak host memory, with libraries and mapped files: {host / 1e9:.2f} GB; {needs.host / 1e9:.2f} planned"
    )


def rounded(learner: GrpoLearner) -> dict[str, torch.Tensor]:
    return {name: weight.cpu().bfloat16() for name, weight in learner.weights.items()}


@contextmanager
def exchanging(learner: GrpoLearner, scratch: Path) -> Iterator[None]:
    """The block takes the round's steps. The patch leads to the rounding of the trainer's own weights."""
    from pulse_swarm import sync
    from pulse_swarm.loco import DitheredWeights, RoundSettings

    settings = RoundSettings("dither", inner_steps=STEPS, lr=LR)
    with timing("dither the weights"):
        weights = DitheredWeights(rounded(learner), learner.weights)
        weights.scatter(settings, 0)
    yield
    with timing("code a contribution"), open(scratch / "contribution", "wb") as file:
        report = weights.contribute(file, 1, STEPS, settings)
    require(report.sent > 0, "the steps moved no weight")
    sealed = rounded(learner)
    (scratch / "patch").write_bytes(sync.diff(weights.base, sealed).data)
    digest = sync.digest(sealed)
    with timing(f"apply a patch, having sent {report.sent / report.total:.2%} of entries"):
        weights.settle(True)
        weights.apply([scratch / "patch"], 1, digest)
