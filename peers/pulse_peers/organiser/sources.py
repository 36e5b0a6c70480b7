"""Reading a config's sources, with their tools and hosted rewards, into the task that a run is signed with."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pulse_peers.organiser.config import Config
from pulse_peers.organiser.model import tokenizer_for
from pulse_peers.organiser.task import read_task
from pulse_swarm.errors import PulseError
from pulse_swarm.hosting.private import PrivateFolder, PrivateSettings, public_examples
from pulse_swarm.protocol.spec import MAX_TASK_BYTES, Reward, TaskSource, TaskSpec
from pulse_swarm.storage.payloads import Store
from pulse_swarm.tasks.assembly import joined
from pulse_swarm.tasks.data.task_file import DataTask, Examples, decode, encode
from pulse_swarm.tasks.mix import MixedTask
from pulse_swarm.tasks.rewards.judge import JUDGE, Judge
from pulse_swarm.tasks.rewards.scoring import ScoreFunction, load_scorers, packages_of
from pulse_swarm.tasks.task import Example, Task
from pulse_swarm.tasks.tools.loading import ENVIRONMENT, environment_reward, load_toolbox, packages_of_tools
from pulse_swarm.tasks.tools.toolbox import Toolbox

_MAX_HELD_OUT = 256
_ANY_EXAMPLE = Example([{"role": "user", "content": "Why?"}], "")


@dataclass(frozen=True)
class ReadSource:
    config: Config
    """The run's, with this source's settings in place of the top level's."""
    spec: TaskSource
    examples: Examples
    task: DataTask
    """With all its answers, and all its rewards run in this process."""
    summary: str


def pin_task(config: Config, model_folder: Path, store: Store, home: Path) -> tuple[TaskSpec, str]:
    """The task and its public name. What volunteers must not see goes to the run folder `home`."""
    sources = read_sources(config, model_folder)
    print(summary_of(sources))
    specs, hosting = tuple(source.spec for source in sources), None
    if any(reward.hosted for spec in specs for reward in spec.rewards):
        judges = tuple(s.config.judge if JUDGE in _names(s.spec.rewards) else None for s in sources)
        unweighted = tuple(spec.model_copy(update={"weight": 1.0}) for spec in specs)  # so they can change
        settings = PrivateSettings(sources=unweighted, judges=judges, per_minute=config.hosted_per_minute)
        hosting = PrivateFolder(home).save(joined([source.examples for source in sources]), settings)
    examples = joined(list(map(_public, sources)))
    if sum(len(line) + 1 for line in (*examples.held_out, *examples.training)) > MAX_TASK_BYTES - 4096:
        raise PulseError(f"the sources hold over {MAX_TASK_BYTES >> 20} MiB of examples; use a part of them")
    plain = not (config.sources or hosting or specs[0].tools or specs[0].environment)
    spec = TaskSpec(
        examples=store.add(examples.write)[0],
        max_new_tokens=config.max_new_tokens,
        rewards=specs[0].rewards if plain else (),
        sources=() if plain else specs,
        hosting=hosting,
    )
    return spec, as_task(config, sources).name


def as_task(config: Config, sources: Sequence[ReadSource]) -> Task:
    if not config.sources:
        return sources[0].task
    return MixedTask(config.task, [source.task for source in sources], [s.spec.weight for s in sources])


def summary_of(sources: Sequence[ReadSource]) -> str:
    total = sum(source.spec.weight for source in sources)
    if not sources[0].spec.name:
        return sources[0].summary
    return "\n\n".join(
        f"Source {s.spec.name}, {s.spec.weight / total:.0%} of the prompts.\n{s.summary}" for s in sources
    )


def read_sources(config: Config, model_folder: Path) -> list[ReadSource]:
    if not config.sources:
        return [_read(config, model_folder, "", 1.0)]
    sources = []
    for source in config.sources:
        try:
            sources.append(_read(config.for_source(source), model_folder, source.name, source.weight))
        except PulseError as error:
            raise PulseError(f"source {source.name}: {error}") from None
    return list(_without_each_others_held_out(sources))


