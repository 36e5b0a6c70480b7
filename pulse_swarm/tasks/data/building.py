"""Reading a source into checked examples, split for training and measuring."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import MAX_TASK_BYTES, Reward
from pulse_swarm.tasks.data import columns, sources
from pulse_swarm.tasks.data.answers import Answers, find_options_in_prompts
from pulse_swarm.tasks.data.rows import Draft, ReadReport, RowReader, may_need
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import BadRow, Table
from pulse_swarm.tasks.data.task_file import DataTask, Examples, decode, encode
from pulse_swarm.tasks.data.trial import Trial, Written, cautions, try_rewards
from pulse_swarm.tasks.rewards.checks import CHECKS, COMPARING
from pulse_swarm.tasks.rewards.scoring import ScoreFunction, load_scorers, packages_of
from pulse_swarm.tasks.task import Example

MAX_HELD_OUT = 256
TRIED_ROWS = 200
_LINE_OVERHEAD = len(encode(Example([], "")))
_SHORT_LINE_BYTES = 200
# These scorers pass an answer to eval(), or to SymPy's parser, which does. The checker stops any that try.
EVALUATING_SCORERS = frozenset({
    "binary_matrix", "bitwise_arithmetic", "countdown", "intermediate_integration", "n_queens",
    "number_sorting", "polynomial_multiplication", "puzzle24", "simple_integration", "spiral_matrix",
    "string_insertion",
})  # fmt: skip


class _Line(NamedTuple):
    key: bytes
    """The hash of the prompt, by which rows are sorted and split."""
    text: bytes
    answer: str


@dataclass(frozen=True)
class BuiltTask:
    task: DataTask
    examples: Examples
    rewards: tuple[Reward, ...]
    account: ReadReport
    trial: Trial | None
    cautions: list[str]


def build_task(
    source: str,
    settings: DataSettings | None = None,
    rewards: Sequence[Reward] = (),
    max_new_tokens: int = 256,
    fits: Callable[[Example], bool] = lambda _: True,
    own: Mapping[str, ScoreFunction] | None = None,
) -> BuiltTask:
    """Read and check a source. Prompts for which `fits` is false are left out as too long.

    If no rewards are given, the one that suits the answers is chosen. `own` is as for `load_scorers`,
    and with any, all the columns are kept.
    """
    settings = settings or DataSettings()
    if generated := source.startswith(sources.GYM):
        rewards = rewards or [Reward(name="gym")]
        if not settings.template and not settings.prompt:  # or the scorer's columns would join the prompt
            settings = settings.model_copy(update={"prompt": "question"})
    _check_settings(source, settings, rewards)
    first = next((reward for reward in rewards if reward.name in COMPARING), None)
    reader = RowReader(settings, fits, rewards, all_columns=bool(own))
    account, parts = reader.account, _read(source, settings, reader)
    chosen = not rewards
    if reader.is_code and chosen:
        rewards = [Reward(name="code")]
    if not rewards or (first and first.name == "choice"):
        find_options_in_prompts(parts)
    answers = Answers([d for part in parts for d in part], settings, first) if first or not rewards else None
    rewards = tuple(rewards) if rewards or not answers else (answers.reward,)
    tried: list[Written] = []
    training, named = (_lines(part, settings, answers, rewards, account, tried) for part in parts)
    _check_bad_rows(account, settings, usable=bool(training))
    if not training or (settings.held_out and not named):
        raise PulseError(
            f"every prompt of {source} is too long; raise data.max_prompt_tokens or lower max_new_tokens"
        )
    if generated:
        account.unused.clear()
    conflicts = _check_conflicts(source, training, account, settings, reader.prompt_column) if answers else 0
    examples = Examples(
        *_split(source, training, named, settings.held_out_size, account), packages_of(rewards)
    )
    _check_size(source, sum(len(line) + 1 for line in (*examples.training, *examples.held_out)))
    name = path.resolve().name if (path := Path(source).expanduser()).exists() else source
    task = DataTask(name, examples, load_scorers(rewards, None, own), max_new_tokens)
    trial = try_rewards(task, rewards, tried)
    if trial and trial.echoed and chosen and trial.reward == "text":
        # The answers differ from their prompts only in what `text` overlooks, such as letter case.
        rewards = (Reward(name="exact"),)
        task = DataTask(name, examples, load_scorers(rewards), max_new_tokens)
        trial = try_rewards(task, rewards, tried)
    if trial and trial.echoed and chosen and "." in settings.answer:
        raise PulseError(
            f"repeating the prompt would be paid, so {settings.answer} is not the answer; "
            "checking a reply against the rest of its object takes a custom reward"
        )
    notes = cautions(rewards, [line.answer for line in training], tried, conflicts, trial)
    return BuiltTask(task, examples, rewards, account, trial, notes)


def _check_settings(source: str, settings: DataSettings, rewards: Sequence[Reward]) -> None:
    if settings.template and (settings.prompt or not columns.template_columns(settings.template)):
        raise PulseError(
            "data.template takes the place of data.prompt; name columns in it alone, as {column}"
        )
    for pattern in (settings.answer_pattern, *(reward.pattern for reward in rewards)):
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise PulseError(f"{pattern!r} is not a regular expression ({error}); correct it") from None
    for reward in rewards:
        if reward.name == "regex" and not reward.pattern:
            raise PulseError("the regex reward has no pattern; give it one under [[rewards]] in run.toml")
        if reward.pattern and reward.name not in CHECKS:
            raise PulseError(
                f"only a built-in reward for text takes a pattern; remove it from {reward.name!r}"
            )
        if reward.name != "numeric" and reward.tolerance:
            raise PulseError(f"only the numeric reward takes a tolerance; remove it from {reward.name!r}")
        if reward.name == "gym" and not source.startswith(sources.GYM):
            raise PulseError(f"the gym reward scores only {sources.GYM}NAME tasks; choose another reward")
        if reward.name == "gym" and source.removeprefix(sources.GYM) in EVALUATING_SCORERS:
            raise PulseError(f"{source} would run the model's text as code; choose --reward exact or math")


def _check_size(source: str, size: int) -> None:
    if size > MAX_TASK_BYTES - 1024:
        raise PulseError(f"{source} holds over {MAX_TASK_BYTES >> 20} MiB of examples; use a part of it")


def _read(source: str, settings: DataSettings, reader: RowReader) -> tuple[list[Draft], list[Draft]]:
    """The training rows, and those of the named held-out set."""

    def drafts(name: str, table: Table) -> list[Draft]:
        kept, size, shortest, last_row = [], 0, _SHORT_LINE_BYTES, reader.account.rows + table.length
        for draft in reader.drafts(table.rows):
            kept.append(draft)
            line = _LINE_OVERHEAD + len(draft.messages) + len(draft.answer) if draft.messages else 0
            size, shortest = size + line, min(shortest, line or shortest)
            # Unless a filter may drop them, the rows still to come are no smaller than the shortest so far.
            to_come = 0 if settings.keep or len(kept) < 1000 else max(0, last_row - reader.account.rows)
            _check_size(name, size + to_come * shortest)
        if not kept:
            _check_bad_rows(reader.account, settings, usable=False)
            reader.check_filter()
            picked = " that data.keep picks" if settings.keep else ""
            raise PulseError(f"{name} has no rows{picked}; give it a prompt and an answer on each")
        return kept

    training = drafts(source, sources.read_rows(source, settings))
    reader.check_filter()
    if not settings.held_out:
        return training, []
    return training, drafts(settings.held_out, sources.read_held_out(source, settings))


def _lines(
    drafts: list[Draft],
    settings: DataSettings,
    answers: Answers | None,
    rewards: Sequence[Reward],
    account: ReadReport,
    tried: list[Written],
) -> list[_Line]:
    """Encode the drafts, emptying the list to save memory, and add a sample of them to `tried`."""
    lines, names, every = list[_Line](), {reward.name for reward in rewards}, len(drafts) // TRIED_ROWS + 1
    drafts.reverse()
    while drafts:
        draft = drafts.pop()
        try:
            answer = answers.final(draft, names) if answers else "" if "code" in names else draft.answer
        except BadRow as error:
            account.bad.append((draft.place, str(error)))
            continue
        except PulseError as error:
            raise PulseError(f"{draft.place}: {error}") from None
        if draft.messages:
            example = Example(
                json.loads(draft.messages), answer, draft.prefill, draft.columns or {}, settings.chat
            )
            line = _Line(blake3(draft.messages.encode()).digest(), encode(example), answer)
            if len(lines) % every == 0 and len(tried) < TRIED_ROWS:
                worked = (
                    answers.ending and answers.picked(draft) != draft.answer if answers else "code" in names
                )
                tried.append(Written(draft.place, decode(line.text), draft.answer if worked else None))
            lines.append(line)
    return lines


def _check_bad_rows(account: ReadReport, settings: DataSettings, usable: bool) -> None:
    if account.bad and not (usable and settings.skip_bad_rows):
        count = f". Bad rows: {len(account.bad):,} of {account.rows:,}"
        remedy = f"{count}; --skip-bad-rows, or data.skip_bad_rows = true, leaves them out"
        raise PulseError(": ".join(account.bad[0]) + (remedy if usable else ""))


def _check_conflicts(
    source: str, lines: Sequence[_Line], account: ReadReport, settings: DataSettings, prompt: str
) -> int:
    """Count the rows that repeat a prompt with another answer. Many mean that the prompt lacks a column."""
    seen: dict[bytes, str] = {}
    conflicts = sum(seen.setdefault(line.key, line.answer) != line.answer for line in lines)
    if account.unused and not (settings.prompt or settings.template) and conflicts > len(lines) / 50:
        raise PulseError(
            f"{source}: {conflicts:,} rows repeat a prompt with another answer, so "
            + may_need(list(account.unused), prompt)
        )
    return conflicts


def _split(
    source: str, training: list[_Line], named: list[_Line], size: int, account: ReadReport
) -> tuple[list[bytes], list[bytes]]:
    """The held-out and the training lines. Splitting by the prompt's hash keeps each prompt on one side."""
    training.sort()
    candidates = {line.key: line.text for line in sorted(named) or training}
    size = size or (len(candidates) if named else min(MAX_HELD_OUT, max(1, len(candidates) // 10)))
    held_out = dict(islice(candidates.items(), size))
    unseen = candidates if named else held_out
    lines = [line.text for line in training if line.key not in unseen]
    if not lines:
        raise PulseError(f"every prompt of {source} is held out; add prompts, or hold fewer out")
    repeats = len(named) - len(candidates) if named else len(training) - len(lines) - len(held_out)
    account.left_out["training prompts that are also held out"] += len(training) - len(lines) if named else 0
    account.left_out["rows that repeat a held-out prompt"] += repeats
    account.left_out["held-out rows past data.held_out_size"] += len(unseen) - len(held_out)
    return list(held_out.values()), lines
