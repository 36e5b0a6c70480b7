"""What torchrun starts for `under_torchrun`."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.swarm import jobs, loops


def die_once_in_step(number, mark):
    def half_loss(model, seed, rank, offset):
        if rank == 1 and seed == number and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return original(model, seed, rank, offset)

    original, jobs.half_loss = jobs.half_loss, half_loss


if __name__ == "__main__":
    kind, join, home, *flags = sys.argv[1:]
    if kind == "trl":
        loops.example("swarm_trl.py", join, "--home", home, *flags)
    else:
        dist.init_process_group("gloo")
        die_once_in_step(5, Path(f"{home}.died"))
        jobs.train(dist.get_rank(), join, home, kind, 0, torch.float32, 3)
        dist.destroy_process_group()