def _read(config: Config, model_folder: Path, name: str, weight: float) -> ReadSource:
    toolbox = load_toolbox(config.tools, config.environment, config.max_turns)
    rewards, own = _rewards(config, toolbox)
    offer, notes = _offer(config, toolbox, model_folder) if toolbox else (0, [])
    if config.task == config.environment_task:
        examples = _seeds(config, rewards)
        task = DataTask(config.task, examples, load_scorers(rewards, None, own), config.max_new_tokens)
        summary = f"Task {config.task}: its reset gives the prompts, from {config.data.size:,} seeds."
    else:
        # The tools' descriptions take room in the model's context, as the completion does.
        changes = {"rewards": rewards, "max_new_tokens": config.max_new_tokens + offer}
        built, summary = read_task(config.model_copy(update=changes), model_folder, own)
        examples, task, rewards = built.examples, built.task, list(built.rewards)
    examples.packages |= packages_of_tools(config.tools, config.environment)
    task.name, task.max_new_tokens, task.toolbox = name or task.name, config.max_new_tokens, toolbox
    first = decode(examples.held_out[0])
    if toolbox and not (toolbox.open(first).observation or first.messages[-1]["content"]):
        raise PulseError(f"the reset of {config.environment!r} gives no prompt; name a task that has prompts")
    if isinstance(judge := own.get(JUDGE), Judge):
        judge.check(first)
    if hosted := _names([reward for reward in rewards if reward.hosted]):
        seen = "see the answers" if _shares_answers(config, rewards) else "get the prompts alone"
        notes.append(f"The bootstrap runs {', '.join(hosted)}, and volunteers {seen}.")
        notes.append(
            "It needs the run's `hosted` folder for that: back it up, and copy it to any new server."
        )
    spec = TaskSource(
        name=name,
        weight=weight,
        held_out=len(examples.held_out),
        training=len(examples.training),
        rewards=tuple(rewards),
        tools=tuple(config.tools),
        environment=config.environment,
        max_turns=config.max_turns,
    )
    return ReadSource(config, spec, examples, task, "\n".join([summary, *notes]))


def _rewards(config: Config, toolbox: Toolbox | None) -> tuple[list[Reward], dict[str, ScoreFunction]]:
    """The source's rewards, and the functions of those that are neither built in nor installed."""
    rewards = [r.model_copy(update={"hosted": True}) if r.name == JUDGE else r for r in config.rewards]
    own: dict[str, ScoreFunction] = {ENVIRONMENT: environment_reward} if config.environment else {}
    pays = toolbox is not None and toolbox.has_reward
    if pays and ENVIRONMENT not in _names(rewards):
        rewards.append(Reward(name=ENVIRONMENT))
    if any(reward.name == ENVIRONMENT and (reward.hosted or not pays) for reward in rewards):
        raise PulseError(
            "the environment reward needs an environment with get_reward, and runs on trainers; remove it"
        )
    if JUDGE in _names(rewards):
        if config.judge is None:
            raise PulseError(
                "the judge reward needs a [judge] table in the config, with url and model; add one"
            )
        if config.open:
            raise PulseError("in an open run any stranger could spend the judge's key; remove open")
        own[JUDGE] = Judge(config.judge)
    if len(rewards) > 8:
        raise PulseError("a source has at most 8 rewards, with its environment's; remove one")
    return rewards, own


