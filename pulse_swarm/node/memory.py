"""Whether a run's model fits this machine, and where its outer state goes. Only the spec is needed."""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import psutil
import torch
from rich.filesize import decimal

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import free_gpu_memory, limit_gpu_memory, pick_device

Place = Literal["device", "host", "disk"]

LARGE_PARAMETERS = 500_000_000
# In bytes a parameter. A GPU holds BF16 weights, and a CPU 2 bytes that rounding sets aside.
MODEL = 2 + 4 + 4  # with FP32 master weights and gradients
OPTIMIZER = {"adamw": 8, "adamw8bit": 2}
REPLICA, ERROR_BUFFER = 8, 4
BF16_COPIES = 4  # the visible and the sealed weights, which are never on a GPU
CODING = 1  # decoded contributions and a patch, always in host memory
# For activations, caches and blocks under way.
GPU_WORKING_BYTES, HOST_WORKING_BYTES = 2 * 10**9, 10**9


@dataclass(frozen=True)
class Room:
    """Bytes free. `gpu` is None when the model runs on the CPU."""

    host: int
    gpu: int | None
    disk: int

    @classmethod
    def here(cls, device: torch.device, home: Path) -> Self:
        gpu = free_gpu_memory(device) if device.type == "cuda" else None
        return cls(free_host_memory(), gpu, shutil.disk_usage(home).free)

    @property
    def device(self) -> int:
        """Where the model runs."""
        return self.host if self.gpu is None else self.gpu

    def shortage(self, host: int = 0, gpu: int = 0, disk: int = 0) -> str | None:
        """What is lacking for so many bytes and the room to work. With no GPU, the host holds its share."""
        needs = [("memory", HOST_WORKING_BYTES + host + (gpu if self.gpu is None else 0), self.host)]
        needs += [] if self.gpu is None else [("GPU memory", GPU_WORKING_BYTES + gpu, self.gpu)]
        for what, needed, free in [*needs, ("disk", disk, self.disk)]:
            if needed > free:
                return f"{decimal(needed)} of {what}, and {decimal(max(0, free))} is free"
        return None


def free_host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """In a container the system's figure is the whole machine's."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError, KeyError):
        limit = int((cgroup / "memory.max").read_text())
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        free = min(free, limit - int(used["anon"]))
    return free


def choose_device(name: str | None, max_gpu_memory: int | None, parameters: int) -> torch.device:
    device = pick_device(name)
    if device.type == "cpu" and name is None and parameters > LARGE_PARAMETERS:
        raise PulseError(
            f"torch sees no GPU, and a model of {parameters / 1e9:.1f}B parameters is very slow on a CPU; "
            "install a CUDA build of torch, or insist with --device cpu"
        )
    if device.type == "cuda" or max_gpu_memory is not None:
        limit_gpu_memory(device, max_gpu_memory)
    return device


def trainer_sizes(optimizer: str) -> tuple[int, int]:
    """For `place_outer_state`."""
    return MODEL + OPTIMIZER[optimizer], REPLICA + ERROR_BUFFER


def place_outer_state(parameters: int, room: Room, learner: int, outer: int, asked: Place | None) -> Place:
    """The fastest place that fits. `learner` and `outer` are bytes a parameter, the latter of FP32 state."""
    needs: dict[Place, tuple[int, int, int]] = {
        "device": (CODING + BF16_COPIES, learner + outer, 0),
        "host": (CODING + BF16_COPIES + outer, learner, 0),
        "disk": (CODING, learner, BF16_COPIES + outer),
    }
    for place in [asked] if asked else needs:
        shortage = room.shortage(*(size * parameters for size in needs[place]))
        if shortage is None:
            return "host" if place == "device" and room.gpu is None else place
    remedy = "leave --outer-state out" if asked and asked != "disk" else "free some"
    raise PulseError(f"this run needs {shortage}; {remedy}, or use a larger machine")


def require_room_to_serve(parameters: int, room: Room) -> None:
    """A CPU holds FP32 weights. A GPU holds BF16 ones, and the host a copy of them."""
    if shortage := room.shortage(host=2 * parameters, gpu=2 * parameters):
        raise PulseError(f"serving this run needs {shortage}; free some, or use `follow` with another server")
