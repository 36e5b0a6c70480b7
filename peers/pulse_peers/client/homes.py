"""Finding a trainer's home, and the options that it remembers."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.storage.home import Home

# Those that describe the volunteer and the machine. A seed or a file to report to is for one start only.
REMEMBERED = (
    *("name", "device", "max_gpu_memory", "arrangement", "outer_state", "optimizer", "rollouts", "hours"),
    *("yield_gpu", "listen", "announce", "upnp", "no_direct_links", "max_upload", "max_disk"),
)
_OPTIONS = "options.json"


def the_home(given: Path | None) -> Home:
    """With none given, the only trainer's home in the default place."""
    if given:
        if not Home(given).exists():
            raise PulseError(f"{given} is no peer's home; give the --home that `train` was given")
        return Home(given)
    folders = sorted(platformdirs.user_data_path("pulse-swarm").glob("*/trainer"))
    if len(homes := [home for home in map(Home, folders) if home.exists() and home.join_file.exists()]) == 1:
        return homes[0]
    if not homes:
        raise PulseError(
            "no trainer has joined a run from this account; give a join code, or the --home of one"
        )
    listed = ", ".join(str(home.path) for home in homes)
    raise PulseError(f"this account has trained in {len(homes)} runs; choose with --home from {listed}")


def recall(home: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        stored = json.loads((home / _OPTIONS).read_bytes())["options"]
        return {key: stored[key] for key in REMEMBERED if key in stored}
    return {}


def remember(home: Home, options: Mapping[str, Any]) -> None:
    if options != recall(home.path):
        write_atomically(home.path / _OPTIONS, json.dumps({"version": 1, "options": options}).encode())
