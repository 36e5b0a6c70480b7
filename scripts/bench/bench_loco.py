"""Times a round's gate, contribution coding and outer step on the CPU, against plain torch."""

import argparse
import struct
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import zstandard
from rich.console import Console
from rich.table import Table
from torch import Tensor

from pulse_kernels.gate import GateRule, Selection, Sparse
from pulse_kernels.outer import OuterRule
from pulse_kernels.pool import map_ordered
from pulse_swarm.loco import ErrorBuffer, Replica, RoundSettings
from pulse_swarm.loco.coding import decode_block, encode_block

Tensors = dict[str, Tensor]
Entries = dict[str, tuple[Tensor, Tensor]]

SETTINGS = RoundSettings(inner_steps=4, step_bound=8 * 4 * 5e-6)
RULE = GateRule(SETTINGS.gate_gain, 8 * 4 * 5e-6, gated=True, rounded=True)
OUTER = OuterRule(0.5, SETTINGS.outer_momentum, SETTINGS.outer_lr)


def make_replica(layers: int) -> Replica:
    """Random weights in the shapes of SmolLM2-135M, spread over their BF16 cells as in mid-run."""
    shapes = {"embed": (49152 * layers // 30, 576)}
    parts = {"q": 576, "k": 192, "v": 192, "o": 576, "gate": 1536, "up": 1536, "down": 1536, "a": 1, "b": 1}
    shapes |= {f"{layer}.{part}": (rows, 576) for layer in range(layers) for part, rows in parts.items()}
    weights = {name: 0.18 * torch.randn(shape) for name, shape in shapes.items()}
    replica = Replica({name: tensor.bfloat16() for name, tensor in weights.items()})
    for name, tensor in weights.items():
        replica.theta[name].copy_(tensor)
    return replica


def torch_gate(theta: Tensors, error: Tensors, local: Tensors) -> Entries:
    """The gate as one would write it: whole tensors, and float work on the sent entries only."""
    sent = {}
    for name, tensor in theta.items():
        weight, signal = tensor.view(-1), error[name].view(-1)
        signal += weight - local[name].view(-1)
        visible = weight.bfloat16()
        limit = (visible.view(torch.int16) & 0x7F80).view(torch.bfloat16).float().mul_(2**-7).add_(RULE.bound)
        signal.clamp_(-limit, limit)
        positions = ((weight - signal).bfloat16() != visible).nonzero().flatten()
        chosen = signal[positions]
        values = chosen.abs().log2_().round_().exp2_().copysign_(chosen)
        signal[positions] = chosen - values
        sent[name] = positions, values
    return sent


def torch_encode(sent: Entries) -> dict[str, bytes]:
    """Gaps, and each value's sign and exponent, in byte planes under zstd-1."""
    compressor, coded = zstandard.ZstdCompressor(level=1), {}
    for name, (positions, values) in sent.items():
        gaps = positions.diff(prepend=positions.new_zeros(1)).int().view(torch.uint8).view(-1, 4)
        powers = (values.view(torch.int32) >> 23).short().view(torch.uint8).view(-1, 2)
        planes = [compressor.compress(plane.numpy().tobytes()) for plane in (*gaps.T, *powers.T)]
        coded[name] = struct.pack("<6I", *map(len, planes)) + b"".join(planes)
    return coded


def torch_decode(coded: dict[str, bytes]) -> Entries:
    decompressor, sent = zstandard.ZstdDecompressor(), {}
    for name, data in coded.items():
        ends = np.cumsum([24, *struct.unpack_from("<6I", data)])
        planes = [np.frombuffer(decompressor.decompress(data[ends[i] : ends[i + 1]]), "u1") for i in range(6)]
        gaps = torch.from_numpy(np.stack(planes[:4], 1).view(np.int32).ravel())
        powers = torch.from_numpy(np.stack(planes[4:], 1).view(np.int16).ravel())
        sent[name] = gaps.cumsum(0), (powers.int() << 23).view(torch.float32)
    return sent


def torch_step(replica: Replica, contributions: list[Entries]) -> None:
    for name, theta in replica.theta.items():
        gradient, momentum = torch.zeros_like(theta), replica.momentum[name]
        for sent in contributions:
            gradient.view(-1).index_add_(0, *sent[name])
        gradient *= OUTER.weight
        momentum.mul_(OUTER.momentum).add_(gradient)
        momentum.masked_fill_(momentum.abs() < 2**-100, 0)
        theta -= (momentum * OUTER.momentum).add_(gradient).mul_(OUTER.rate)
        replica.visible[name].copy_(theta)


def memory(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


class Stopwatch:
    """The shortest time, and the most memory added, over the runs of each named piece of work."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self.extra: dict[str, int] = {}

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, start = memory("VmRSS"), time.perf_counter()
        yield
        self.seconds[name] = min(self.seconds.get(name, np.inf), time.perf_counter() - start)
        self.extra[name] = max(self.extra.get(name, 0), memory("VmHWM") - before)


def whole_round(replica: Replica, buffer: ErrorBuffer, train: Callable[[], Tensors], watch: Stopwatch) -> str:
    """One trainer's side of a round with two, through the public interface."""
    with tempfile.TemporaryDirectory() as folder:
        own, other = Path(folder, "own"), Path(folder, "other")
        with open(other, "wb") as file:
            buffer.contribute(file, 1, 4, SETTINGS, train())
        buffer.zero()
        local = train()
        with watch("absorb and contribute"), open(own, "wb") as file:
            report = buffer.contribute(file, 1, 4, SETTINGS, local)
        with watch("screen and step on two"):
            counted = replica.step([(b"own", own), (b"other", other)], 1, SETTINGS).counted
        with watch("both digests"):
            digests = replica.digest, replica.state_digest()
        assert len(counted) == len(set(digests)) == 2
        buffer.zero()
        bits = 8 * own.stat().st_size / report.total
    return f"{report.total:,} parameters, {report.sent / report.total:.1%} sent, {bits:.3f} bits a parameter"


def stages(replica: Replica, buffer: ErrorBuffer, local: Tensors, watch: Stopwatch) -> str:
    """Each stage alone, ours and then torch's, on the same input."""
    kernels, blocks = replica.kernels, replica.blocks
    indices = range(len(blocks))

    def operands(i: int) -> tuple[Tensor, Tensor, Tensor, GateRule]:
        return blocks[i].of(replica.theta), blocks[i].of(buffer.error), blocks[i].of(local), RULE

    def encode(i: int) -> bytes:
        return encode_block(blocks[i].words(replica.visible), chosen[i].positions, chosen[i].values, "pulse")

    def decode(i: int) -> Sparse:
        return decode_block(blocks[i].words(replica.visible), coded[i], "pulse")

    def step(i: int) -> None:
        state = [blocks[i].of(part) for part in (replica.theta, replica.momentum, replica.visible)]
        kernels.step(state[0], state[1], state[2], [decoded[i]] * 2, OUTER)

    with watch("gate"):
        chosen: list[Selection] = list(map_ordered(lambda i: kernels.select(*operands(i)), indices))
        list(map_ordered(lambda i: kernels.settle(*operands(i)), indices))
    buffer.zero()
    with watch("torch gate"):
        sent = torch_gate(replica.theta, buffer.error, local)
    buffer.zero()
    assert sum(len(c.positions) for c in chosen) == sum(len(positions) for positions, _ in sent.values())
    with watch("encode"):
        coded: list[bytes] = list(map_ordered(encode, indices))
    with watch("torch encode"):
        planes = torch_encode(sent)
    with watch("decode"):
        decoded: list[Sparse] = list(map_ordered(decode, indices))
    with watch("torch decode"):
        received = torch_decode(planes)
    assert all(torch.equal(a, b) for name in sent for a, b in zip(sent[name], received[name], strict=True))
    with watch("outer step"):
        list(map_ordered(step, indices))
    with watch("torch outer step"):
        torch_step(replica, [received] * 2)
    ratio = sum(map(len, planes.values())) / sum(map(len, coded))
    return f"torch's byte planes under zstd-1 take {ratio:.2f} times our bytes"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--layers", type=int, default=30, help="30 gives 135M parameters and needs 4 GB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--movement", type=float, default=1e-5, help="deviation of the pseudo-gradient")
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    replica = make_replica(options.layers)
    buffer, watch = ErrorBuffer(replica), Stopwatch()
    local = {name: torch.empty_like(theta) for name, theta in replica.theta.items()}
    for untouched in *buffer.error.values(), *replica.momentum.values():
        untouched.zero_()

    def train() -> Tensors:
        for name, theta in replica.theta.items():
            local[name].normal_(0, options.movement).add_(theta)
        return local

    sizes = [whole_round(replica, buffer, train, watch) for _ in range(options.repeats)]
    whole = Table("a trainer's round", "seconds", "extra MB", caption=sizes[-1], min_width=70)
    for name, seconds in watch.seconds.items():
        whole.add_row(name, f"{seconds:.2f}", f"{watch.extra[name] / 1e6:.0f}")
    whole.add_row("in all", f"{sum(watch.seconds.values()):.2f}")

    train()
    sizes = [stages(replica, buffer, local, watch) for _ in range(options.repeats)]
    table = Table("stage", "ours, s", "torch, s", "speed-up", "ours, MB", "torch, MB", caption=sizes[0])
    names = ["gate", "encode", "decode", "outer step"]
    for label, group in [*((name, [name]) for name in names), ("in all", names)]:
        ours, plain = (sum(watch.seconds[prefix + name] for name in group) for prefix in ("", "torch "))
        extra = (max(watch.extra[prefix + name] for name in group) / 1e6 for prefix in ("", "torch "))
        table.add_row(
            label, f"{ours:.2f}", f"{plain:.2f}", f"{plain / ours:.1f}x", *map("{:.0f}".format, extra)
        )
    Console().print(whole, table)


if __name__ == "__main__":
    main()