def _offer(config: Config, toolbox: Toolbox, model_folder: Path) -> tuple[int, list[str]]:
    """The tokens that describing the tools adds to a prompt, and what to tell the organiser of them."""
    from pulse_swarm.models.tool_calls import ToolChat

    if not config.data.chat:
        raise PulseError("tools and environments work through the chat template; remove data.chat = false")
    tokenizer = tokenizer_for(config, model_folder)
    chat = ToolChat(tokenizer, toolbox.functions)
    tokens = len(chat.prompt(_ANY_EXAMPLE)) - len(tokenizer.encode_example(_ANY_EXAMPLE))
    if not toolbox.functions:
        return tokens, []
    if tokens + config.max_new_tokens >= tokenizer.context:
        raise PulseError(
            f"the model reads {tokenizer.context} tokens in all, and describing the tools takes {tokens}, so no "
            "prompt would fit; lower max_new_tokens"
        )
    names = ", ".join(function.__name__ for function in toolbox.functions)
    notes = [
        f"The model may call {names}, in up to {config.max_turns} turns. That adds {tokens} tokens to a prompt."
    ]
    if not chat.is_native:
        notes.append(
            "Its chat template has no form for tools that pulse-swarm knows, so they are described in a plain "
            "message. Check with `evaluate` that it ever calls one."
        )
    return tokens, notes


def _seeds(config: Config, rewards: Sequence[Reward]) -> Examples:
    """Rows for an environment that makes its own prompts. All the episodes of a group get the same seed."""
    if not rewards:
        raise PulseError(f"the environment {config.environment!r} has no get_reward; name a reward")
    data = config.data
    system = [{"role": "system", "content": data.system}] if data.system else []
    messages = [*system, {"role": "user", "content": data.instruction and f"{data.instruction}\n\n"}]
    lines = [encode(Example(messages, "", data.prefill, {"seed": seed})) for seed in range(data.size)]
    held_out = min(data.held_out_size or min(_MAX_HELD_OUT, max(1, data.size // 10)), data.size - 1)
    return Examples(lines[:held_out], lines[held_out:], packages_of(rewards))


def _shares_answers(config: Config, rewards: Sequence[Reward]) -> bool:
    """Whether a source with a hosted reward lets its answers travel. They never do unless the organiser says so."""
    if config.public_answers or config.task == config.environment_task:
        return True
    readers = [
        f"the reward {r.name!r}" for r in rewards if not r.hosted and r.name not in ("regex", ENVIRONMENT)
    ]
    if readers := readers + ["the environment"] * bool(config.environment):
        raise PulseError(
            f"{readers[0]} runs on trainers, who get no answers or other columns where a reward is hosted; "
            "give every reward hosted = true, or set public_answers = true"
        )
    return False


def _public(source: ReadSource) -> Examples:
    rewards = source.spec.rewards
    if not any(reward.hosted for reward in rewards):
        return source.examples
    examples = public_examples(source.examples, _shares_answers(source.config, rewards))
    for name in {*_names(rewards)} - {reward.name for reward in rewards if not reward.hosted}:
        examples.packages.pop(name, None)  # volunteers need not install it
    return examples


def _without_each_others_held_out(sources: Sequence[ReadSource]) -> Iterator[ReadSource]:
    """Sources often overlap, and a prompt that one trains on would flatter the other's accuracy."""

    def prompt(source: ReadSource, line: bytes) -> tuple[str, ...]:
        """Less the system message and the instruction, which a source may have added."""
        texts = (
            message["content"] for message in json.loads(line)["messages"] if message["role"] != "system"
        )
        return tuple(text.removesuffix(source.config.data.instruction).strip() for text in texts)

    held_out = [{prompt(source, line) for line in source.examples.held_out} for source in sources]
    for index, source in enumerate(sources):
        others = set[tuple[str, ...]]().union(*held_out[:index], *held_out[index + 1 :])
        examples = source.examples
        if source.config.task == source.config.environment_task:
            yield source
            continue
        kept = [line for line in examples.training if prompt(source, line) not in others]
        if not kept:
            raise PulseError(f"other sources hold out every prompt of {source.spec.name}; hold fewer out")
        dropped, examples.training = len(examples.training) - len(kept), kept
        note = f"\nLeft out {dropped:,} training prompts that another source holds out." if dropped else ""
        yield replace(
            source, spec=source.spec.model_copy(update={"training": len(kept)}), summary=source.summary + note
        )


def _names(rewards: Sequence[Reward]) -> list[str]:
    return [reward.name for reward in rewards]
