"""Times a device's kernels against plain torch and against a copy on that device.

Kernels are called on one block at a time, as a trainer calls them, and times include launching them
and bringing their sparse results to the host. Each result is first compared with torch's.
"""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pulse_kernels import backend
from pulse_kernels.backend import Backend
from pulse_kernels.backend_bits import words
from pulse_kernels.gate import GateRule, Sparse
from pulse_kernels.outer import OuterRule

GATE = GateRule(1.0, 1.6e-4, gated=True, rounded=True)
OUTER = OuterRule(0.5, 0.9, 0.7)
TOP_EXPONENT = 127


class Case:
    """One block's operands. Each method runs a kernel and returns what it produced."""

    def __init__(self, seed: int, length: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(seed)
        theta = 0.18 * torch.randn(length, generator=generator)
        local = theta + 1.4e-5 * torch.randn(length, generator=generator)
        self.visible = theta.bfloat16()
        self.theta, self.local = theta.to(device), local.to(device)
        self.error, self.momentum = torch.zeros_like(self.theta), torch.zeros_like(self.theta)
        self.old, self.new = self.theta.bfloat16(), self.local.bfloat16()
        self.sent = Sparse(*backend.REFERENCE.select(self.theta, self.error, self.local, GATE)[:2])
        self.changes = backend.REFERENCE.diff(self.old, self.new)

    def gate(self, kernels: Backend) -> list[Any]:
        chosen = kernels.select(self.theta, self.error, self.local, GATE)
        kernels.settle(self.theta, self.error, self.local, GATE)
        return [*chosen, self.error]

    def finite(self, kernels: Backend) -> list[Any]:
        return [kernels.finite(self.local)]

    def absorb(self, kernels: Backend) -> list[Any]:
        kernels.absorb(self.theta, self.error, self.local)
        return [self.error]

    def quantize(self, kernels: Backend) -> list[Any]:
        return [*kernels.quantize(self.visible, self.local, TOP_EXPONENT)]

    def add(self, kernels: Backend) -> list[Any]:
        kernels.add(self.local, self.sent)
        return [self.local]

    def step(self, kernels: Backend) -> list[Any]:
        kernels.step(self.theta, self.momentum, self.visible, [self.sent] * 2, OUTER)
        return [self.theta, self.momentum, self.visible]

    def diff(self, kernels: Backend) -> list[Any]:
        return [*kernels.diff(self.old, self.new)]

    def scatter(self, kernels: Backend) -> list[Any]:
        kernels.scatter(self.old, self.changes.positions, self.changes.words)
        return [self.old]

    def checksum(self, kernels: Backend) -> list[Any]:
        return [kernels.checksum(self.theta, self.local)]

    def copy(self, _: Backend) -> list[Any]:
        return [self.error.copy_(self.theta)]


Work = Callable[[Case, Backend], list[Any]]


def outcome(work: Work, kernels: Backend, length: int, device: torch.device) -> list[bytes]:
    parts = work(Case(0, length, device), kernels)
    return [np.asarray(words(part).cpu() if isinstance(part, Tensor) else part).tobytes() for part in parts]


def seconds(work: Work, kernels: Backend, cases: list[Case], repeats: int) -> float:
    device, times = cases[0].theta.device, []
    for _ in range(repeats):
        start = time.perf_counter()
        for case in cases:
            work(case, kernels)
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--backend", choices=["numba", "triton"], help="default: the device's own")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--length", type=int, help="entries in a block; by default a trainer's")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.length is None:
        from pulse_swarm.loco.header import BLOCK  # scripts/check_gpu runs where its packages are missing

        options.length = BLOCK
    torch.set_num_threads(1)
    device = torch.device(options.device)
    kernels = backend.load(options.backend) if options.backend else backend.check(device)
    works: list[Work] = [
        Case.quantize,
        Case.add,
        Case.finite,
        Case.absorb,
        Case.gate,
        Case.step,
        Case.checksum,
    ]
    if kernels.name != "numba":  # which uses torch's diff and scatter
        works += [Case.diff, Case.scatter]

    cases = [Case(seed, options.length, device) for seed in range(options.blocks)]
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device}, one thread"
    print(f"{options.blocks} blocks of {options.length:,} on {name}:\n")
    print(f"| kernel | {kernels.name}, ms | torch, ms | speed-up | FP32 copies |\n" + "| --- " * 5 + "|")
    rows = []
    for work in works:
        ours, plain = (outcome(work, each, options.length, device) for each in (kernels, backend.REFERENCE))
        if ours != plain:
            sys.exit(f"{kernels.name}'s {work.__name__} differs from torch's on {device}: please report it")
        rows.append([seconds(work, each, cases, options.repeats) for each in (kernels, backend.REFERENCE)])
    copy = seconds(Case.copy, kernels, cases, options.repeats)
    for work, (fast, slow) in zip(works, rows, strict=True):
        figures = f"{fast * 1e3:.1f} | {slow * 1e3:.1f} | {slow / fast:.1f}x | {fast / copy:.1f}"
        print(f"| {work.__name__} | {figures} |")
    print(f"| copy | | {copy * 1e3:.1f} | | 1.0 |")


if __name__ == "__main__":
    main()
