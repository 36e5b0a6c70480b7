"""A verifier's round in a dithered run: its time against the number of contributions, and its memory.

The contributions are real cuts of random movements. `--memory` needs Linux and 25 GB of disk.
"""

import argparse
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from bench_memory import LAYERS, measured, write_base
from record_checkpoints import MODEL
from torch import Tensor

from pulse_kernels import quantize
from pulse_swarm import sync
from pulse_swarm.loco import Replica, RoundSettings
from pulse_swarm.loco.dithered_coding import count_limits, encode_counts, top_exponent
from pulse_swarm.loco.header import BLOCK, FRAME, Header
from pulse_swarm.sync.checkpoint import read_checkpoint

LR, STEPS = 5e-6, 4
SETTINGS = RoundSettings("dither", 1.0, 1.0, 0.5, STEPS, 8 * STEPS * LR, LR, max_crowd=64)  # the default rule
MOVEMENT = 0.5 * STEPS * LR  # sends about as much of SmolLM2 as the demo's trainers do
Listed = list[tuple[bytes, Path]]


def write_contributions(replica: Replica, count: int, folder: Path) -> tuple[Listed, float]:
    """Also gives the entries in each. No trainer's weights are held, only a block of them at a time."""
    random, top, sent = np.random.default_rng(0), top_exponent(SETTINGS), 0
    places = random.random(2 * BLOCK, np.float32) - 0.5
    moves = MOVEMENT * random.standard_normal(2 * BLOCK, np.float32)
    listed = [(number.to_bytes(2), folder / f"contribution-{number}") for number in range(count)]
    limits = count_limits(SETTINGS, STEPS)
    with ExitStack() as stack:
        files = [stack.enter_context(path.open("wb")) for _, path in listed]
        for file in files:
            file.write(Header("dither", 1, STEPS, replica.digest).pack())
        for block in replica.blocks:
            base, words = block.of(replica.visible), block.words(replica.visible)
            classes, floats = quantize.classes(words, top), base.float().numpy()
            steps = quantize.class_steps(top).take(classes)
            for file in files:
                place, move = (noise[random.integers(BLOCK) :][: len(base)] for noise in (places, moves))
                positions, counts, _ = replica.kernels.quantize(
                    base, torch.from_numpy(floats + place * steps + move), top
                )
                limit = limits[classes[positions]]
                data = encode_counts(words, top, positions, counts.clip(-limit, limit))
                file.write(FRAME.pack(len(data)) + data)
                sent += len(positions)
    return listed, sent / count


def verify(replica: Replica, sealed: Mapping[str, Tensor], listed: Listed) -> tuple[float, float]:
    """CPU seconds of the outer step, and of the whole round with its patch and digests."""
    base, started = replica.digest, time.process_time()
    assert len(replica.step(listed, 1, SETTINGS).counted) == len(listed)
    stepped = time.process_time()
    sync.diff(sealed, replica.visible, base_digest=base)
    replica.state_digest()
    return stepped - started, time.process_time() - started


def speed(folder: Path, repeats: int) -> None:
    from pulse_swarm.models.hub import download, resolve_revision

    weights = read_checkpoint(download(MODEL, resolve_revision(MODEL)))
    replica = Replica(weights)
    sealed, (listed, entries) = replica.copy_of_visible(), write_contributions(replica, 32, folder)
    size = listed[0][1].stat().st_size
    print(
        f"{replica.parameters:,} parameters, {entries / replica.parameters:.1%} sent in {size / 1e6:.1f} MB"
    )
    seconds: dict[int, list[tuple[float, float]]] = {2: [], 32: []}
    for _ in range(repeats):
        for count, taken in seconds.items():
            replica.reset(weights)
            taken.append(verify(replica, sealed, listed[:count]))
    few, many = (np.min(taken, axis=0) for taken in seconds.values())
    for title, two, all in zip(("outer step", "whole round"), few, many, strict=True):
        print(f"{title}: {two:.2f} s with 2 contributions, {all:.2f} s with 32: {all / two:.1f} times")
    each = (many[1] - few[1]) / 30
    print(
        f"{1e9 * (few[1] - 2 * each) / replica.parameters:.1f} ns a parameter, {1e9 * each / entries:.1f} an entry"
    )


def memory(folder: Path, layers: int, count: int) -> None:
    write_base(folder / "base", layers, torch.randn(BLOCK))
    with measured("load"):
        replica = Replica(sealed := read_checkpoint(folder / "base"), folder=folder)
    listed, entries = write_contributions(replica, count, folder)
    with measured(f"a round of {count}"):
        verify(replica, sealed, listed)
    print(f"{replica.parameters:,} parameters, {entries / replica.parameters:.1%} sent")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--memory", action="store_true", help="measure memory at 1.5B, in place of time at 135M"
    )
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to use, not a tmpfs")
    parser.add_argument(
        "--layers", type=int, default=LAYERS, help="with --memory, fewer make a smaller model"
    )
    parser.add_argument("--contributions", type=int, default=4, help="with --memory")
    parser.add_argument("--repeats", type=int, default=3, help="times are the best of this many")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        if arguments.memory:
            memory(Path(folder), arguments.layers, arguments.contributions)
        else:
            speed(Path(folder), arguments.repeats)


if __name__ == "__main__":
    main()
