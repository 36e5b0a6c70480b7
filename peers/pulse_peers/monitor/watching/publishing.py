"""`dashboard --out`: the page as static files, for any web host."""

import json
import time
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_peers.monitor.watching.summary import Status

STATUS = "status.json"
# Only what is listed is published. Completions quote the data, and a peer's trouble may name a path or an address.
_PUBLIC = (
    *(
        "version",
        "model",
        "parameters",
        "about",
        "round",
        "sealed_round",
        "ended",
        "lr",
        "crowd",
        "no_signal",
    ),
    *("totals", "trends", "rounds", "events", "best", "kept", "direct_share"),
)
_EMPTY = ("completions", "peers", "voters", "verifiers", "left_out")


def public(status: "Status") -> "Status":
    return {key: status[key] for key in _PUBLIC} | {
        **{key: [] for key in _EMPTY},
        "written": time.time(),
        "run": status["run"][:12],
        "paused": status["paused"] and "a peer that it needs is down",
        "contributors": [row | {"id": row["id"][-8:]} for row in status["contributors"]],
    }


def require_own(out: Path) -> None:
    """Someone's own index.html must not be written over."""
    if out.exists() and not (out / "dashboard.js").is_file() and (not out.is_dir() or any(out.iterdir())):
        raise PulseError(f"{out} is not empty, and holds no earlier copy of the page; name a new folder")


def write_page(status: "Status", out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for file in files(__package__).joinpath("page").iterdir():
        write_atomically(out / file.name, file.read_bytes())
    write_atomically(out / STATUS, json.dumps(public(status)).encode())
