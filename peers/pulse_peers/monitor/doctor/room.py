"""Whether a run fits this machine's memory and disk, by the rules that `train`, `serve` and `verify` go by."""

import shutil
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from pulse_peers.monitor.doctor.findings import Finding
from pulse_swarm.errors import PulseError
from pulse_swarm.models.driver import is_wsl
from pulse_swarm.node.disk_needs import disk_needs
from pulse_swarm.node.footprint import MemoryNeeds, Workload, verifying_needs
from pulse_swarm.protocol.exchanges import GATED, ExchangeRules

WSL_REMEDY = r"raise `memory` under [wsl2] in %UserProfile%\.wslconfig, then run `wsl --shutdown`"


def _existing(home: Path) -> Path:
    return next(folder for folder in (home.absolute(), *home.absolute().parents) if folder.exists())


def check_memory(
    role: str,
    parameters: int,
    device: str | None,
    home: Path,
    exchange: ExchangeRules = GATED,
    verifying: bool = False,
    peers: int = 1,
) -> tuple[Finding, int]:
    """The finding, and the bytes of state that the peer would keep in memory-mapped files on its disk.

    A peer that is `verifying` does that beside its role. `peers` is how many share the host and the disk.
    """
    from pulse_swarm.models.devices import pick_device
    from pulse_swarm.node import memory
    from pulse_swarm.rl.optimizer import default_optimizer

    duty = verifying_needs(parameters) if verifying else MemoryNeeds(0, 0, 0)
    notes, mapped = [f"verifying takes {decimal(duty.host)} of it"] if verifying else [], duty.disk
    try:
        if role in ("trainer", "inference"):
            chosen = memory.choose_device(device, None, parameters)
        else:
            chosen = pick_device(device if role == "verifier" else "cpu")
        room = memory.Room.here(chosen, _existing(home)).shared_by(peers)
        left = room.beside_verifier(parameters) if verifying else room
        if role == "trainer":
            work = Workload.guess(parameters, exchange)
            placement = memory.place_trainer(work, left, default_optimizer(chosen))
            notes, mapped = [*notes, str(placement)], mapped + placement.needs.disk
        elif role == "inference":
            memory.require_room_to_serve(parameters, left)
        elif role == "verifier":
            place = memory.place_verifier(parameters, left)
            notes, mapped = [f"outer state: {place}"], verifying_needs(parameters).disk * (place == "disk")
    except PulseError as error:
        cause, _, remedy = str(error).partition("; ")
        in_wsl = is_wsl() and " of memory" in cause
        return Finding("FAIL", "memory", cause, WSL_REMEDY if in_wsl else remedy), mapped
    text = f"the run fits the {decimal(room.host)} that is free"
    text += " for each peer" if peers > 1 else ""
    text += "" if room.gpu is None else f", and the GPU's {decimal(room.gpu)}"
    return Finding("ok", "memory", "; ".join([text, *notes])), mapped


def check_disk(
    role: str,
    parameters: int,
    home: Path,
    mapped: int = 0,
    exchange: ExchangeRules = GATED,
    verifying: bool = False,
) -> Finding:
    room = shutil.disk_usage(_existing(home)).free
    for payload in (home / "payloads").glob("*"):  # what the peer holds already counts towards its needs
        with suppress(OSError):
            room += payload.stat().st_size
    needs = disk_needs(role, exchange, verifying)
    least, most = needs.least_disk * parameters + mapped, needs.disk * parameters + mapped
    text = f"the run needs about {decimal(most)}; there is room for {decimal(room)} at {home}"
    if room < least:
        return Finding(
            "FAIL", "disk", text, f"free {decimal(least - room)} or more, or name a --home on another disk"
        )
    if room < most:
        return Finding(
            "warn", "disk", text, "cap the peer's payloads with --max-disk, or name a --home on another disk"
        )
    return Finding("ok", "disk", text)
