"""Turning the organiser's data into the task that a run is signed with."""

from pathlib import Path

from pulse_peers.organiser.config import Config
from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import CONFIG, read_json
from pulse_swarm.protocol.spec import TaskSpec
from pulse_swarm.storage.payloads import Store


def pin_task(config: Config, model_folder: Path, store: Store) -> tuple[TaskSpec, str]:
    """The task and its public name. Each prompt goes through the model's template here, not first on a trainer."""
    from pulse_swarm.models.chat import ChatTokenizer
    from pulse_swarm.tasks.data.building import build_task

    described = read_json(model_folder / CONFIG)
    context = described.get("max_position_embeddings") or described.get("n_positions")
    longest = config.data.max_prompt_tokens
    if isinstance(context, int):
        longest = min(longest, context - config.max_new_tokens)
    if longest < 1:
        raise PulseError(
            f"the model reads {context} tokens in all, so no prompt would fit; lower max_new_tokens"
        )
    tokenizer = ChatTokenizer(model_folder)
    built = build_task(
        config.task,
        config.data,
        config.rewards,
        config.max_new_tokens,
        fits=lambda example: len(tokenizer.encode_example(example)) <= longest,
    )
    examples, name, first = built.examples, built.task.name, built.task.held_out()[0]
    rewards = ", ".join(reward.name for reward in built.rewards)
    print(
        f"Task {name}: {len(examples.training):,} prompts, {len(examples.held_out):,} held out; reward {rewards}."
    )
    print(f"For example {first.messages[-1]['content'][:100]!r}, with the answer {first.answer[:60]!r}.")
    if built.too_long:
        print(f"Left out {built.too_long:,} prompts of over {longest:,} tokens.")
    if built.overlapping:
        print(f"Left out {built.overlapping:,} training prompts that are also held out.")
    payload, _ = store.add(examples.write)
    return TaskSpec(examples=payload, rewards=built.rewards, max_new_tokens=config.max_new_tokens), name
