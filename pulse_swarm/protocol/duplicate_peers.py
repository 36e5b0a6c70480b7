"""Telling a peer that has restarted from two that run at once on copies of one home."""

from dataclasses import dataclass

MAX_PEERS = 8192
OVERLAPS = 3  # a dead process may still have one heartbeat on its way


@dataclass
class _Lives:
    last: int
    older: int | None = None
    newer: int | None = None
    overlaps: int = 0


class DuplicatePeers:
    """A *life* is a number that a peer draws each time it starts."""

    def __init__(self) -> None:
        self._lives: dict[bytes, _Lives] = {}

    def is_second(self, peer: bytes, life: int) -> bool:
        """Note a heartbeat. True if an earlier life of the peer keeps sending them beside this one."""
        lives = self._lives.pop(peer, None) or _Lives(life, newer=life)
        self._lives[peer] = lives
        if len(self._lives) > MAX_PEERS:
            del self._lives[next(iter(self._lives))]
        if life == lives.older:
            lives.overlaps += 1
        elif life != lives.newer:
            lives.older, lives.newer, lives.overlaps = lives.last, life, 0
        elif lives.overlaps >= OVERLAPS:
            return True
        lives.last = life
        return False
