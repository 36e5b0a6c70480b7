"""Compares PULSESync with published codecs on consecutive checkpoints of real GRPO training."""

import argparse
import json
import multiprocessing
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from patch_baselines import BASELINES, PAPER, XOR, Weights, read_both
from patch_contexts import savings
from record_checkpoints import FOLDER, MODEL, RATES, STEPS, checkpoint_path, record

import pulse_swarm
from pulse_swarm.sync.checkpoint import read_checkpoint

Result = TypeVar("Result")
Pair = tuple[Path, Path]

OURS = "PULSESync"
TARGET_RATE = 3e-6


def load(path: Path, copies: int = 1) -> dict[str, torch.Tensor]:
    mapped = read_checkpoint(path)
    return {f"{copy}.{name}": tensor.clone() for copy in range(copies) for name, tensor in mapped.items()}


class Stopwatch:
    def __init__(self) -> None:
        self._samples: dict[str, list[float]] = defaultdict(list)

    def time(self, name: str, work: Callable[[], Result]) -> Result:
        start = time.perf_counter()
        result = work()
        self._samples[name].append(time.perf_counter() - start)
        return result

    def fastest(self) -> dict[str, float]:
        """Compilation and other load on the machine only ever add time."""
        return {name: min(samples) for name, samples in self._samples.items()}


def require_equal(weights: Weights, expected: Weights) -> None:
    if not all(
        torch.equal(weights[name].view(torch.int16), t.view(torch.int16)) for name, t in expected.items()
    ):
        raise SystemExit("error: a codec did not reproduce the new weights")


def compare(pair: Pair, thread_counts: list[int], repeats: int) -> dict[str, Any]:
    """Sizes, and seconds by thread count. Codecs take turns, so that a slow spell touches them all."""
    old, new, work = load(pair[0]), load(pair[1]), load(pair[0])
    base = pulse_swarm.digest(old)
    watches, sizes = {threads: Stopwatch() for threads in thread_counts}, {}

    def check_and_reset() -> None:
        require_equal(work, new)
        for name, tensor in work.items():
            tensor.copy_(old[name])

    for _ in range(repeats):
        for threads, watch in watches.items():
            torch.set_num_threads(threads)
            watch.time("read both models", partial(read_both, old, new))
            watch.time("digest of one model", partial(pulse_swarm.digest, new))
            patch = watch.time(f"{OURS}: encode", partial(pulse_swarm.diff, old, new, base_digest=base))
            watch.time(f"{OURS}: apply", partial(pulse_swarm.apply, work, patch.data, base_digest=base))
            check_and_reset()
            watch.time("scatter alone", pulse_swarm.prepare(work, patch.data, base_digest=base).apply)
            check_and_reset()
            sizes[OURS] = len(patch.data)
            for name, codec in BASELINES.items():
                payload = watch.time(f"{name}: encode", partial(codec.encode, old, new))
                watch.time(f"{name}: apply", partial(codec.apply, work, payload))
                check_and_reset()
                sizes[name] = sum(len(data) + len(checksum) for data, checksum in payload)
    info = pulse_swarm.inspect(patch.data)
    seconds = {threads: watch.fastest() for threads, watch in watches.items()}
    counts = {"entries": info.entries, "changed": info.changed, "weight_bytes": info.weight_bytes}
    return {**counts, "bytes": sizes, "seconds": seconds}


def _memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _apply_each(models: Sequence[Weights], patches: list[pulse_swarm.Patch]) -> None:
    for weights, patch in zip(models, patches, strict=True):
        pulse_swarm.apply(weights, patch.data, base_digest=patch.base)


def at_scale(pair: Pair, copies: int, threads: int, repeats: int) -> dict[str, float]:
    """Seconds, and the peak memory that diff and apply add to the weights, loading of kernels included."""
    torch.set_num_threads(threads)
    old, new = load(pair[0], copies), load(pair[1], copies)
    diff, apply = pulse_swarm.diff, pulse_swarm.apply
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _memory("VmRSS")
    watch, base, back = Stopwatch(), pulse_swarm.digest(old), diff(new, old).data
    # The same work as a model of its own for each copy: equally long, so equally exposed to noise.
    parts = [
        [{n: t for n, t in side.items() if n.startswith(f"{i}.")} for side in (old, new)]
        for i in range(copies)
    ]
    digests = [pulse_swarm.digest(part) for part, _ in parts]
    for _ in range(repeats):
        patch = watch.time("encode", partial(diff, old, new, base_digest=base))
        watch.time("apply", partial(apply, old, patch.data, base_digest=base))
        apply(old, back)
        patches = watch.time(
            "encode, each copy",
            lambda: [diff(*p, base_digest=d) for p, d in zip(parts, digests, strict=True)],
        )
        watch.time("apply, each copy", partial(_apply_each, [part for part, _ in parts], patches))
        apply(old, back)
    return {**watch.fastest(), "megabytes": (_memory("VmHWM") - before) / 1e6}


