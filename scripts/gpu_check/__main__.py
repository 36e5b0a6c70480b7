"""Tries a card on random weights of Qwen2.5-1.5B's shape, and prints a page to send us."""

import argparse
import multiprocessing
import sys
import tempfile
import time
import traceback
from importlib import import_module
from pathlib import Path

from pulse_swarm.models.driver import avoid_fragmentation
from pulse_swarm.rl.arrangement import ARRANGEMENTS
from scripts.gpu_check.outcome import PartlySkipped, Skipped

PARTS = ("kernels", "attention", "sampling", *ARRANGEMENTS)
VERDICTS = {0: "passed"} | {kind.code: kind.verdict for kind in (Skipped, PartlySkipped)}  # by exit code


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/check_gpu", description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, help="the last four are arrangements"
    )
    parser.add_argument("--model", type=Path, help="a model's folder, in place of random weights")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--width", type=int, default=1536)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--prompts", type=int, default=8, help="for sampling")
    parser.add_argument("--group", type=int, default=8, help="completions of a prompt")
    parser.add_argument("--new-tokens", type=int, default=256, help="the longest that is sampled")
    parser.add_argument("--trained-tokens", type=int, default=1024, help="the longest that is trained on")
    parser.add_argument("--block", type=int, default=1 << 20, help="entries that a kernel takes at once")
    parser.add_argument("--blocks", type=int, default=32)
    parser.add_argument("--minutes", type=float, default=7.5, help="what is not done by then is skipped")
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on a disk, for up to 15 GB")
    return parser.parse_args(arguments)


def run_part(module: str, *arguments: object) -> None:
    try:
        import_module(f"scripts.gpu_check.{module}").run(*arguments)
    except (Skipped, ModuleNotFoundError) as reason:
        print(f"Skipped: {reason}.")
        sys.exit(reason.code if isinstance(reason, Skipped) else Skipped.code)
    except Exception:
        print(f"```\n{traceback.format_exc()}```")
        sys.exit(1)


def in_own_process(seconds: float, module: str, *arguments: object) -> str:
    """So that each part has the whole card, and a crash ends only that part. This process never opens the GPU."""
    process = multiprocessing.get_context("fork").Process(target=run_part, args=(module, *arguments))
    sys.stdout.flush()
    process.start()
    process.join(max(0, seconds))
    if process.exitcode is None:
        process.kill()
        process.join()
        print(f"Skipped: it did not end in {max(0, seconds):.0f} s. Give it more with --only or --minutes.")
        return "skipped"
    return VERDICTS.get(process.exitcode, f"FAILED, with exit code {process.exitcode}")


def main(arguments: list[str] | None = None) -> int:
    options, verdicts = parse(arguments), {}
    avoid_fragmentation()
    deadline = time.monotonic() + 60 * options.minutes
    print("# pulse-swarm on this machine\n")
    with tempfile.TemporaryDirectory(prefix="check-gpu-", dir=options.scratch) as folder:
        options.scratch, options.random = Path(folder), options.model is None
        options.model = options.model or options.scratch / "model"
        if in_own_process(30 * options.minutes, "machine", options) != "passed":
            return 1
        for index, part in enumerate(options.only):
            print(f"\n## {part}\n")
            # One that hangs leaves time for the rest.
            share = (deadline - time.monotonic()) * min(1, 2 / (len(options.only) - index))
            call = ("rounds", options, part) if part in ARRANGEMENTS else (part, options)
            verdicts[part] = in_own_process(share, *call)
    print("\n## Summary\n", *(f"- {part}: {verdict}" for part, verdict in verdicts.items()), sep="\n")
    return int(any(verdict.startswith("FAILED") for verdict in verdicts.values()))


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)  # a part that is killed keeps what it has printed
    sys.exit(main())
