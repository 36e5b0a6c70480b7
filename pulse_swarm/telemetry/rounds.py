"""Each round's reward, sparsity, timings and accuracy, kept by hubs so that a late look shows the whole run.

Trainers and inference peers claim these figures in their presences, and nothing in the protocol rests on them.
Medians keep one false claim from setting a figure.
"""

import asyncio
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median, median_low
from typing import Any

from pulse_swarm.net.limits import MAX_TRACKED_PEERS
from pulse_swarm.protocol.presence import Presence, Score, Work
from pulse_swarm.protocol.requests import MAX_FIGURES, MAX_REWARD, FiguresPage, GetFigures, RoundFigures
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.table import Table

FILE = "figures.sqlite"
KEPT_ROUNDS = 100_000
OPEN_ROUNDS = 32  # for which trainers' claims are still taken
PERIOD_SECONDS = 2.0


def median_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


class RoundMetricsBook:
    def __init__(self, path: Path, history: History, is_hub: Callable[[], bool]) -> None:
        self._table, self._history, self._is_hub = Table(path, "figures", RoundFigures), history, is_hub
        self._work: dict[int, dict[bytes, tuple[Work, float | None]]] = {}
        self._scores: dict[int, dict[bytes, Score]] = {}
        self._scored: dict[bytes, int] = {}
        self._unwritten: set[int] = set()

    def hear(self, peer: bytes, presence: Presence) -> None:
        """Take a checked presence. A peer's first claim about a round is the one that counts."""
        if not self._is_hub():
            return
        work, score = presence.work, presence.score
        if work and presence.role == "trainer" and self._is_new(work.round, peer):
            reward = presence.reward if work.steps and abs(presence.reward or 0) <= MAX_REWARD else None
            self._work.setdefault(work.round, {})[peer] = (work, reward)
            self._unwritten.add(work.round)
        # Scoring may take any number of rounds, so a score only has to be later than the peer's last.
        if score and self._scored.get(peer, -1) < score.round <= self._history.chain.round + OPEN_ROUNDS:
            if len(self._scored) >= MAX_TRACKED_PEERS:
                self._scored.clear()
            self._scored[peer] = score.round
            self._scores.setdefault(score.round, {})[peer] = score
            self._unwritten.add(score.round)

    def _is_new(self, round: int, peer: bytes) -> bool:
        return abs(round - self._history.chain.round) <= OPEN_ROUNDS and peer not in self._work.get(round, ())

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(PERIOD_SECONDS)
                self._write()
        finally:
            self._write()

    async def answer(self, _: bytes, request: GetFigures) -> FiguresPage:
        self._write()
        rounds = self._table.after(request.after, MAX_FIGURES + 1)
        return FiguresPage(rounds=tuple(rounds[:MAX_FIGURES]), more=len(rounds) > MAX_FIGURES)

    def _write(self) -> None:
        newest = self._history.chain.round
        for round in sorted(round for round in self._unwritten if round <= newest):
            self._unwritten.remove(round)
            self._table.put({round: self._updated(self._table.get(round) or RoundFigures(round=round))})
            self._table.drop_up_to(newest - KEPT_ROUNDS)
        for claims in (self._work, self._scores):
            for round in [round for round in claims if round < newest - OPEN_ROUNDS]:
                del claims[round]

    def _updated(self, figures: RoundFigures) -> RoundFigures:
        changes: dict[str, Any] = {}
        claims = self._work.get(figures.round, {}).values()
        if len(claims) > figures.trainers:  # after a restart the file may know of more
            phases = zip(*(work.milliseconds for work, _ in claims), strict=True)
            changes |= {
                "trainers": len(claims),
                "reward": median_of_known(reward for _, reward in claims),
                "sent": median_of_known(work.sent for work, _ in claims),
                "milliseconds": tuple(map(median_low, phases)),
            }
        # The claims behind an old accuracy have been forgotten, and one late claim must not replace them.
        settled = figures.accuracy is not None and figures.round < self._history.chain.round - OPEN_ROUNDS
        if not settled and (scores := self._scores.get(figures.round)):
            sealed = (
                self._history.version(figures.round) if figures.round else self._history.chain.run.spec.model
            )
            true = [score.accuracy for score in scores.values() if sealed and score.digest == sealed.digest]
            changes |= {"accuracy": median(true)} if true else {}
        return figures.model_copy(update=changes)
