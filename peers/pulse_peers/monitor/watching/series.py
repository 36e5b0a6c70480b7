"""Metrics by round, in bounded space: the newest rounds one by one, and older ones as means over stretches."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, Field

from pulse_swarm.protocol.reports import LEARNING_METRICS, PHASES

RECENT_ROUNDS = 100
MAX_STRETCHES = 400
STARTING_ROUNDS = 2  # round 0 has the first accuracy and round 1 the first reward, so neither joins a mean
KEYS = ("contributions", "contribution_bytes", "patch_bytes", "reward", "sent", "accuracy", *LEARNING_METRICS)
TRENDS = ("reward", "accuracy")
NAMED = (
    "rewards",
    "sources",
    "accuracies",
)  # each has a mean for each name, under keys such as rewards/exact

Row = dict[str, Any]


@dataclass
class Stretch:
    last: int = 0
    sums: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, last: int, sums: Mapping[str, float], counts: Mapping[str, int]) -> None:
        self.last = max(self.last, last)
        self.counts.update(counts)
        for key, value in sums.items():
            self.sums[key] += value

    def means(self) -> dict[str, float]:
        return {key: total / self.counts[key] for key, total in self.sums.items()}


def _row(round: int, values: Mapping[str, float]) -> Row:
    seconds = {phase: values[phase] for phase in PHASES} if PHASES[0] in values else None
    named = {
        kind: {key.partition("/")[2]: value for key, value in values.items() if key.startswith(f"{kind}/")}
        for kind in NAMED
    }
    return {
        "round": round,
        **{key: values.get(key) for key in KEYS},
        **named,
        "phase_seconds": seconds,
    }


class Series(BaseModel):
    folded: int = -1
    """Rounds up to this one have been averaged into stretches, and take no more values."""
    recent: dict[int, dict[str, int | float]] = {}
    stretches: defaultdict[int, Annotated[Stretch, Field(default_factory=Stretch)]] = defaultdict(Stretch)
    width: int = 1
    task_start: int = 0
    """Trends begin here, since the scores of different tasks do not compare."""
    ends: dict[str, tuple[tuple[int, float], tuple[int, float]]] = {}
    reported: defaultdict[int, set[str]] = Field(default=defaultdict(set), exclude=True)

    def put(self, round: int, /, **values: float | None) -> None:
        if round > self.folded:
            known = {key: value for key, value in values.items() if value is not None}
            self.recent.setdefault(round, {}).update(known)
            for key in known.keys() & TRENDS if round >= self.task_start else ():
                point = (round, known[key])
                first, last = self.ends.get(key, (point, point))
                self.ends[key] = (point if round <= first[0] else first, point if round >= last[0] else last)

    def start_task(self, round: int) -> None:
        if round != self.task_start:
            self.task_start, self.ends = round, {}
            for each, values in self.recent.items():
                self.put(each, **values)

    def trends(self) -> dict[str, Row | None]:
        """Each metric's first and last value as reported, which a mean over a stretch would blur."""
        found = {
            key: {"first_round": first[0], "first": first[1], "last_round": last[0], "last": last[1]}
            for key, (first, last) in self.ends.items()
        }
        return {key: found.get(key) for key in TRENDS}

    def news(self, last: int) -> Iterator[tuple[int, dict[str, float]]]:
        """The metrics of rounds up to `last` that no earlier call has given. Call it before they are folded."""
        for round, values in sorted(self.recent.items()):
            if round <= last and (keys := values.keys() - self.reported[round]):
                self.reported[round] |= keys
                yield round, {f"phase_seconds/{key}" if key in PHASES else key: values[key] for key in keys}

    def fold(self, newest: int) -> None:
        """Average all but the newest rounds into stretches, which double in width whenever there are too many."""
        self.folded = max(self.folded, newest - RECENT_ROUNDS)
        while self.folded // self.width >= MAX_STRETCHES:
            narrow, self.stretches, self.width = self.stretches, defaultdict(Stretch), 2 * self.width
            for index, stretch in narrow.items():
                self.stretches[min(index, index // 2)].add(stretch.last, stretch.sums, stretch.counts)
        for round in [round for round in self.recent if round <= self.folded]:
            values = self.recent.pop(round)
            self.reported.pop(round, None)
            index = round - STARTING_ROUNDS if round < STARTING_ROUNDS else round // self.width
            self.stretches[index].add(round, values, dict.fromkeys(values, 1))

    def rows(self) -> list[Row]:
        old = [_row(stretch.last, stretch.means()) for _, stretch in sorted(self.stretches.items())]
        return old + [_row(round, values) for round, values in sorted(self.recent.items())]
