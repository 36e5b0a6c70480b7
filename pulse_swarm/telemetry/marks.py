"""When a trainer's recent contributions deserve the organiser's attention. A mark changes nothing in the run."""

from collections.abc import Collection, Sequence
from statistics import fmean, median_high, stdev

from pulse_swarm.protocol.reports import Judged, Mark, Verdict

WINDOW = 20  # contributions
# Honest agreement runs from 0.1 down to nothing as a task gets solved, and noise has none. So a contribution
# is held against its round's median: it falls short if it has under a quarter of that, and is clearly below it.
SHARE_OF_USUAL = 0.25
LEAST_GAP = 0.005
STANDARD_ERRORS = 3
LEAST_SIGNAL = 0.02

ADVICE: dict[Mark, str] = {
    "clipped": "are far larger than the others', and are scaled down; check the learning rate",
    "left out": "are left out by screening; `pulse-swarm status` gives the reason",
    "sends nothing": "are empty while others' are not; check that the steps change the weights",
    "disagrees": "do not point the way that the others' do; check the data, the reward and the optimizer",
}


def judged(verdicts: Collection[Verdict]) -> list[Judged]:
    """One round's verdicts, each with the round's median agreement to compare it with."""
    usual = median_high([each.agreement for each in verdicts if each.agreement is not None] or [0.0])
    return [Judged(verdict=verdict, usual=usual) for verdict in verdicts]


def excused(newest: Judged, signal: float | None) -> Judged:
    """A trainer that reports next to no groups with `signal` has solved its prompts, and has nothing to send."""
    if signal is None or signal >= LEAST_SIGNAL:
        return newest
    return newest.model_copy(update={"verdict": newest.verdict.model_copy(update={"empty": False})})


def marks_for(recent: Sequence[Judged], screened: bool = False) -> tuple[Mark, ...]:
    """`recent` is one trainer's, oldest first.

    Where contributions are `screened` for the work that they show, one that disagrees is left out, and marked so.
    """
    last = [each.verdict for each in recent[-10:]]
    found: dict[Mark, bool] = {
        "clipped": sum(verdict.clipped for verdict in last) >= 3,
        "left out": sum(verdict.left_out is not None for verdict in last) >= 3,
        "sends nothing": sum(verdict.empty for verdict in last) >= 8,
        "disagrees": not screened and _falls_short(recent[-WINDOW:]),
    }
    return tuple(mark for mark, holds in found.items() if holds)


def _falls_short(recent: Sequence[Judged]) -> bool:
    gaps = [
        min(SHARE_OF_USUAL * each.usual, each.usual - LEAST_GAP) - each.verdict.agreement
        for each in recent
        if each.verdict.agreement is not None
    ]
    return len(gaps) >= WINDOW // 2 and bool(fmean(gaps) > STANDARD_ERRORS * stdev(gaps) / len(gaps) ** 0.5)
