"""From a run's list of rewards to functions that score completions."""

import asyncio
import difflib
import inspect
import math
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.metadata import entry_points
from typing import Any, NamedTuple

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.rewards.checker import Checker
from pulse_swarm.tasks.rewards.checks import BUILT_IN
from pulse_swarm.tasks.rewards.code import score_programs
from pulse_swarm.tasks.sandbox import component
from pulse_swarm.tasks.task import Completion, Example, NotInstalled, RewardFailed
from pulse_swarm.tasks.thoughts import split_thought

ENTRY_POINTS = "pulse_swarm.rewards"
_OPEN_MARK = re.compile(r"(<answer>|\\boxed\{)\s*\Z")  # at the end of a prefill, for the reply to close

ScoreFunction = Callable[[Sequence[Example], Sequence[Completion]], Sequence[float | None]]

Score = Callable[[Sequence[Example], Sequence[Completion]], list[float]]
"""Gives a number for each completion, or NaN where the reward has no say."""


class Scorer(NamedTuple):
    name: str
    weight: float
    score: Score


def correctness(name: str, score: float) -> float:
    """What a reward's score adds to the accuracy. A generator's partial credit is for a wrong answer."""
    return float(score >= 1) if name == "gym" or math.isnan(score) else min(1.0, max(0.0, score))


def is_installed(reward: Reward) -> bool:
    return reward.name in BUILT_IN or reward.name in entry_points(group=ENTRY_POINTS).names


def packages_of(rewards: Sequence[Reward]) -> dict[str, str]:
    """For each custom reward, the name and version of the package that offers it here."""
    names = {reward.name for reward in rewards} - {*BUILT_IN}
    offered = (point for point in entry_points(group=ENTRY_POINTS) if point.name in names)
    return {point.name: f"{point.dist.name} {point.dist.version}" for point in offered if point.dist}


def load_scorers(
    rewards: Sequence[Reward],
    packages: Mapping[str, str] | None = None,
    own: Mapping[str, ScoreFunction] | None = None,
) -> list[Scorer]:
    """`packages` names the package of each custom reward, for the message if it is not installed.

    `own` has the functions of rewards that the caller provides, such as a judge or an environment's.
    """
    own, packages = own or {}, packages or {}
    functions = (
        partial(_own, own[r.name]) if r.name in own else _load(r, packages.get(r.name)) for r in rewards
    )
    return [Scorer(r.name, r.weight, function) for r, function in zip(rewards, functions, strict=True)]


def _own(
    function: ScoreFunction, examples: Sequence[Example], completions: Sequence[Completion]
) -> list[float]:
    return [math.nan if score is None else score for score in function(examples, completions)]


def _load(reward: Reward, package: str | None) -> Score:
    """A run names a reward and never a module, so only what a package offers as one can be called."""
    if reward.name == "code":
        component.load()
        return _code
    if reward.name in BUILT_IN:
        return partial(_built_in, Checker(reward), reward)
    offered = entry_points(group=ENTRY_POINTS)
    if reward.name not in offered.names:
        names = [*BUILT_IN, *sorted(offered.names)]
        close = difflib.get_close_matches(reward.name, names, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(names)}"
        known = f"; install the package {package}, from where the run's organiser says, if you trust its code"
        unknown = f" ({hint}); install the package that offers it as a {ENTRY_POINTS} entry point"
        raise NotInstalled(f"the reward {reward.name!r} is not installed{known if package else unknown}")
    try:
        return partial(_custom, reward.name, offered[reward.name].load())
    except Exception as error:
        cause = _cause(error, offered[reward.name].module)
        raise PulseError(
            f"the reward {reward.name!r} does not load ({cause}); install its package again"
        ) from None


def _built_in(
    checker: Checker, reward: Reward, examples: Sequence[Example], completions: Sequence[Completion]
) -> list[float]:
    """Only a pattern that looks for the marks of a thought is shown the thought."""
    reads_thought = (
        re.search(r"think(ing)?\\?[>\]]|channel\\?[|>]", reward.pattern, re.IGNORECASE) is not None
    )
    scores = []
    for example, completion in zip(examples, completions, strict=True):
        thought, reply = _thought_and_reply(example, completion)
        if not reward.pattern and reward.name != "exact" and (opened := _OPEN_MARK.search(example.prefill)):
            reply = opened[0] + reply
        prompt = "\n".join(message["content"] for message in example.messages)
        context = example.columns if reward.name == "gym" else prompt
        scores.append(checker(thought * reads_thought + reply, example.answer, context))
    return scores


def _code(examples: Sequence[Example], completions: Sequence[Completion]) -> list[float]:
    replies = []
    for example, completion in zip(examples, completions, strict=True):
        thought, reply = _thought_and_reply(example, completion)
        replies.append(reply if thought else example.prefill + reply)  # a prefill may open the block of code
    return score_programs(examples, replies)


def _thought_and_reply(example: Example, completion: Completion) -> tuple[str, str]:
    if completion.thought:
        return completion.opening + completion.thought, completion.text
    start = example.prefill or ("" if example.chat else example.messages[0]["content"])
    return split_thought(start, completion.text)


def _as_turn(completion: Completion) -> list[Mapping[str, Any]]:
    if completion.episode:
        return list(completion.episode.messages)
    thought = {"reasoning_content": completion.thought} if completion.thought else {}
    return [{"role": "assistant", "content": completion.text, **thought}]


def _custom(
    name: str, function: Callable[..., Any], examples: Sequence[Example], completions: Sequence[Completion]
) -> list[float]:
    """Call a function as TRL's GRPOTrainer does. Its None, for a completion on which it has no say, becomes NaN."""
    texts, chat = [completion.text for completion in completions], examples[0].chat
    keys = {key for example in examples for key in example.columns}
    arguments = {key: [example.columns.get(key) for example in examples] for key in keys} | {
        "answer": [example.answer for example in examples],
        "prompts": [list(e.messages) if chat else e.messages[0]["content"] for e in examples],
        "completions": list(map(_as_turn, completions)) if chat else texts,
        "completion_ids": [list(completion.tokens) for completion in completions],
        "trainer_state": None,
        **dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None),
    }
    if environments := [
        c.episode.environment for c in completions if c.episode and c.episode.environment is not None
    ]:
        arguments["environments"] = environments
    try:
        result = function(**arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        scores = [math.nan if score is None else float(score) for score in result]
        if len(scores) != len(texts):
            raise ValueError(f"it gave {len(scores)} numbers for {len(texts)} completions")
        return scores
    except Exception as error:
        raise RewardFailed(
            f"the reward {name!r} failed ({_cause(error, getattr(function, '__module__', ''))}); tell its author"
        ) from None


def _cause(error: Exception, module: str) -> str:
    """Describe the error in one line, with the last place that ran in the reward's own package."""
    package, place = module.partition(".")[0], ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if str(frame.f_globals.get("__name__")).partition(".")[0] == package:
            place = f" at {frame.f_code.co_filename}, line {line}"
    return f"{type(error).__name__}{place}: {' '.join(str(error).split())[:200]}"
