"""Whether a run's model fits this machine, and where a trainer's state goes."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch
from rich.filesize import decimal

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import free_gpu_memory, limit_gpu_memory, pick_device, require_working
from pulse_swarm.models.driver import torch_remedy
from pulse_swarm.node.footprint import REPLICA as REPLICA
from pulse_swarm.node.footprint import (
    WORKING_BYTES,
    MemoryNeeds,
    Workload,
    card_bytes,
    outer_sizes,
    serving_needs,
)
from pulse_swarm.node.footprint import Place as Place
from pulse_swarm.rl.arrangement import ARRANGEMENTS, Arrangement

log = logging.getLogger(__name__)

LARGE_PARAMETERS = 500_000_000
# Beside a model whose shape is not known.
GPU_WORKING_BYTES, HOST_WORKING_BYTES = 2 * WORKING_BYTES, WORKING_BYTES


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

    def shared_by(self, peers: int) -> Self:
        return type(self)(self.host // peers, self.gpu, self.disk // peers)

    @property
    def device(self) -> int:
        """Where the model runs."""
        return self.host if self.gpu is None else self.gpu

    def shortage(self, needs: MemoryNeeds) -> str | None:
        """What is lacking, if anything. With no GPU, the host holds its share."""
        wanted = [("memory", needs.host + (needs.gpu if self.gpu is None else 0), self.host)]
        wanted[:0] = [] if self.gpu is None else [("GPU memory", needs.gpu, self.gpu)]
        for what, needed, free in [*wanted, ("disk", needs.disk, self.disk)]:
            if needed > free:
                return f"{decimal(needed)} of {what}, and {decimal(max(0, free))} is free"
        return None


class Placement(NamedTuple):
    arrangement: Arrangement | None
    """None on a CPU."""
    outer_state: Place
    needs: MemoryNeeds

    def __str__(self) -> str:
        own = (
            f"arrangement: {self.arrangement} ({ARRANGEMENTS[self.arrangement]}); "
            if self.arrangement
            else ""
        )
        return f"{own}outer state: {self.outer_state}"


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
            "run `doctor` in place of this command to find the cause, or insist with --device cpu"
        )
    if device.type == "cpu" and name is None and shutil.which("nvidia-smi"):
        log.warning(
            "there is an NVIDIA driver, but torch sees no GPU, so the CPU computes; try: %s", torch_remedy()
        )
    if device.type == "cuda":
        require_working(device)
    if device.type == "cuda" or max_gpu_memory is not None:
        limit_gpu_memory(device, max_gpu_memory)
    return device


def place_trainer(
    work: Workload,
    room: Room,
    optimizer: str,
    arrangement: Arrangement | None = None,
    outer_state: Place | None = None,
) -> Placement:
    """The fastest arrangement and place that fit, of those that the volunteer has left open."""
    if room.gpu is None and arrangement not in (None, "device"):
        raise PulseError("--arrangement moves state off a GPU, and this peer runs on the CPU; drop the flag")
    if outer_state == "device" and (room.gpu is None or not work.exchange.trainers_step):
        outer_state = "host"
    for choice, place in _preferences(work, room, optimizer, arrangement, outer_state):
        needs = work.needs(choice, optimizer, place)
        if not (shortage := room.shortage(needs)):
            return Placement(choice, place, needs)
    flags = {"--arrangement": room.gpu and arrangement, "--outer-state": outer_state}
    if asked := [flag for flag, value in flags.items() if value and value != "disk"]:
        raise PulseError(
            f"this run needs {shortage}; leave {' and '.join(asked)} out, or use a larger machine"
        )
    remedy = "free some, or use a larger machine"
    if room.gpu is not None:
        serving = serving_needs(work.parameters, on_gpu=True)
        able = f"A card of {decimal(card_bytes(serving.gpu))}" if serving.gpu > room.gpu else "This card"
        remedy += f". {able} can still supply rollouts to trainers: pulse-swarm serve JOIN --rollouts"
    raise PulseError(f"this run needs {shortage}; {remedy}")


def _preferences(
    work: Workload, room: Room, optimizer: str, arrangement: Arrangement | None, outer_state: Place | None
) -> Iterator[tuple[Arrangement | None, Place]]:
    """The last needs the least memory."""
    places: list[Place] = [outer_state] if outer_state else ["host", "disk"]
    if room.gpu is None:
        yield from product([None], places)
        return
    choices = [arrangement] if arrangement else list(ARRANGEMENTS)
    # Sampling takes most of a step, so whatever would stay on the card meanwhile yields to the caches.
    with_card: list[Place] = places if outer_state or not work.exchange.trainers_step else ["device", *places]
    for choice, place in product(choices, with_card):
        crowds = choice == "device" or place == "device"
        if choice != "disk" and not (crowds and work.sampling_bytes(choice, optimizer, place) > room.gpu):
            yield choice, place
    yield from product(choices, places)


def place_outer_state(parameters: int, room: Room, learner: int, outer: int, asked: Place | None) -> Place:
    """The fastest place that fits, for a peer that samples nothing. `learner` and `outer` are bytes a parameter."""
    sizes = outer_sizes(outer)
    for place in [asked] if asked else sizes:
        gpu, host, disk = (size * parameters for size in sizes[place])
        gpu += learner * parameters + (0 if room.gpu is None else GPU_WORKING_BYTES)
        if not (shortage := room.shortage(MemoryNeeds(gpu, host + HOST_WORKING_BYTES, disk))):
            return "host" if place == "device" and room.gpu is None else place
    remedy = "leave --outer-state out" if asked and asked != "disk" else "free some"
    raise PulseError(f"this run needs {shortage}; {remedy}, or use a larger machine")


def require_room_to_serve(parameters: int, room: Room) -> None:
    if shortage := room.shortage(serving_needs(parameters, room.gpu is not None)):
        raise PulseError(f"serving this run needs {shortage}; free some, or use `follow` with another server")
