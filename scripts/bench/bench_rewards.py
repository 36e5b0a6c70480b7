"""Score public data's own solutions, and wrong versions of them, with the rewards that `init` picks."""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data.building import build_task
from pulse_swarm.tasks.data.task_file import DataTask, decode
from pulse_swarm.tasks.rewards import code
from pulse_swarm.tasks.task import Completion, Example

Row = dict[str, Any]


def read(path: Path, column: str, rewards: list[Reward]) -> tuple[DataTask, list[Row], list[Example]]:
    """The task, the file's rows, and the example that each row became."""
    built = build_task(str(path), rewards=rewards)
    examples = list(map(decode, (*built.examples.held_out, *built.examples.training)))
    by_prompt = {example.messages[-1]["content"]: example for example in examples}
    rows = list(map(json.loads, path.read_text().splitlines()))
    prompts = (row[column].strip() for row in rows)
    found = [by_prompt.get(text) or next(e for p, e in by_prompt.items() if text in p) for text in prompts]
    return built.task, rows, found


def report(what: str, task: DataTask, examples: list[Example], replies: list[str]) -> None:
    paid = sum(task.rewards(examples, list(map(Completion, replies))))
    print(
        f"{task.name}, {task.scorers[0].name} reward, {what}: {paid:,.0f} of {len(replies):,} paid",
        flush=True,
    )


def gsm8k(path: Path, rewards: list[Reward]) -> None:
    task, rows, examples = read(path, "question", rewards)
    solutions = [row["answer"] for row in rows]
    workings = [solution.rpartition("####")[0] for solution in solutions]
    changed = [f"{working}#### {int(e.answer) + 1}" for working, e in zip(workings, examples, strict=True)]
    for form, mark in (("as published", "####"), ('with "The answer is"', "The answer is")):
        report(f"own solutions {form}", task, examples, [text.replace("####", mark) for text in solutions])
        report(f"answer changed, {form}", task, examples, [text.replace("####", mark) for text in changed])


def humaneval(path: Path) -> None:
    task, rows, examples = read(path, "prompt", [])
    programs = [row["prompt"] + row["canonical_solution"] for row in rows]
    report("own solutions", task, examples, [f"```python\n{program}```" for program in programs])
    report("own solutions as bodies", task, examples, [row["canonical_solution"] for row in rows])
    report("bodies removed", task, examples, [f"```python\n{row['prompt']}```" for row in rows])

    def sandboxed(i: int) -> bool:
        return not code.failure(code.tests_of(examples[i]), programs[i])

    def native(i: int) -> bool:
        script = f"{programs[i]}\n{rows[i]['test']}\ncheck({rows[i]['entry_point']})"
        return not subprocess.run([sys.executable, "-c", script], capture_output=True).returncode

    checks: dict[str, Callable[[int], bool]] = {"in the sandbox": sandboxed, "in a subprocess each": native}
    seconds, passed = dict.fromkeys(checks, 0.0), dict.fromkeys(checks, 0)
    for i in range(len(rows)):  # in turns, so that both meet the same load
        for name, check in checks.items():
            started = time.perf_counter()
            passed[name] += check(i)
            seconds[name] += time.perf_counter() - started
    for name in checks:
        print(f"{name}, one at a time: {passed[name]} pass in {seconds[name]:.1f} s")
    print(f"the sandbox takes {seconds['in the sandbox'] / seconds['in a subprocess each']:.2f} of the time")


def cheats() -> None:
    """The tests' programs that try to be paid for no work, here under the default limits."""
    from tests.tasks.test_code import CHEATS, HONEST, TESTS

    def run(source: str, program: str) -> tuple[bool, float]:
        tests = code.Tests(starter="def helper(xs): return xs == [1, 2]", source=source, names=["f"])
        started = time.perf_counter()
        return not code.failure(tests, program), time.perf_counter() - started

    run(TESTS[0], HONEST)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    results = {(name, source): run(source, cheat) for name, cheat in CHEATS.items() for source in TESTS}
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    slowest = max(results, key=lambda key: results[key][1])
    print(f"{len(CHEATS)} cheats on {len(TESTS)} tests: {sum(paid for paid, _ in results.values())} paid")
    print(
        f"the slowest, which {slowest[0]}, takes {results[slowest][1]:.1f} s; peak memory grows by {grown:.0f} MiB"
    )
    print(f"an honest program then passes {sum(run(source, HONEST)[0] for source in TESTS)} of {len(TESTS)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, nargs="*", default=[], help="from openai/grade-school-math")
    parser.add_argument("--reward", help="for GSM8K, in place of the one that init picks")
    parser.add_argument(
        "--humaneval",
        type=Path,
        help="HumanEval.jsonl from openai/human-eval. The baseline runs it natively.",
    )
    options = parser.parse_args()
    cheats()
    for path in options.gsm8k:
        gsm8k(path, [Reward(name=options.reward)] if options.reward else [])
    if options.humaneval:
        humaneval(options.humaneval)


if __name__ == "__main__":
    main()
