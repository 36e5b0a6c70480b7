"""Progress lines for a command's long loop."""

import sys
import time

SECONDS_BETWEEN_LINES = 5.0


class Progress:
    """Prints a line now and then to standard error, and nothing if the work is quick."""

    def __init__(self, what: str, total: int | None = None) -> None:
        self._what, self._total, self._done, self._shown = what, total, 0, time.monotonic()

    def advance(self, count: int = 1) -> None:
        self._done += count
        if time.monotonic() - self._shown >= SECONDS_BETWEEN_LINES:
            self._shown = time.monotonic()
            of = "" if self._total is None else f" of {self._total:,}"
            print(f"{self._what}: {self._done:,}{of}", file=sys.stderr, flush=True)
