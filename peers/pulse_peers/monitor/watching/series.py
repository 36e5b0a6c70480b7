"""Figures by round, in bounded space: the newest rounds one by one, and older ones as means over stretches."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from pulse_swarm.protocol.presence import PHASES

RECENT_ROUNDS = 100
MAX_STRETCHES = 400
KEYS = ("contributions", "contribution_bytes", "patch_bytes", "reward", "sent", "accuracy")

Row = dict[str, object]


class _Stretch:
    def __init__(self) -> None:
        self.last = 0
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.counts: Counter[str] = Counter()

    def add(self, last: int, sums: Mapping[str, float], counts: Mapping[str, int]) -> None:
        self.last = max(self.last, last)
        self.counts.update(counts)
        for key, value in sums.items():
            self.sums[key] += value

    def means(self) -> dict[str, float]:
        return {key: total / self.counts[key] for key, total in self.sums.items()}


def _row(round: int, values: Mapping[str, float]) -> Row:
    seconds = {phase: values[phase] for phase in PHASES} if PHASES[0] in values else None
    return {"round": round, **{key: values.get(key) for key in KEYS}, "phase_seconds": seconds}


class Series:
    def __init__(self) -> None:
        self.folded = -1  # rounds up to this one take no more figures
        self._recent: dict[int, dict[str, float]] = {}
        self._stretches: defaultdict[int, _Stretch] = defaultdict(_Stretch)
        self._width = 1

    def put(self, round: int, **values: float | None) -> None:
        if round > self.folded:
            known = {key: value for key, value in values.items() if value is not None}
            self._recent.setdefault(round, {}).update(known)

    def fold(self, newest: int) -> None:
        self.folded = max(self.folded, newest - RECENT_ROUNDS)
        while self.folded // self._width >= MAX_STRETCHES:
            narrow, self._stretches, self._width = self._stretches, defaultdict(_Stretch), 2 * self._width
            for index, stretch in narrow.items():
                self._stretches[index // 2].add(stretch.last, stretch.sums, stretch.counts)
        for round in [round for round in self._recent if round <= self.folded]:
            values = self._recent.pop(round)
            self._stretches[round // self._width].add(round, values, dict.fromkeys(values, 1))

    def rows(self) -> list[Row]:
        old = [_row(stretch.last, stretch.means()) for _, stretch in sorted(self._stretches.items())]
        return old + [_row(round, values) for round, values in sorted(self._recent.items())]
