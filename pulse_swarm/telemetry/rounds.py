"""A server's record of each round's metrics, so that someone who looks late sees the whole run.

Every value is a claim by a trainer or a scorer. The record holds their medians, so one false claim sets nothing.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median, median_low, mode
from typing import Any

from pydantic import ValidationError

from pulse_swarm.net.limits import MAX_TRACKED_PEERS
from pulse_swarm.protocol.reports import (
    LEARNING_METRICS,
    MAX_REWARDS,
    MAX_ROWS,
    Excerpts,
    GetMetrics,
    MetricsPage,
    RoundMetrics,
    Score,
)
from pulse_swarm.protocol.requests import MAX_ROSTER
from pulse_swarm.protocol.spec import MAX_SOURCES
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.table import Table

FILE = "figures.sqlite"
KEPT_ROUNDS = 100_000
OPEN_ROUNDS = 32  # how far a claim's round may be from the newest, for the claim to be taken


def excerpts_table(path: Path) -> Table[Excerpts]:
    """Its one row has the latest completions, so that a run that has ended still shows some."""
    return Table(path, "excerpts", Excerpts)


class RoundBook:
    def __init__(self, path: Path, history: History) -> None:
        self._table, self._history = Table(path, "rounds", RoundMetrics), history
        self._claims: dict[int, dict[bytes, RoundMetrics]] = {}
        self._scores: dict[int, dict[bytes, Score]] = {}
        self._last_scored: dict[bytes, int] = {}
        self._unwritten: set[int] = set()
        self._crowds: dict[int, Score] = {}
        self._migrate()

    def _migrate(self) -> None:
        """A home of codec 1 or 2 has each round's fields spread over two other tables."""
        tables, fields = ("learning", "figures"), dict[int, dict[str, Any]]()
        for row in (row for name in tables for row in self._table.fields_in(name)):
            fields.setdefault(row.get("round", -1), {}).update(row)
        rows = {}
        for round, values in fields.items():
            with suppress(ValidationError):
                rows[round] = RoundMetrics.model_validate(values)
        if rows and self._table.put(rows):
            self._table.drop_tables(*tables)

    def hear(self, peer: bytes, claim: RoundMetrics) -> bool:
        """Whether the claim was taken. A trainer's first claim about a round is the one that counts."""
        known = self._claims.get(claim.round, {})
        if (
            abs(claim.round - self._history.chain.round) > OPEN_ROUNDS
            or peer in known
            or len(known) >= MAX_ROSTER
        ):
            return False
        self._claims.setdefault(claim.round, {})[peer] = claim
        self._unwritten.add(claim.round)
        return True

    def hear_score(self, peer: bytes, score: Score) -> None:
        """Scoring may take any number of rounds, so a score only has to be later than the peer's last."""
        has_room = len(self._scores.get(score.round, ())) < MAX_ROSTER
        if (
            has_room
            and self._last_scored.get(peer, -1) < score.round <= self._history.chain.round + OPEN_ROUNDS
        ):
            if len(self._last_scored) >= MAX_TRACKED_PEERS:
                self._last_scored.clear()
            self._last_scored[peer] = score.round
            self._scores.setdefault(score.round, {})[peer] = score
            self._unwritten.add(score.round)

    def hear_crowd(self, score: Score) -> None:
        """The trainers' own score has been checked by several, so it prevails over any one scorer's."""
        self._crowds[score.round] = score
        self._unwritten.add(score.round)

    def page(self, request: GetMetrics) -> MetricsPage:
        self.write()
        rounds = self._table.after(request.after, MAX_ROWS + 1)
        return MetricsPage(rounds=tuple(rounds[:MAX_ROWS]), more=len(rounds) > MAX_ROWS)

    def merge(self, theirs: Sequence[RoundMetrics]) -> None:
        """Take in a page of another server's rounds."""
        ours = {row.round: row for row in self._table.after(theirs[0].round - 1, MAX_ROWS)} if theirs else {}
        self._table.put({row.round: _merged(ours.get(row.round), row) for row in theirs})

    def write(self) -> None:
        """Store the rounds that have new claims, once the log has their commit."""
        chain = self._history.chain
        for round in sorted(round for round in self._unwritten if round <= chain.round):
            if (
                round <= chain.sealed_round or round not in self._scores
            ):  # or a score still waits for its seal
                self._unwritten.remove(round)
            stored = self._table.get(round)
            row = _merged(stored, _summary(round, self._claims.get(round, {}).values()))
            # The claims behind an old accuracy have been forgotten, and one late claim must not replace them.
            settled = row.accuracy is not None and round < chain.round - OPEN_ROUNDS
            digest = self._history.digest(round) if round in self._scores and not settled else None
            true = [score for score in self._scores.get(round, {}).values() if score.digest == digest]
            if true := [self._crowds[round]] if round in self._crowds else true:
                accuracies = _medians_by_name([score.sources for score in true], MAX_SOURCES)
                accuracy = median(score.accuracy for score in true)
                row = row.model_copy(update={"accuracy": accuracy, "accuracies": accuracies})
            self._table.put({round: row})
            self._table.drop_up_to(chain.round - KEPT_ROUNDS)
        for claims in (self._claims, self._scores, self._crowds):
            for round in [round for round in claims if round < chain.round - OPEN_ROUNDS]:
                del claims[round]


def _merged(stored: RoundMetrics | None, new: RoundMetrics) -> RoundMetrics:
    """The summary of more trainers wins: after a restart, the file may know of more than memory does."""
    if stored is None:
        return new
    scored = (new if stored.accuracy is None else stored).model_dump(include={"accuracy", "accuracies"})
    return (new if new.trainers > stored.trainers else stored).model_copy(update=scored)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _summary(round: int, claims: Collection[RoundMetrics]) -> RoundMetrics:
    """Medians, except for `signal`. That is a mean, since the run learns as long as any trainer has signal."""
    values: dict[str, Any] = {
        key: _median(getattr(claim, key) for claim in claims) for key in ("reward", "sent", *LEARNING_METRICS)
    }
    if signals := [claim.signal for claim in claims if claim.signal is not None]:
        values["signal"] = fmean(signals)
    if timings := [claim.milliseconds for claim in claims if claim.milliseconds]:
        values["milliseconds"] = tuple(map(median_low, zip(*timings, strict=True)))
    if claims:
        values["rewards"] = _medians_by_name([claim.rewards for claim in claims], MAX_REWARDS)
        values["sources"] = _medians_by_name([claim.sources for claim in claims], MAX_SOURCES)
    return RoundMetrics(round=round, trainers=len(claims), **values)


def _medians_by_name(
    claims: Sequence[Iterable[tuple[str, float]]], most: int
) -> tuple[tuple[str, float], ...]:
    """Of the commonest list of names, and of any that half the claims have, since a mix's sources are drawn."""
    named = list(map(dict, claims))
    counts = Counter(name for each in named for name in each)
    names = dict.fromkeys([*mode(map(tuple, named)), *(n for n in counts if 2 * counts[n] >= len(named))])
    return tuple((name, median(each[name] for each in named if name in each)) for name in names)[:most]
