"""The experiments' tables, as Markdown, and their plots."""

from pathlib import Path
from statistics import fmean

import numpy as np

from scripts.experiments.learning import parity, sparsity, swarms
from scripts.experiments.learning.parts import Results, Rows, print_table

UPLINK = 20e6 / 8  # bytes a second
GOALS = (0.6, 0.75)
PUBLISHED = {1: (0.989, 0.994), 8: (0.982, 0.991)}  # the PULSE authors' shares unchanged, at this rate:
PUBLISHED_LR = 3e-6


def _arms(results: Results) -> dict[str, list[Rows]]:
    found = {name: [results.get(f"{name}.{seed}") for seed in parity.SEEDS] for name in parity.COMPARED}
    return {name: [run for run in runs if run] for name, runs in found.items() if any(runs)}


def _curves(runs: list[Rows]) -> tuple[list[int], np.ndarray]:
    """The rounds that were scored, and accuracy by seed and round."""
    rounds = [row["round"] for row in runs[0] if "accuracy" in row]
    return rounds, np.array([[run[round]["accuracy"] for round in rounds] for run in runs])


def _by_round(runs: list[Rows], key: str) -> np.ndarray:
    return np.array([[row.get(key, 0) for row in run] for run in runs]).mean(0)


def _reaching(runs: list[Rows], goal: float, step_seconds: float, inner_steps: int) -> str:
    """Where the mean curve first crosses the goal, if a round is its steps and then one upload."""
    rounds, accuracy = _curves(runs)
    mean = accuracy.mean(0)
    if (after := int(np.argmax(mean >= goal))) == 0:
        return "not reached"
    round = np.interp(goal, mean[after - 1 : after + 1], rounds[after - 1 : after + 1])
    sent = _by_round(runs, "bytes").cumsum()
    seconds = round * inner_steps * step_seconds + np.interp(round, range(len(sent)), sent) / UPLINK
    return f"{round:.1f} rounds, {seconds:.0f} s"


def _parity_tables(arms: dict[str, list[Rows]]) -> None:
    some = next(iter(arms.values()))
    dense, inner_steps = 4 * some[0][0]["parameters"], parity.Arm(None).inner_steps
    print_table(
        "Held-out accuracy by round: mean (lowest to highest seed)",
        ["arm", "seeds", *_curves(some)[0][1:]],
        (
            [
                name,
                len(runs),
                *(f"{a.mean():.2f} ({a.min():.2f}-{a.max():.2f})" for a in _curves(runs)[1].T[1:]),
            ]
            for name, runs in arms.items()
        ),
    )
    print_table(
        "Mean training reward by round",
        ["arm", *_curves(some)[0][1:]],
        (
            [name, *(f"{reward:.2f}" for reward in _by_round(runs, "reward")[_curves(runs)[0][1:]])]
            for name, runs in arms.items()
        ),
    )
    sizes = {name: _by_round(runs, "bytes")[1:] for name, runs in arms.items() if "bytes" in runs[0][1]}
    if "pulse-fp32" in arms:
        sizes["pulse-fp32, coded the paper's way"] = _by_round(arms["pulse-fp32"], "papers_bytes")[1:]
    print_table(
        "A trainer's contribution",
        ["arm", "mean MB", "against dense", "in the last round", "against DDP"],
        (
            [name, f"{size.mean() / 1e6:.2f}"]
            + [f"{dense / b:.0f}x" for b in (size.mean(), size[-1], size.mean() / inner_steps)]
            for name, size in sizes.items()
        ),
    )
    step = fmean(row["step_cpu_seconds"] for runs in arms.values() for run in runs for row in run[1:])
    print_table(
        f"Time to accuracy at 20 Mbit/s, with the measured {step:.1f} CPU seconds a step",
        ["arm", *GOALS],
        (
            [name, *(_reaching(runs, goal, step, inner_steps) for goal in GOALS)]
            for name, runs in arms.items()
        ),
    )


def _unchanged(results: Results, model: str, gap: int) -> dict[float, Rows]:
    found = {lr: results.get(f"sparsity.{model}.{lr:g}") for lr in sparsity.RATES}
    return {lr: [row for row in rows if row["gap"] == gap] for lr, rows in found.items() if rows}


def tables(results: Results) -> None:
    if arms := _arms(results):
        _parity_tables(arms)
    for name in (*parity.SINGLE, *swarms.RUNS):
        if rows := results.get(name):
            dense = 4 * rows[0]["parameters"]
            print_table(
                f"{name}, from accuracy {rows[0]['accuracy']:.2f}",
                ["round", "reward", "accuracy", "sent", "against dense", "patch against full", "remote"],
                (
                    [
                        row["round"],
                        f"{row['reward']:.2f}",
                        f"{row['accuracy']:.2f}" if "accuracy" in row else "",
                        f"{row['sent']:.1%}",
                        f"{dense / row['bytes']:.0f}x",
                        f"{dense / 2 / row['patch_bytes']:.0f}x",
                        f"{row.get('remote', 0):.0%}",
                    ]
                    for row in rows[1:]
                ),
            )

    def cell(rows: Rows) -> str:
        return f"{fmean(row['unchanged'] for row in rows):.2%}, {fmean(row['ratio'] for row in rows):.0f}x"

    print_table(
        "Weights unchanged, and the patch against full BF16, by steps between versions",
        ["model", "learning rate", *sparsity.GAPS, "mean reward"],
        (
            [model, f"{lr:g}"]
            + [cell(_unchanged(results, model, gap)[lr]) for gap in sparsity.GAPS]
            + [f"{fmean(row['reward'] for row in rows):.2f}"]
            for model in sparsity.MODELS
            for lr, rows in _unchanged(results, model, 1).items()
        ),
    )


def plots(results: Results, folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 3.8), layout="constrained")
    by_round, by_bytes = figure.subplots(1, 2, sharey=True)
    for name, runs in _arms(results).items():
        rounds, accuracy = _curves(runs)
        (line,) = by_round.plot(rounds, accuracy.mean(0), ".-", label=name)
        by_round.fill_between(rounds, accuracy.min(0), accuracy.max(0), color=line.get_color(), alpha=0.1)
        if (sent := _by_round(runs, "bytes").cumsum()[rounds] / 1e6).any():
            by_bytes.plot(sent[1:], accuracy.mean(0)[1:], ".-", color=line.get_color())
    by_round.set(xlabel="round", ylabel="held-out accuracy")
    by_bytes.set(xlabel="MB sent by a trainer so far", xscale="log")
    by_round.legend(frameon=False)
    figure.savefig(folder / "parity.png", dpi=100)

    figure = Figure((10, 3.8), layout="constrained")
    for axes, model in zip(
        figure.subplots(1, len(sparsity.MODELS), sharey=True), sparsity.MODELS, strict=True
    ):
        for gap in sparsity.GAPS:
            found = _unchanged(results, model, gap)
            changed = [100 * (1 - fmean(row["unchanged"] for row in rows)) for rows in found.values()]
            (line,) = axes.plot(list(found), changed, ".-", label=f"{gap} step{'s' * (gap > 1)} apart")
            if gap in PUBLISHED:
                span, label = [100 * (1 - share) for share in PUBLISHED[gap]], f"PULSE paper, {gap}"
                axes.vlines(PUBLISHED_LR, *span, lw=9, alpha=0.35, color=line.get_color(), label=label)
        axes.set(title=sparsity.MODELS[model], xlabel="learning rate", xscale="log", yscale="log")
    figure.axes[0].set(ylabel="% of BF16 weights changed")
    figure.axes[0].legend(frameon=False)
    figure.savefig(folder / "sparsity.png", dpi=100)
