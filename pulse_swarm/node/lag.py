"""Telling a peer that is catching up when it never will."""

from pulse_swarm.concurrency import Notice

TOO_SLOW = "this link or machine is too slow for the run; `pulse-swarm plan` says what it needs"
NEAR_ROUNDS = 2
PASSES = 2  # one may end further behind, since it can include an anchor


class Lag:
    def __init__(self) -> None:
        self._behind = self._lost = 0
        self._notice = Notice("gaining on the run again")

    def note(self, behind: int) -> None:
        """A pass has reached what was the newest round when it began, and is now this many rounds behind."""
        self._lost = self._lost + 1 if NEAR_ROUNDS < self._behind <= behind else 0
        self._behind = behind
        self._notice.set(
            f"rounds close faster than they can be caught up: {TOO_SLOW}" if self._lost >= PASSES else None
        )
