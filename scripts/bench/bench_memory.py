"""Host memory of a GPU trainer whose outer state is in mapped files, at the size of Qwen2.5-1.5B. Linux only.

The weights are random, and a further mapped file stands in for the master weights on the GPU. Everything else is
the trainer's own code. It needs 46 GB of disk.
"""

import argparse
import resource
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
from torch import Tensor

from pulse_swarm import sync
from pulse_swarm.loco import ErrorBuffer, Replica, RoundSettings, layout
from pulse_swarm.sync.checkpoint import read_checkpoint, write_safetensors

HIDDEN, INNER, KEYS, VOCABULARY, LAYERS = 1536, 8960, 256, 151936, 28
LR, INNER_STEPS, TRAINERS = 1e-6, 8, 2
SETTINGS = RoundSettings(inner_steps=INNER_STEPS, step_bound=8 * INNER_STEPS * LR)
HOST = torch.device("cpu")


def shapes(layers: int) -> dict[str, Tensor]:
    rows = {"q": HIDDEN, "k": KEYS, "v": KEYS, "o": HIDDEN, "gate": INNER, "up": INNER, "down": INNER}
    sizes = {f"{layer}.{part}": (count, HIDDEN) for layer in range(layers) for part, count in rows.items()}
    sizes["embed"] = (VOCABULARY * layers // LAYERS, HIDDEN)
    return {name: torch.empty(size, device="meta") for name, size in sizes.items()}


def own_memory() -> int:
    """Resident bytes that no file backs, which the system cannot take back."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


@contextmanager
def measured(name: str) -> Iterator[None]:
    peak, done, started = own_memory(), threading.Event(), time.monotonic()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.01):
            peak = max(peak, own_memory())

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    print(f"{name:<28}{time.monotonic() - started:6.0f} s{peak / 1e9:7.2f} GB", flush=True)


def write_base(path: Path, layers: int, noise: Tensor) -> None:
    weights = layout.zeros(shapes(layers), torch.bfloat16, HOST, path.parent)
    for block in layout.split(weights):
        block.of(weights).copy_(0.02 * noise[: block.stop - block.start])
    with path.open("wb") as file:
        write_safetensors(file, weights)


def run(folder: Path, layers: int) -> None:
    noise = torch.randn(2 << 20)
    write_base(folder / "base", layers, noise)
    with measured("load"):
        replica = Replica(read_checkpoint(folder / "base"), HOST, folder)
        sealed, errors = replica.copy_of_visible(), ErrorBuffer(replica)
    local, contributions = layout.zeros(sealed, torch.float32, HOST, folder), []
    for trainer in range(1, TRAINERS + 1):
        for block in replica.blocks:
            moved = INNER_STEPS * LR / 2 * noise[1000 * trainer :][: block.stop - block.start]
            torch.add(block.of(replica.theta), moved, out=block.of(local))
        with measured("contribute"), (path := folder / f"contribution-{trainer}").open("wb") as file:
            report = errors.contribute(file, 1, INNER_STEPS, SETTINGS, local)
        contributions.append((bytes([trainer]), path))
    del local
    with measured("outer step"):
        assert len(replica.step(contributions, 1, SETTINGS).counted) == TRAINERS
    with measured("patch and digests"):
        patch, before = sync.diff(sealed, replica.visible), replica.state_digest()
    with measured("save the state"), (folder / "snapshot").open("wb") as file:
        replica.save(file)
    with measured("restore it"):
        replica.restore(folder / "snapshot")
    assert (replica.state_digest(), replica.digest) == (before, patch.result)
    sent = report.sent / report.total
    print(f"{replica.parameters:,} parameters, {sent:.1%} sent, patch {len(patch.data) / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="on the disk to use, not a tmpfs")
    parser.add_argument("--layers", type=int, default=LAYERS, help="fewer make a smaller model")
    parser.add_argument(
        "--limit", type=float, default=8, help="GB of private memory past which allocations fail"
    )
    arguments = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (int(arguments.limit * 1e9),) * 2)
    print(f"{psutil.virtual_memory().available / 1e9:.1f} GB of memory is available, the page cache included")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        run(Path(folder), arguments.layers)


if __name__ == "__main__":
    main()
