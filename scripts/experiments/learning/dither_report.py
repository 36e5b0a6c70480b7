"""The tables of the dithered exchange's trials."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from pulse_swarm.loco import StepReport
from pulse_swarm.telemetry.marks import judged, marks_for
from pulse_swarm.telemetry.reports import verdict_report
from scripts.experiments.learning import crowds, dither
from scripts.experiments.learning.parts import Results, Rows, print_table
from scripts.experiments.learning.trial import Trial

LAST = 10  # rounds that give the final reward


def _spread(values: Sequence[float], digits: int = 3) -> str:
    each = f" ({', '.join(f'{value:.{digits}f}' for value in values)})" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{each}"


def _reward(rows: Rows, last: int = 0) -> float:
    return fmean(row["reward"] for row in rows[1:][-last:])


def _ratio(runs: list[Rows], key: str, width: int) -> str:
    if key not in runs[0][1]:
        return ""
    return f"{width * runs[0][0]['parameters'] / fmean(row[key] for rows in runs for row in rows[1:]):.0f}x"


def _learning(title: str, arms: dict[str, list[Rows]]) -> None:
    print_table(
        f"{title}: mean (each seed)",
        ["arm", "mean reward", "final accuracy", "text loss, from", "contribution", "patch"],
        (
            [
                name,
                _spread([_reward(rows) for rows in runs]),
                _spread([rows[-1]["accuracy"] for rows in runs]),
                f"{fmean(rows[-1]['text_loss'] for rows in runs):.3f}, {runs[0][0]['text_loss']:.3f}",
                _ratio(runs, "bytes", 4),
                _ratio(runs, "patch_bytes", 2),
            ]
            for name, runs in arms.items()
            if runs
        ),
    )


def _marks(rows: Rows, number: int) -> Iterator[tuple[int, str]]:
    """Each round at which a server would mark a trainer, and why."""
    peer, recent = _peer(number), []
    for row in rows[1:]:
        left_out, clipped, silent = (list(map(_peer, row[key])) for key in ("left_out", "clipped", "silent"))
        agreement = {_peer(int(each)): value for each, value in row["agreement"].items()}
        counted = tuple({*agreement, *silent} - {*left_out})
        report = StepReport(
            counted, dict.fromkeys(left_out, "barred"), dict.fromkeys(clipped, 0), tuple(silent), agreement
        )
        recent += [
            each
            for each in judged(verdict_report(row["round"], report).verdicts)
            if each.verdict.peer == peer
        ]
        yield from ((row["round"], mark) for mark in marks_for(recent))


def _peer(number: int) -> bytes:
    return number.to_bytes(32)


def _judging(title: str, trials: dict[str, Trial], arms: dict[str, list[Rows]]) -> None:
    def cells(trial: Trial, runs: list[Rows]) -> list[object]:
        honest = [number for number, member in enumerate(trial.members) if not member.fault]
        faulty = [number for number, member in enumerate(trial.members) if member.fault]
        firsts = [next(_marks(rows, number), (len(rows), "never")) for rows in runs for number in faulty]
        marked = {
            (seed, n, why) for seed, rows in enumerate(runs) for n in honest for _, why in _marks(rows, n)
        }
        return [
            _spread([_reward(rows, LAST) for rows in runs]),
            "{}, {}".format(*max(firsts)) if firsts else "",
            *(
                sum(number in row[key] for rows in runs for row in rows[1:] for number in honest)
                for key in ("left_out", "clipped")
            ),
            ", ".join(sorted(why for *_, why in marked)) or "none",
        ]

    print_table(
        title,
        [
            "arm",
            "final reward",
            "faulty marked by round",
            "honest left out",
            "honest clipped",
            "honest marked",
        ],
        ([name, *cells(trials[name], runs)] for name, runs in arms.items() if runs),
    )


def _climbing(
    title: str, counts: Sequence[int], rates: Sequence[float], get: Callable[..., list[Rows]]
) -> None:
    def cell(runs: list[Rows]) -> str:
        return _spread([rows[-1]["round"] for rows in runs], 1) if runs else ""

    rows = ([count, *(cell(get(count, lr)) for lr in rates)] for count in counts)
    print_table(
        f"{title}: rounds to the goal by learning rate, or all of them if it was missed",
        ["trainers", *(f"{lr:g}" for lr in rates)],
        (row for row in rows if any(row[1:])),
    )


def tables(results: Results) -> None:
    def found(*names: str) -> list[Rows]:
        return [rows for name in names if (rows := results.get(name))]

    for task in dither.TASKS:
        pairs = [found(*(f"{task}.{seed}.{arm}" for arm in dither.EXCHANGES)) for seed in dither.SEEDS]
        whole = [pair for pair in pairs if len(pair) == len(dither.EXCHANGES)]
        _learning(task, {arm: [pair[side] for pair in whole] for side, arm in enumerate(dither.EXCHANGES)})
    _learning("Single runs", {name: found(name) for name in dither.SINGLE})
    _climbing("demo", dither.COUNTS, dither.RATES, lambda count, lr: found(f"demo.trainers.{count}.{lr:g}"))
    for model in crowds.MODELS:
        arms = {
            group: {
                name: found(*(f"{model}.{group}.{name}.{seed}" for seed in crowds.SEEDS)) for name in trials
            }
            for group, trials in crowds.TRIALS.items()
        }
        _learning(f"{model}, 100 rounds", arms["strain"])
        for group in "faults", "honest":
            _judging(f"{model}, {group}", crowds.TRIALS[group], arms[group])
        _climbing(model, crowds.COUNTS, crowds.RATES, lambda n, lr, scale=arms["scale"]: scale[f"{n}-{lr:g}"])
