"""The tables of the dithered exchange's trials."""

from collections.abc import Sequence
from statistics import fmean

from scripts.experiments.learning import dither
from scripts.experiments.learning.parts import Results, Rows, print_table


def _spread(values: Sequence[float], digits: int = 3) -> str:
    each = f" ({', '.join(f'{value:.{digits}f}' for value in values)})" if len(values) > 1 else ""
    return f"{fmean(values):.{digits}f}{each}"


def _reward(rows: Rows) -> float:
    return fmean(row["reward"] for row in rows[1:])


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


def tables(results: Results) -> None:
    def found(*names: str) -> list[Rows]:
        return [rows for name in names if (rows := results.get(name))]

    for task in dither.TASKS:
        pairs = [found(*(f"{task}.{seed}.{arm}" for arm in dither.EXCHANGES)) for seed in dither.SEEDS]
        whole = [pair for pair in pairs if len(pair) == len(dither.EXCHANGES)]
        _learning(task, {arm: [pair[side] for pair in whole] for side, arm in enumerate(dither.EXCHANGES)})
    _learning("Single runs", {name: found(name) for name in dither.SINGLE})
