"""Trainers that leave TRL's seed at its default must still do different work."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import tests.adapters  # noqa: F401  TRL imports PEFT
from pulse_swarm import SwarmCallback

from trl import GRPOConfig, GRPOTrainer  # isort: skip

QUIET = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}


class Seen(Exception):
    """Carries the first batch, and the first number that sampling would draw."""


def first_draws(kind, model, folder, swarm):
    callback = SwarmCallback("unused")
    callback._wrap = lambda _, optimizer: vars(optimizer).update(ended=False) or optimizer  # joins no run
    given = [callback] if swarm and kind != "added later" else []
    if kind == "plain":
        data = Dataset.from_dict({"input_ids": [[n] for n in range(200)]})
        config = TrainingArguments(folder, data_seed=1, **QUIET)
        trainer = Trainer(AutoModelForCausalLM.from_pretrained(model), config, None, data, callbacks=given)
    else:
        data = Dataset.from_dict({"prompt": [str(n) for n in range(200)]})
        data = data.to_iterable_dataset() if kind == "streamed" else data
        config = GRPOConfig(folder, num_generations=2, **QUIET)
        trainer = GRPOTrainer(str(model), lambda **_: [], config, data, callbacks=given)
    if swarm and not given:
        trainer.add_callback(callback)

    def stop(_, batch, *__):
        raise Seen(str(batch), torch.rand(1).item())

    trainer.training_step = stop
    with pytest.raises(Seen) as seen:
        trainer.train()
    return seen.value.args


@pytest.mark.parametrize("kind", ["trl", "streamed", "added later", "plain"])
def test_two_trainers_with_the_default_seed_draw_different_prompts_and_samples(kind, primed_model, tmp_path):
    alone = [first_draws(kind, primed_model, tmp_path, swarm=False) for _ in range(2)]
    first, second = (first_draws(kind, primed_model, tmp_path, swarm=True) for _ in range(2))
    assert alone[0] == alone[1]
    assert first[0] != second[0] and first[1] != second[1]
