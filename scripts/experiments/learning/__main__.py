"""Runs the experiments that have no result yet, then prints their tables and draws their plots."""

import argparse
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from platformdirs import user_cache_path

from pulse_swarm.errors import PulseError
from scripts.experiments.learning import (
    crowd_report,
    crowds,
    dither,
    dither_report,
    long_replies,
    parity,
    sparsity,
    swarms,
)
from scripts.experiments.learning.parts import Results


def main() -> None:
    runs = {name: partial(parity.run, arm) for name, arm in parity.RUNS.items()}
    runs |= {name: partial(swarms.run, run) for name, run in (swarms.RUNS | swarms.CROWDS).items()}
    runs |= {name: partial(sparsity.run, sweep) for name, sweep in sparsity.RUNS.items()}
    small = [f"crowd.{name}.*" for name in crowds.TRIALS]
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"runs: {', '.join([*runs, *dither.RUNS, *long_replies.RUNS, *small])}"
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="which runs, such as 'crowd.*'")
    parser.add_argument("--results", type=Path, default=user_cache_path("pulse-swarm") / "learning")
    parser.add_argument("--plots", type=Path, help="draw the plots into this folder")
    parser.add_argument("--report", action="store_true", help="run nothing, and report what there is")
    parser.add_argument(
        "--bf16", action="store_true", help="compute in BF16, on a CPU with instructions for it"
    )
    arguments = parser.parse_args()
    runs |= {name: partial(dither.run, *run, arguments.bf16) for name, run in dither.RUNS.items()}
    runs |= {name: partial(long_replies.run, run, arguments.bf16) for name, run in long_replies.RUNS.items()}
    runs |= {name: partial(crowds.run, *run, arguments.results) for name, run in crowds.RUNS.items()}
    results = Results(arguments.results)
    for pattern in [] if arguments.report else arguments.patterns:
        if not (chosen := [name for name in runs if fnmatch(name, pattern)]):
            parser.error(f"no run matches {pattern!r}; --help lists them")
        for name in chosen:
            results.produce(name, runs[name], small=name in crowds.RUNS)
    from scripts.experiments.learning import report

    crowd_report.tables(results)
    dither_report.tables(results)
    report.tables(results)
    if arguments.plots:
        arguments.plots.mkdir(parents=True, exist_ok=True)
        crowd_report.plot(results, arguments.plots)
        report.plots(results, arguments.plots)


if __name__ == "__main__":
    try:
        main()
    except (PulseError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
