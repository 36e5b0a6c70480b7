"""What a peer is doing just now, for a display that reads it from another thread."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from pulse_swarm.protocol.reports import Phase, Standing

DOING: dict[Phase, str] = {
    "steps": "training",
    "coding": "coding its contribution",
    "waiting": "waiting for the round to close",
    "fetching": "fetching contributions",
    "applying": "applying the round's update",
}


@dataclass
class Activity:
    what: str = "starting"
    since: float = field(default_factory=time.monotonic)
    steps: int = 0  # since this start
    standing: Standing = field(default_factory=Standing)

    def begin(self, what: str) -> None:
        if what != self.what:
            self.what, self.since = what, time.monotonic()

    @contextmanager
    def doing(self, what: str) -> Iterator[None]:
        before = self.what, self.since
        self.begin(what)
        try:
            yield
        finally:
            self.what, self.since = before
