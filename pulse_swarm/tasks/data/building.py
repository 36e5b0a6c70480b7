"""Reading a source into checked examples, split for training and measuring."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from blake3 import blake3

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import MAX_TASK_BYTES, Reward
from pulse_swarm.tasks.data import sources
from pulse_swarm.tasks.data.columns import has_number, is_blank, missing_answer, to_example
from pulse_swarm.tasks.data.numbers import looks_numeric, plain_number
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import Row
from pulse_swarm.tasks.data.task_file import DataTask, Examples, encode
from pulse_swarm.tasks.rewards.checks import BUILT_IN
from pulse_swarm.tasks.rewards.scoring import load_scorer
from pulse_swarm.tasks.task import Completion, Example

MAX_HELD_OUT = 256
# These scorers pass an answer to eval(), or to SymPy's parser, which does. The checker stops any that try.
EVALUATING_SCORERS = frozenset({
    "binary_matrix", "bitwise_arithmetic", "countdown", "intermediate_integration", "n_queens",
    "number_sorting", "polynomial_multiplication", "puzzle24", "simple_integration", "spiral_matrix",
    "string_insertion",
})  # fmt: skip

_Read = list[tuple[Row, Example]]


@dataclass(frozen=True)
class BuiltTask:
    task: DataTask
    examples: Examples
    rewards: tuple[Reward, ...]
    too_long: int
    """Rows left out for the length of their prompts."""
    overlapping: int
    """Training rows left out because the named held-out set has their prompts."""


def build_task(
    source: str,
    settings: DataSettings | None = None,
    rewards: Sequence[Reward] = (),
    max_new_tokens: int = 256,
    fits: Callable[[Example], bool] = lambda _: True,
) -> BuiltTask:
    """With no rewards, the one that suits the answers is chosen."""
    settings = settings or DataSettings()
    _check_patterns(settings, rewards)
    training = _read(source, sources.read_rows(source, settings), settings)
    held_out = settings.held_out
    named = _read(held_out, sources.read_held_out(source, settings), settings) if held_out else []
    rewards = tuple(rewards) or (_suitable_reward(source, training + named),)
    _check_gym(source, rewards)
    kept = [list(filter(fits, _for_rewards(part, rewards, settings))) for part in (training, named)]
    if not kept[0] or (named and not kept[1]):
        raise PulseError(
            f"every prompt of {source} is too long; raise data.max_prompt_tokens or lower max_new_tokens"
        )
    examples = _split(source, kept[0], kept[1], settings.held_out_size)
    if sum(len(line) + 1 for line in (*examples.training, *examples.held_out)) > MAX_TASK_BYTES - 1024:
        raise PulseError(f"{source} holds over {MAX_TASK_BYTES >> 20} MiB of examples; use a part of it")
    name = Path(source).expanduser().resolve().name if Path(source).expanduser().exists() else source
    task = DataTask(name, examples, list(map(load_scorer, rewards)), max_new_tokens)
    sample = task.held_out()[:2]
    task.rewards(sample, [Completion(example.answer) for example in sample])  # a broken one fails here
    too_long = len(training) + len(named) - sum(map(len, kept))
    return BuiltTask(task, examples, rewards, too_long, len(kept[0]) - len(examples.training) if named else 0)


def _check_patterns(settings: DataSettings, rewards: Sequence[Reward]) -> None:
    for pattern in (settings.answer_pattern, *(reward.pattern for reward in rewards)):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise PulseError(f"{pattern!r} is not a regular expression ({error}); correct it") from None
    for reward in rewards:
        if reward.name == "regex" and not reward.pattern:
            raise PulseError("the regex reward has no pattern; give it one under [[rewards]] in run.toml")
        if reward.pattern and reward.name not in BUILT_IN:
            raise PulseError(
                f"only a built-in reward takes a pattern, and {reward.name!r} is none; remove it"
            )
        if reward.name != "numeric" and reward.tolerance:
            raise PulseError(f"only the numeric reward takes a tolerance; remove it from {reward.name!r}")


def _check_gym(source: str, rewards: Sequence[Reward]) -> None:
    if any(reward.name == "gym" for reward in rewards):
        if not source.startswith(sources.GYM):
            raise PulseError(f"the gym reward scores only {sources.GYM}NAME tasks; choose another reward")
        if source.removeprefix(sources.GYM) in EVALUATING_SCORERS:
            raise PulseError(
                f"the scorer of {source} would run the model's text as code; choose --reward exact or math"
            )


def _read(name: str, rows: Iterable[Row], settings: DataSettings) -> _Read:
    read = [(row, to_example(row, settings)) for row in rows if not all(map(is_blank, row.cells.values()))]
    if not read:
        raise PulseError(f"{name} has no rows; give it a prompt and an answer on each")
    return read


def _suitable_reward(source: str, read: _Read) -> Reward:
    if source.startswith(sources.GYM):
        return Reward(name="gym")
    # A few odd cells among numbers are mistakes to report, and no reason to score all rows as text.
    numeric = sum(looks_numeric(example.answer) for _, example in read) >= 0.9 * len(read)
    return Reward(name="numeric" if numeric else "exact")


def _for_rewards(read: _Read, rewards: Sequence[Reward], settings: DataSettings) -> Iterable[Example]:
    """Other columns travel only if a reward can see them."""
    names = {reward.name for reward in rewards}
    for row, example in read:
        if not example.answer and names & {"exact", "numeric", "math"}:
            raise missing_answer(row, settings)
        answer = example.answer
        if "numeric" in names:
            answer = plain_number(row, answer, "." if has_number(row, settings) else settings.decimal)
        columns = example.columns if "gym" in names or names - BUILT_IN.keys() else {}
        yield replace(example, answer=answer, columns=columns)


def _split(source: str, training: list[Example], named: list[Example], size: int) -> Examples:
    """By the hash of the prompt, so that no prompt is on both sides and the order of rows does not matter."""

    def keyed(examples: list[Example]) -> list[tuple[bytes, bytes]]:
        return sorted((blake3(json.dumps(e.messages).encode()).digest(), encode(e)) for e in examples)

    rows = keyed(training)
    candidates = dict(keyed(named) or rows)
    size = size or (len(candidates) if named else min(MAX_HELD_OUT, max(1, len(candidates) // 10)))
    held_out = dict(list(candidates.items())[:size])
    unseen = candidates if named else held_out
    if lines := [line for key, line in rows if key not in unseen]:
        return Examples(list(held_out.values()), lines)
    raise PulseError(f"every prompt of {source} is held out; add prompts, or hold fewer out")
