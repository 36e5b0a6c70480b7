"""Choosing where a trainer's state goes on this machine."""

from dataclasses import replace
from pathlib import Path

import torch

from pulse_peers.trainer.options import TrainerOptions
from pulse_swarm.models.loading import parameter_shapes
from pulse_swarm.node.footprint import Workload
from pulse_swarm.node.memory import Placement, Room, place_trainer
from pulse_swarm.protocol.spec import RunSpec
from pulse_swarm.rl.optimizer import default_optimizer
from pulse_swarm.tasks.task import Task


def place(
    spec: RunSpec, task: Task, choices: TrainerOptions, device: torch.device, home: Path, model: Path | None
) -> Placement:
    """Before there is a `model` folder this goes by the least that so many parameters could need."""
    run = spec.settings
    work = Workload.guess(spec.model.parameters, spec.exchange)
    work = work.measured(*parameter_shapes(model)) if model else replace(work, embeddings=0, largest=0)
    work = replace(work, rows=run.prompts_per_step * run.group_size, new_tokens=task.max_new_tokens)
    optimizer = choices.optimizer or default_optimizer(device)
    room = Room.here(device, home).shared_by(choices.sharers)
    return place_trainer(work, room, optimizer, choices.arrangement, choices.outer_state)
