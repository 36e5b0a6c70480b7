"""How trainers share out a round's held-out prompts, and how their marks add up to an accuracy.

Each prompt falls to three of the round's contributors, so that one trainer's false marks are outvoted.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from statistics import fmean, median, mode

from pulse_swarm.protocol.reports import FULL_MARK, HeldOutMarks, Score
from pulse_swarm.protocol.spec import MAX_SOURCES

SCORERS = 3
# Honest machines round differently, and so can differ on a few answers. Two that differ on more settle nothing.
MOST_TIED = 1 / 32


def share_of(peer: bytes, scorers: Collection[bytes], prompts: int) -> list[int]:
    """The numbers of a scorer's prompts."""
    if peer not in scorers:
        return []
    rank, count = sorted(scorers).index(peer), len(scorers)
    numbers = range(rank * prompts // count, (rank + min(SCORERS, count)) * prompts // count)
    return [number % prompts for number in numbers]


def tally(reports: Mapping[bytes, HeldOutMarks], scorers: Collection[bytes], quorum: int) -> Score | None:
    """The accuracy, if at least half of the prompts have `quorum` marks. The reports are of one version.

    Which prompts count does not depend on their marks, so a partial result is a fair sample.
    """
    prompts, given = mode(report.prompts for report in reports.values()), defaultdict(list)
    for peer, report in reports.items():
        numbers = share_of(peer, scorers, prompts)
        if report.prompts == prompts and len(report.marks) == len(report.places) == len(numbers):
            names = dict(enumerate(report.sources))
            for number, place, mark in zip(numbers, report.places, report.marks, strict=True):
                given[number].append((names.get(place), mark / FULL_MARK))
    by_source, tied = defaultdict(list), 0
    for pairs in given.values():
        source = mode(name for name, _ in pairs)
        marks = [mark for name, mark in pairs if name == source]
        if source is not None and len(marks) >= quorum:
            by_source[source].append(median(marks))
            tied += len(marks) == 2 and abs(marks[0] - marks[1]) > 0.5
    counted = sum(map(len, by_source.values()))
    if 2 * counted < prompts or tied > MOST_TIED * counted or len(by_source) > MAX_SOURCES:
        return None
    accuracies, first = (
        {name: fmean(marks) for name, marks in by_source.items()},
        next(iter(reports.values())),
    )
    named = tuple((name, share) for name, share in accuracies.items() if name)
    return Score(round=first.round, digest=first.digest, accuracy=fmean(accuracies.values()), sources=named)
