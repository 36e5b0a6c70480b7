"""Turning the organiser's data into the task that a run is signed with."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_peers.organiser.config import Config
from pulse_peers.organiser.model import tokenizer_for
from pulse_peers.progress import Progress
from pulse_peers.terminal import quoted
from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import CONFIG, read_json
from pulse_swarm.tasks.data.building import BuiltTask, build_task
from pulse_swarm.tasks.data.columns import listed
from pulse_swarm.tasks.data.rows import TOO_LONG
from pulse_swarm.tasks.data.trial import Trial
from pulse_swarm.tasks.rewards.code import COLUMN, tests_of
from pulse_swarm.tasks.rewards.scoring import ScoreFunction
from pulse_swarm.tasks.task import Example

if TYPE_CHECKING:
    from pulse_swarm.models.chat import ChatTokenizer

_LONGEST_TOKEN_BYTES = 64  # on average over a prompt


def read_task(
    config: Config, model_folder: Path, own: Mapping[str, ScoreFunction] | None = None
) -> tuple[BuiltTask, str]:
    """The task as this model can take it, and what to tell the organiser of it."""
    longest, tokenizer = longest_prompt(config, model_folder), tokenizer_for(config, model_folder)
    fits = _Fits(tokenizer, longest)
    try:
        built = build_task(config.task, config.data, config.rewards, config.max_new_tokens, fits, own)
    except MemoryError:
        raise PulseError(f"there is too little memory to read {config.task}; use a part of it") from None
    lines = list(describe(built, longest))
    if tokenizer.thinks and (first := built.task.held_out()[0]).chat and not first.prefill:
        lines.append(
            f"The model thinks before it replies, and a thought that outlasts {config.max_new_tokens:,} tokens earns "
            "nothing. Raise max_new_tokens, or set chat_template_kwargs = { enable_thinking = false }."
        )
    return built, "\n".join(lines)


def longest_prompt(config: Config, model_folder: Path) -> int:
    described = read_json(model_folder / CONFIG)
    if isinstance(described.get("text_config"), dict):
        described |= described["text_config"]
    context = described.get("max_position_embeddings") or described.get("n_positions")
    if not isinstance(context, int):
        return config.data.max_prompt_tokens
    if context <= config.max_new_tokens:
        raise PulseError(
            f"the model reads {context} tokens in all, so no prompt would fit; lower max_new_tokens"
        )
    return min(config.data.max_prompt_tokens, context - config.max_new_tokens)


class _Fits:
    """Tokenizes only the prompts whose size in bytes leaves doubt, since a token has a byte at least.

    The first prompt with each order of roles is always among them, so that a chat template refuses it here,
    and not on a trainer.
    """

    def __init__(self, tokenizer: "ChatTokenizer", longest: int) -> None:
        self._tokenizer, self._longest, self._progress = tokenizer, longest, Progress("rows read")
        self._shortest: dict[tuple[str, ...], float] = {}  # so no fewer tokens than the template adds

    def __call__(self, example: Example) -> bool:
        self._progress.advance()
        if example.chat and self._tokenizer.has_chat_marks(example.messages[0]["content"]):
            raise PulseError("the prompts already hold the model's chat marks; set data.chat = false")
        size = sum(len(message["content"].encode()) for message in example.messages)
        if size > _LONGEST_TOKEN_BYTES * self._longest:
            return False
        roles = tuple(message["role"] for message in example.messages)
        shortest = self._shortest.get(roles, math.inf)
        if shortest + size <= self._longest:
            return True
        tokens = len(self._tokenizer.encode_example(example))
        self._shortest[roles] = min(shortest, tokens)
        return tokens <= self._longest


def describe(built: BuiltTask, longest: int) -> Iterator[str]:
    examples, account, first = built.examples, built.account, built.task.held_out()[0]
    rewards = ", ".join(reward.name for reward in built.rewards)
    yield (
        f"Task {built.task.name}: {len(examples.training):,} prompts, {len(examples.held_out):,} held out; "
        f"reward {rewards}."
    )
    for what, count in (+account.left_out).items():
        yield f"Left out {count:,} {f'prompts of over {longest:,} tokens' if what == TOO_LONG else what}."
    if account.bad:
        yield f"Left out {len(account.bad):,} bad rows, such as {': '.join(account.bad[0])}."
    if account.unused:
        yield f"The model does not see {listed(account.unused)}; data.template can add a column to the prompt."
    if built.trial:
        yield _describe_trial(built.trial)
    yield from (f"Warning: {caution}" for caution in built.cautions)
    yield "For example:"
    yield from (quoted(message["role"], message["content"]) for message in first.conversation())
    if COLUMN not in first.columns:
        yield quoted("answer", first.answer)
    elif cases := (tests := tests_of(first)).cases:
        yield from (quoted("input", cases[0][0]), quoted("output", cases[0][1]))
    else:
        yield quoted("tests", tests.source)


def _describe_trial(trial: Trial) -> str:
    own = "solutions" if trial.reward == "code" else "answers"
    counts = {
        f"of the data's own {own}": (trial.tried - len(trial.unpaid), trial.tried),
        "right replies as a model would word them": trial.worded,
        "wrong replies": trial.wrong,
    }
    paid = ", ".join(f"{count} of {tried} {what}" for what, (count, tried) in counts.items() if tried)
    cause = f" ({trial.cause})" if trial.cause else ""
    missed = f" It does not pay the one at {trial.unpaid[0].place}{cause}." if trial.unpaid else ""
    return f"The {trial.reward} reward pays {paid}.{missed}"
