"""The crowd benchmark's tables, and its picture."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import numpy as np

from scripts.experiments.learning import crowds, long_replies, swarms
from scripts.experiments.learning.crowds import GOAL, ROUND, SIZES
from scripts.experiments.learning.faults import FAULTS
from scripts.experiments.learning.parts import Results, Rows, print_table


class Arm:
    """One trial on every seed. It is false until all have run."""

    def __init__(self, results: Results, name: str) -> None:
        self.name, self.trial = name, crowds.TRIALS[name]
        self.runs = [rows for seed in crowds.SEEDS if (rows := results.get(f"crowd.{name}.{seed}"))]

    def __bool__(self) -> bool:
        return len(self.runs) == len(crowds.SEEDS)

    def curves(self) -> tuple[list[int], np.ndarray]:
        """The rounds that were scored, and accuracy by seed and round."""
        rounds = [row["round"] for row in self.runs[0] if "accuracy" in row]
        return rounds, np.array([[rows[round]["accuracy"] for round in rounds] for rows in self.runs])

    def at(self, round: int = ROUND) -> float:
        return fmean(rows[round]["accuracy"] for rows in self.runs)

    def rounds_to_goal(self) -> float:
        """Where the seeds' mean curve first crosses the goal, or infinity."""
        rounds, accuracy = self.curves()
        if not (after := int(np.argmax((mean := accuracy.mean(0)) >= GOAL))):
            return np.inf
        return float(np.interp(GOAL, mean[after - 1 : after + 1], rounds[after - 1 : after + 1]))

    def spent_to_goal(self, key: str) -> float:
        spent = np.mean([[row.get(key, 0) for row in rows] for rows in self.runs], 0).cumsum()
        return float(np.interp(self.rounds_to_goal(), range(len(spent)), spent, right=np.inf))

    def numbers(self, faulty: bool) -> set[int]:
        return {number for number, member in enumerate(self.trial.members) if bool(member.fault) == faulty}

    def count(self, key: str, faulty: bool = False) -> int:
        """The contributions of the honest, or of the faulty, that the rows list under this key."""
        return sum(len(self.numbers(faulty) & {*row.get(key, ())}) for rows in self.runs for row in rows)

    def credit(self, faulty: bool) -> float:
        """Steps for each trainer and round."""
        numbers = self.numbers(faulty)
        steps = [row["work"].get(str(n), 0) for rows in self.runs for row in rows[1:] for n in numbers]
        return fmean(steps or [0])

    def guard_rounds(self) -> list[list[int]]:
        return [
            [row["round"] for before, row in pairwise(rows[1:]) if row["guard"] < before["guard"]]
            for rows in self.runs
        ]


def _best_lone(arms: dict[str, Arm], prompts: str) -> Iterator[Arm]:
    found = [arm for name, arm in arms.items() if name.startswith(f"lone.{prompts}.")]
    yield from sorted(found, key=Arm.rounds_to_goal)[:1]


def tables(results: Results) -> None:
    arms = {name: arm for name in crowds.TRIALS if (arm := Arm(results, name))}
    print_table(
        f"Crowds: accuracy as the mean (and each seed), and what it takes to reach {GOAL}",
        ["trial", f"accuracy at round {ROUND}", "rounds", "samples", "kB that a trainer sends"],
        (
            [
                name,
                f"{arm.at():.3f} ({', '.join(format(rows[ROUND]['accuracy'], '.3f') for rows in arm.runs)})",
                f"{arm.rounds_to_goal():.1f}",
                f"{arm.spent_to_goal('samples'):.0f}",
                f"{arm.spent_to_goal('bytes') / 1e3:.0f}",
            ]
            for name, arm in arms.items()
            if name != "solved"
        ),
    )
    print_table(
        "Four faulty trainers beside eight honest ones",
        ["fault", "accuracy", "steps credited a round: honest", "faulty", "faulty marked at the end"],
        (
            [
                arm.name,
                f"{arm.at():.3f}",
                *(f"{arm.credit(faulty):.2f}" for faulty in (False, True)),
                sum(len(arm.numbers(True) & {*rows[-1]["marked"]}) for rows in arm.runs),
            ]
            for group in ("faults", "sliced")
            for fault in ("absent", *FAULTS)
            if (arm := arms.get(f"{group}.{fault}"))
        ),
    )
    print_table(
        "Honest trainers' contributions, and the guard",
        ["trial", "counted", "left out", "made while marked", "rounds in which the guard acted"],
        (
            [
                name,
                sum(
                    len(arm.numbers(False) & {*map(int, row["work"])})
                    for rows in arm.runs
                    for row in rows[1:]
                ),
                arm.count("left_out"),
                arm.count("marked"),
                arm.guard_rounds(),
            ]
            for name, arm in arms.items()
            if arm.trial.exchange == "dither"
        ),
    )
    if churn := arms.get("churn"):
        accuracy = churn.curves()[1]
        falls = np.maximum.accumulate(accuracy, 1) - accuracy
        print_table(
            "Churn: the furthest that accuracy falls below its best so far",
            ["seed", "fall", "in round", "from round 81 on", "final accuracy"],
            (
                [seed, f"{fall.max():.3f}", fall.argmax(), f"{fall[81:].max():.3f}", f"{own[-1]:.3f}"]
                for seed, fall, own in zip(crowds.SEEDS, falls, accuracy, strict=True)
            ),
        )
    print_table(
        "The whole model on long replies, and real processes on a tiny one",
        ["run", "accuracy by round", "reward by round", "loss on ordinary text"],
        (
            [name, *(_series(rows, key) for key in ("accuracy", "reward", "text_loss"))]
            for name in (*long_replies.RUNS, *swarms.CROWDS)
            if (rows := results.get(name))
        ),
    )


def _series(rows: Rows, key: str) -> str:
    return ", ".join(f"{row['round']}: {row[key]:.3f}" for row in rows if key in row)


def plot(results: Results, folder: Path) -> None:
    from matplotlib.figure import Figure

    arms = {name: arm for name in crowds.TRIALS if (arm := Arm(results, name))}
    lines = [(arms.get(f"size.{n}"), f"{n} trainer{'s' * (n > 1)}", "-", None) for n in reversed(SIZES)]
    lines += [(arms.get("fixed-rate.16"), "16 at a fixed rate", "--", "dimgrey")]
    lines += [(arm, "a lone Adam", ":", "black") for arm in _best_lone(arms, "even")]
    figure = Figure((7.5, 3.8), layout="constrained")
    axes = figure.subplots()
    for arm, label, style, colour in lines:
        if arm:
            rounds, accuracy = arm.curves()
            (line,) = axes.plot(rounds, accuracy.mean(0), style, color=colour, label=label)
            axes.fill_between(
                rounds, accuracy.min(0), accuracy.max(0), color=line.get_color(), alpha=0.12, lw=0
            )
    axes.set(
        xlabel="round", ylabel="held-out accuracy", xlim=(0, ROUND), ylim=(0.3, 0.9), xticks=range(0, 25, 4)
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside right center")
    figure.savefig(folder / "crowd.png", dpi=110)
