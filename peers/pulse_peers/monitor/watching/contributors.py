"""Everyone who ever contributed: what the log shows of each, and what a server has kept."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, Field

from pulse_peers.monitor.watching.text import line
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.records import Commit, Version
from pulse_swarm.protocol.reports import Credit
from pulse_swarm.telemetry.reading import Ask, credit_pages


class Contributors(BaseModel):
    contributions: Counter[bytes] = Counter()
    first: dict[bytes, int] = {}
    last: dict[bytes, int] = {}
    pieces: Counter[bytes] = Counter()
    holders: list[tuple[bytes, ...]] = []  # of each slice, by the newest version
    credits: dict[bytes, Credit] = Field(default={}, exclude=True)

    def count(self, commit: Commit) -> None:
        for entry in commit.entries:
            self.contributions[entry.peer] += 1
            self.first.setdefault(entry.peer, commit.round)
            self.last[entry.peer] = commit.round

    def count_pieces(self, version: Version) -> None:
        for index, holders in enumerate(self.holders if version.slices else ()):
            self.pieces.update(() if index in version.missed else holders)
        self.holders = list(map(version.holders_of, range(len(version.slices))))

    async def read(self, ask: Ask) -> None:
        async for records in credit_pages(ask):
            self.credits |= {record.credit.peer: record.credit for record in records}

    def rows(self, present: Collection[bytes] | None) -> list[dict[str, Any]]:
        """Most contributions first. `present` is None while no one can say who is."""
        ranked = sorted(self.contributions, key=lambda p: (-self.contributions[p], self.first[p], p))
        return [self._row(peer, None if present is None else peer in present) for peer in ranked]

    def _row(self, peer: bytes, present: bool | None) -> dict[str, Any]:
        credit = self.credits.get(peer) or Credit(peer=peer)
        return {
            "id": peer_name(peer),
            "name": line(credit.name),
            "contributions": self.contributions[peer],
            "steps": credit.steps or (0 if credit.judged else None),
            "pieces": self.pieces[peer],
            "first_round": self.first[peer],
            "last_round": self.last[peer],
            "present": present,
            "clipped": credit.clipped if credit.judged else None,
            "left_out": credit.left_out if credit.judged else None,
            "agreement": credit.agreement,
            "marks": list(credit.marks),
        }
