"""Whether a run's model fits this machine, and where a trainer's state goes."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import psutil
import torch
from rich.filesize import decimal

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import free_gpu_memory, limit_gpu_memory, pick_device, require_working
from pulse_swarm.models.driver import torch_remedy
from pulse_swarm.node.footprint import (
    FP32,
    OPTIMIZER,
    WORKING_BYTES,
    MemoryNeeds,
    Workload,
    card_bytes,
    exchange_needs,
    outer_state_needs,
    serving_needs,
    verifying_needs,
)
from pulse_swarm.node.footprint import Place as Place
from pulse_swarm.protocol.exchanges import ExchangeRules
from pulse_swarm.rl.arrangement import ARRANGEMENTS, Arrangement

if TYPE_CHECKING:
    from pulse_swarm.net.interfaces import Membership

log = logging.getLogger(__name__)

LARGE_PARAMETERS = 500_000_000


@dataclass(frozen=True)
class Room:
    """The bytes that are free on this machine. `gpu` is None when the model runs on the CPU."""

    host: int
    gpu: int | None
    disk: int

    @classmethod
    def here(cls, device: torch.device, home: Path) -> Self:
        gpu = free_gpu_memory(device) if device.type == "cuda" else None
        return cls(free_host_memory(), gpu, shutil.disk_usage(home).free)

    @classmethod
    def for_peer(cls, swarm: "Membership", role: str, device: torch.device) -> Self:
        """What is left for a peer's own role, since the run may have it verify or hold slices in the same process."""
        room, spec = cls.here(device, swarm.home.path), swarm.run.spec
        verifies = spec.exchange.verifies_beside(role) and swarm.identity.id in swarm.chain.verifiers
        if (
            role == "trainer" and swarm.chain.slices
        ):  # a holder's state is in files, and it takes only what fits
            return replace(room, host=room.host - verifying_needs(spec.model.parameters).host)
        return room.beside_verifier(spec.model.parameters) if verifies else room

    def beside_verifier(self, parameters: int) -> Self:
        needs = verifying_needs(parameters)
        if shortage := self.shortage(needs._replace(disk=0)):
            raise PulseError(f"verifying this run needs {shortage}; free some, or use a larger machine")
        return replace(self, host=self.host - needs.host, disk=max(0, self.disk - needs.disk))

    def shared_by(self, peers: int) -> Self:
        return type(self)(self.host // peers, self.gpu, self.disk // peers)

    @property
    def device(self) -> int:
        """The free memory of the device that runs the model."""
        return self.host if self.gpu is None else self.gpu

    def shortage(self, needs: MemoryNeeds) -> str | None:
        """Describe what is lacking, if anything. With no GPU, `needs.gpu` counts as host memory."""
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
    """Within the container's limit, if there is one: psutil reports the whole machine's memory."""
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
    """The choices to try, in order. The last needs the least memory."""
    places: list[Place] = [outer_state] if outer_state else ["host", "disk"]
    if room.gpu is None:
        yield from product([None], places)
        return
    choices = [arrangement] if arrangement else list(ARRANGEMENTS)
    # Sampling takes most of a step, so first try only the choices that leave the GPU room for its KV caches.
    with_card: list[Place] = places if outer_state or not work.exchange.trainers_step else ["device", *places]
    for choice, place in product(choices, with_card):
        crowds = choice == "device" or place == "device"
        if choice != "disk" and not (crowds and work.sampling_bytes(choice, optimizer, place) > room.gpu):
            yield choice, place
    yield from product(choices, places)


def place_verifier(parameters: int, room: Room) -> Place:
    """The fastest place for a verifier's outer state that fits."""
    return _first_fit(outer_state_needs(parameters), room, 2 * WORKING_BYTES * (room.gpu is not None))


def place_own_loop(parameters: int, exchange: ExchangeRules, room: Room, asked: Place) -> Place:
    """Where a SwarmOptimizer keeps its exchange's state. "device" stands for the fastest place that fits."""
    places = exchange_needs(parameters, exchange)
    # The loop has taken no step yet, so its gradients and its optimizer's state are still to come.
    to_come = (FP32 + OPTIMIZER["adamw"]) * parameters + WORKING_BYTES
    return _first_fit(places if asked == "device" else {asked: places[asked]}, room, to_come)


def _first_fit(places: dict[Place, MemoryNeeds], room: Room, spare: int) -> Place:
    """A place in the computing device's own memory must leave `spare` bytes there, unless it is the last."""
    for place, needs in places.items():
        competes = (place == "device" or room.gpu is None) and place != list(places)[-1]
        if not (shortage := room.shortage(needs._replace(gpu=needs.gpu + spare * competes))):
            return "host" if place == "device" and room.gpu is None else place
    remedy = "free some" if place == "disk" else "leave outer_state out"
    raise PulseError(f"this run needs {shortage}; {remedy}, or use a larger machine")


def require_room_to_serve(parameters: int, room: Room) -> None:
    if shortage := room.shortage(serving_needs(parameters, room.gpu is not None)):
        raise PulseError(f"serving this run needs {shortage}; free some, or use `follow` with another server")
