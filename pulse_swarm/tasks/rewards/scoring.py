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
from pulse_swarm.tasks.task import Completion, Example, RewardFailed

ENTRY_POINTS = "pulse_swarm.rewards"


class Scorer(NamedTuple):
    name: str
    weight: float
    score: Callable[[Sequence[Example], Sequence[Completion]], list[float]]


def is_installed(reward: Reward) -> bool:
    return reward.name in BUILT_IN or reward.name in entry_points(group=ENTRY_POINTS).names


def packages_of(rewards: Sequence[Reward]) -> dict[str, str]:
    """For each custom reward, the name and version of the package that offers it here."""
    names = {reward.name for reward in rewards} - BUILT_IN.keys()
    offered = (point for point in entry_points(group=ENTRY_POINTS) if point.name in names)
    return {point.name: f"{point.dist.name} {point.dist.version}" for point in offered if point.dist}


def load_scorers(rewards: Sequence[Reward], packages: Mapping[str, str] | None = None) -> list[Scorer]:
    """`packages` names the package of each custom reward, for the message if it is not installed."""
    return [_load(reward, (packages or {}).get(reward.name)) for reward in rewards]


def _load(reward: Reward, package: str | None) -> Scorer:
    """A run names a reward and never a module, so only what a package offers as one can be called."""
    if reward.name in BUILT_IN:
        reads_thought = re.search(r"think\\?[>\]]|channel\\?[|>]", reward.pattern, re.IGNORECASE) is not None
        return Scorer(reward.name, reward.weight, partial(_built_in, Checker(reward), reads_thought))
    offered = entry_points(group=ENTRY_POINTS)
    if reward.name not in offered.names:
        names = [*BUILT_IN, *sorted(offered.names)]
        close = difflib.get_close_matches(reward.name, names, 1)
        hint = f"did you mean {close[0]}?" if close else f"there are {', '.join(names)}"
        known = f"; install the package {package}, from where the run's organiser says, if you trust its code"
        unknown = f" ({hint}); install the package that offers it as a {ENTRY_POINTS} entry point"
        raise PulseError(f"the reward {reward.name!r} is not installed{known if package else unknown}")
    try:
        return Scorer(reward.name, reward.weight, partial(_custom, reward.name, offered[reward.name].load()))
    except Exception as error:
        cause = _cause(error, offered[reward.name].module)
        raise PulseError(
            f"the reward {reward.name!r} does not load ({cause}); install its package again"
        ) from None


def _built_in(
    checker: Checker, reads_thought: bool, examples: Sequence[Example], completions: Sequence[Completion]
) -> list[float]:
    """`reads_thought` puts the thought before the reply, for a pattern that looks for a thought's marks."""
    return [
        checker(completion.thought * reads_thought + completion.text, example.answer, example.columns)
        for example, completion in zip(examples, completions, strict=True)
    ]


def _as_turn(completion: Completion) -> list[dict[str, str]]:
    thought = {"reasoning_content": completion.thought} if completion.thought else {}
    return [{"role": "assistant", "content": completion.text, **thought}]


def _custom(
    name: str, function: Callable[..., Any], examples: Sequence[Example], completions: Sequence[Completion]
) -> list[float]:
    """Call a function as TRL's GRPOTrainer does. None means that it has no say on that completion."""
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
    try:
        result = function(**arguments)
        result = asyncio.run(result) if inspect.iscoroutine(result) else result
        scores = [0.0 if score is None else float(score) for score in result]
        if len(scores) != len(texts):
            raise ValueError(f"it gave {len(scores)} numbers for {len(texts)} completions")
        return [0.0 if math.isnan(score) else score for score in scores]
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
