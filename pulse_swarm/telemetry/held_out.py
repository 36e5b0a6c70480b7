"""A server's count of the marks that trainers give to the held-out prompts."""

import time
from collections.abc import Iterator

from pulse_swarm.protocol.held_out import tally
from pulse_swarm.protocol.reports import HeldOutMarks, Score
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.rounds import OPEN_ROUNDS

NEAR_ROUNDS = 8
SETTLE_SECONDS = 20.0  # after the last report, if some scorers have sent none


def _near(history: History, round: int) -> Iterator[frozenset[bytes]]:
    """The contributors of a round and of those before it, or for round 0 of those after it."""
    rounds = range(round, max(0, round - NEAR_ROUNDS), -1) or range(
        1, 1 + min(NEAR_ROUNDS, history.chain.round)
    )
    return (frozenset(entry.peer for entry in history.commit(each).entries) for each in rounds)


def scorers(history: History, round: int) -> frozenset[bytes]:
    return next(filter(None, _near(history, round)), frozenset())


class HeldOutBook:
    def __init__(self, history: History) -> None:
        self._history, self._chain = history, history.chain
        self._reports: dict[int, dict[bytes, HeldOutMarks]] = {}
        self._heard_at: dict[int, float] = {}  # of the rounds that have news
        self._settled: set[int] = set()

    def _is_open(self, round: int) -> bool:
        """The base model's turn comes whenever trainers have time to spare."""
        return not round or abs(round - self._chain.round) <= OPEN_ROUNDS

    def hear(self, peer: bytes, report: HeldOutMarks) -> None:
        round = report.round
        if not self._is_open(round) or round in self._settled or round > self._chain.round:
            return
        if peer in scorers(self._history, round) and peer not in self._reports.setdefault(round, {}):
            self._reports[round][peer], self._heard_at[round] = report, time.monotonic()

    def settle(self) -> Iterator[Score]:
        """The scores that are complete, or as complete as they will get."""
        history = self._history
        for round, heard_at in sorted(self._heard_at.items()):
            dealt, digest = scorers(history, round), history.digest(round)
            waiting = dealt - self._reports[round].keys() and time.monotonic() < heard_at + SETTLE_SECONDS
            if waiting or round > self._chain.sealed_round:
                continue
            del self._heard_at[round]
            true = {peer: report for peer, report in self._reports[round].items() if report.digest == digest}
            # A lone trainer has to be believed, but not one that only happens to be alone in a round.
            quorum = min(2, len(frozenset().union(*_near(history, round))))
            if true and (score := tally(true, dealt, quorum)):
                self._settled.add(round)
                yield score
        self._settled = set(filter(self._is_open, self._settled))
        self._reports = {
            round: reports
            for round, reports in self._reports.items()
            if round in self._heard_at or (self._is_open(round) and round not in self._settled)
        }
