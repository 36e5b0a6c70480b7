"""Whether a run fits this machine's memory and disk, by the rules that `train` and `serve` go by."""

import platform
import shutil
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from pulse_peers.monitor.doctor.findings import Finding
from pulse_swarm.errors import PulseError
from pulse_swarm.node.disk_needs import NEEDS

WSL_REMEDY = r"raise `memory` under [wsl2] in %UserProfile%\.wslconfig, then run `wsl --shutdown`"


def _existing(home: Path) -> Path:
    return next(folder for folder in (home.absolute(), *home.absolute().parents) if folder.exists())


def check_memory(
    role: str, parameters: int, device: str | None, home: Path, dithered: bool = False
) -> tuple[Finding, int]:
    """Also gives the bytes of mapped files that take the place of memory."""
    from pulse_swarm.node import memory
    from pulse_swarm.node.footprint import Workload
    from pulse_swarm.rl.optimizer import default_optimizer

    placement = None
    try:
        chosen = memory.choose_device(device, None, parameters)
        room = memory.Room.here(chosen, _existing(home))
        if role == "trainer":
            placement = memory.place_trainer(
                Workload.guess(parameters, dithered), room, default_optimizer(chosen)
            )
        else:
            memory.require_room_to_serve(parameters, room)
    except PulseError as error:
        cause, _, remedy = str(error).partition("; ")
        in_wsl = "microsoft" in platform.release().lower() and " of memory" in cause
        return Finding("FAIL", "memory", cause, WSL_REMEDY if in_wsl else remedy), 0
    text = f"the run fits the {decimal(room.host)} that is free"
    text += "" if room.gpu is None else f", and the GPU's {decimal(room.gpu)}"
    text += f"; {placement}" if placement else ""
    return Finding("ok", "memory", text), placement.needs.disk if placement else 0


def check_disk(role: str, parameters: int, home: Path, mapped: int = 0) -> Finding:
    room = shutil.disk_usage(_existing(home)).free
    for payload in (home / "payloads").glob("*"):  # what the peer holds already counts towards its needs
        with suppress(OSError):
            room += payload.stat().st_size
    least, most = NEEDS[role].least_disk * parameters + mapped, NEEDS[role].disk * parameters + mapped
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
