"""`pause` and `resume`."""

import os
import time
from contextlib import suppress

from pulse_peers.client.breaks import PAUSED
from pulse_swarm.storage.home import Home

RESTING = "resting"  # a file in the home, which has the id of a process that holds no model
NOTE_SECONDS = 15.0


def is_working(home: Home) -> bool:
    """Whether a trainer is running in this home, and has not given its memory back."""
    with suppress(OSError, ValueError):
        os.kill(int((home.path / RESTING).read_text()), 0)
        return False
    return home.is_in_use()


def pause(home: Home) -> str:
    """Returns once the memory is free."""
    (home.path / PAUSED).touch()
    homes, noted = [home, *map(Home, home.path.glob("trainer-*"))], time.monotonic()
    was_up = home.is_in_use()
    while any(map(is_working, homes)):
        if time.monotonic() > noted + NOTE_SECONDS:
            print("The trainer is finishing its step and saving its work.", flush=True)
            noted = time.monotonic()
        time.sleep(0.1)
    state = (
        "Paused, with its work saved" if was_up else "No trainer is running there, and one will start paused"
    )
    return f"{state}. `pulse-swarm resume` goes on."


def resume(home: Home) -> str:
    (home.path / PAUSED).unlink(missing_ok=True)
    return "Resumed." if home.is_in_use() else "No longer paused. No trainer is running there now."
