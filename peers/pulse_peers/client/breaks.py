"""When a trainer gives the machine back: on `pause`, outside its hours, and while another program uses the card."""

import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import psutil

from pulse_swarm.errors import PulseError

PAUSED = "paused"  # a file in the home, which `pause` makes and `resume` removes
BUSY_MIB = 1000  # of GPU memory in one other program. A desktop or a browser takes less.
LOOK_SECONDS, FREE_SECONDS = 5.0, 60.0
DAY = 24 * 60


@dataclass(frozen=True)
class Hours:
    """Stretches of the day in local time, in minutes. One may run past midnight."""

    text: str
    stretches: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> "Hours":
        clock, stretches = r"\s*([01]?\d|2[0-3]|24(?!:(?!00)))(?::([0-5]\d))?\s*", []
        for part in text.split(","):
            if not (match := re.fullmatch(f"{clock}-{clock}", part, re.ASCII)):
                raise PulseError(
                    f"--hours cannot be {text[:80]!r}; give times on a 24-hour clock, as in 22:00-07:30"
                )
            start, end = (60 * int(match[n]) + int(match[n + 1] or 0) for n in (1, 3))
            if start == end:
                raise PulseError(f"--hours {part.strip()} has no length; 0-24 is the whole day")
            stretches.append((start, (end - start) % DAY or DAY))
        return cls(text, tuple(stretches))

    def include(self, now: time.struct_time) -> bool:
        return any((60 * now.tm_hour + now.tm_min - start) % DAY < length for start, length in self.stretches)


def _rivals() -> Iterator[str]:
    """The other programs that take much of any card. Trainers of our own command are forks of one process."""
    report = subprocess.run(["nvidia-smi", "-q", "-x"], capture_output=True, timeout=20, check=True).stdout
    own = psutil.Process().cmdline()
    for process in ElementTree.fromstring(report).iter("process_info"):
        used = re.match(r"\d+", process.findtext("used_memory", ""))
        with suppress(psutil.Error, ValueError):
            if psutil.Process(int(process.findtext("pid", ""))).cmdline() == own:
                continue
        if used and int(used[0]) >= BUSY_MIB:
            yield Path(process.findtext("process_name", "")).name or "another program"


class Breaks:
    def __init__(self, home: Path, hours: Hours | None, yields: bool) -> None:
        self._home, self._hours, self._yields = home, hours, yields
        self._rival, self._looked_at, self._seen_at = "", -LOOK_SECONDS, -FREE_SECONDS
        if yields:
            try:
                list(_rivals())
            except (OSError, subprocess.SubprocessError, ElementTree.ParseError) as error:
                raise PulseError(
                    f"--yield-gpu asks nvidia-smi, which fails ({error}); leave the flag out"
                ) from None

    def reason(self) -> str | None:
        """Why the trainer must not work now, if so. This may block."""
        if (self._home / PAUSED).exists():
            return "paused; `pulse-swarm resume` goes on"
        if self._hours and not self._hours.include(time.localtime()):
            return f"paused outside the hours {self._hours.text}"
        now = time.monotonic()
        if self._yields and now > self._looked_at + LOOK_SECONDS:
            self._looked_at = now
            with suppress(OSError, subprocess.SubprocessError, ElementTree.ParseError):
                if rival := next(_rivals(), None):
                    self._rival, self._seen_at = rival, now
        return (
            f"paused while {self._rival} uses the GPU"
            if self._rival and now < self._seen_at + FREE_SECONDS
            else None
        )