def in_fresh_process(work: Callable[[], Result]) -> Result:
    """Memory that an earlier measurement left with the allocator would hide a later one's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work).result()


def print_comparison(lr: float, run: dict[str, Any]) -> None:
    print(f"\nLearning rate {lr:g}: {run['changed']:,} of {run['entries']:,} weights changed")
    columns = [(step, threads) for step in ("encode", "apply") for threads in run["seconds"]]
    heads = "".join(f"{f'{step} ms, {threads}t':>16}" for step, threads in columns)
    print(f"{'':32}{'bytes':>11}{'per change':>12}{'vs full':>9}{heads}")
    for name, size in run["bytes"].items():
        times = "".join(
            f"{1000 * run['seconds'][threads][f'{name}: {step}']:16.0f}" for step, threads in columns
        )
        print(f"{name:32}{size:11,}{size / run['changed']:12.3f}{run['weight_bytes'] / size:8.0f}x{times}")
    for name in ("read both models", "digest of one model", "scatter alone"):
        times = ", ".join(f"{1000 * seconds[name]:.0f} ms on {t}t" for t, seconds in run["seconds"].items())
        print(f"{name}: {times}")
    seconds = run["seconds"][min(run["seconds"])]
    for rival in PAPER, f"{PAPER}, with BLAKE3":
        slower = sum(seconds[f"{OURS}: {step}"] - seconds[f"{rival}: {step}"] for step in ("encode", "apply"))
        saved = 8 * (run["bytes"][rival] - run["bytes"][OURS]) / 1e6
        links = f"links under {saved / slower:,.0f} Mbit/s" if slower > 0 else "any link"
        print(f"encoding, sending and applying take less time than with {rival} on {links}")


def print_target(name: str, value: float, least: float = 0, most: float = float("inf")) -> None:
    bound = f"at least {least:g}" if least else f"at most {most:g}"
    print(f"{name:58}{value:9.2f}  {bound:15}{'met' if least <= value <= most else 'MISSED'}")


def print_targets(run: dict[str, Any], scale: dict[int, dict[str, float]]) -> None:
    print(f"\nTargets, at learning rate {TARGET_RATE:g}")
    print_target("bytes per changed weight", run["bytes"][OURS] / run["changed"], most=0.85)
    print_target("times smaller than full BF16", run["weight_bytes"] / run["bytes"][OURS], least=450)
    for threads, seconds in run["seconds"].items():
        for step, rival, least in (
            ("encode", PAPER, 2),
            ("encode", XOR, 1),
            ("apply", PAPER, 3),
            ("apply", f"{PAPER}, with BLAKE3", 1),
        ):
            ratio = seconds[f"{rival}: {step}"] / seconds[f"{OURS}: {step}"]
            print_target(f"{step} speed against {rival}, {threads}t", ratio, least)
    for step in ("encode", "apply"):
        if {1, 2} <= run["seconds"].keys():
            one, two = (run["seconds"][threads][f"{OURS}: {step}"] for threads in (1, 2))
            print_target(f"{step} speed, two threads against one", one / two, least=1.6)
        if scale:
            ratio = 10 * scale[10][step] / scale[10][f"{step}, each copy"]
            print_target(f"{step} time at ten times the size", ratio, most=11)
    for copies, figures in scale.items():
        print_target(f"MB beyond the weights, at {copies}x the size", figures["megabytes"], most=256)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--checkpoints", type=Path, default=FOLDER, help="recorded first if they are missing")
    parser.add_argument("--lr", type=float, nargs="+", default=RATES, help="the runs to measure")
    parser.add_argument("--steps", type=int, nargs=2, default=STEPS, help="the old and the new step")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="thread counts to measure")
    parser.add_argument("--repeats", type=int, default=6, help="times are the best of this many runs")
    parser.add_argument("--no-scale", action="store_true", help="skip ten times the size, which takes 6 GB")
    parser.add_argument("--json", type=Path, help="also write every figure here")
    arguments = parser.parse_args()
    if min(arguments.repeats, *arguments.threads) < 1:
        parser.error("--repeats and --threads must be 1 or more")
    runs, scale = {}, {}
    print(f"{os.cpu_count()} cores, torch {torch.__version__}; Nt is N threads")
    for lr in arguments.lr:
        old, new = (checkpoint_path(arguments.checkpoints, lr, step) for step in arguments.steps)
        if not (old.is_file() and new.is_file()):
            in_fresh_process(partial(record, MODEL, lr, arguments.steps, arguments.checkpoints))
        runs[lr] = compare((old, new), arguments.threads, arguments.repeats)
        print_comparison(lr, runs[lr])
        for context, saved in savings(load(old), load(new)).items():
            print(f"{context} as a context would save at most {saved / runs[lr]['bytes'][OURS]:.1%}")
        if lr == TARGET_RATE and not arguments.no_scale:
            for copies in (1, 10):
                work = partial(
                    at_scale, (old, new), copies, max(arguments.threads), -(-arguments.repeats // 2)
                )
                scale[copies] = in_fresh_process(work)
    if TARGET_RATE in runs:
        print_targets(runs[TARGET_RATE], scale)
    if arguments.json:
        arguments.json.write_text(json.dumps({"runs": runs, "scale": scale}, indent=2))


if __name__ == "__main__":
    main()
