"""Each kernel's bits against the CPU's reference, and its time against plain torch and a copy."""

import runpy
import sys
from argparse import Namespace

import torch

from pulse_kernels import backend
from scripts.gpu_check.outcome import require


def run(options: Namespace) -> None:
    device = torch.device(options.device)
    wanted = backend.load(backend.preferred(device)).name
    require(backend.check(device).name == wanted, f"the {wanted} kernels do not give the reference's bits")
    print(f"Every {wanted} kernel gives the bits of the reference on the CPU.\n")
    sys.argv[1:] = [
        "--device",
        options.device,
        "--length",
        str(options.block),
        "--blocks",
        str(options.blocks),
    ]
    runpy.run_module("scripts.bench.bench_kernels", run_name="__main__")
