"""Setting up a trainer that has joined its run."""

import logging
import secrets
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from blake3 import blake3

from pulse_peers.trainer.peer import TrainerOptions
from pulse_swarm.models.loading import parameter_shapes
from pulse_swarm.node import memory
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.footprint import Workload
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.rl.optimizer import default_optimizer
from pulse_swarm.trainer.building import build_trainer
from pulse_swarm.trainer.curriculum import Curriculum
from pulse_swarm.trainer.grpo_steps import GrpoSteps
from pulse_swarm.trainer.lifecycle import save, take_part
from pulse_swarm.trainer.remote_groups import RemoteGroups
from pulse_swarm.trainer.scoring import Scoring

log = logging.getLogger(__name__)


async def train(swarm: Swarm, config: PeerConfig, tasks: RunTask, choices: TrainerOptions) -> None:
    spec, run, task, home = tasks.spec, tasks.spec.settings, tasks.task, swarm.home.path
    device = memory.choose_device(choices.device, choices.max_gpu_memory, spec.model.parameters)
    _place(swarm, tasks, choices, device, None)  # so that a machine which is too small downloads nothing
    activity = config.metrics.activity
    activity.begin("getting the model")
    base = await fetch_base_model(swarm)
    activity.begin("loading the model")
    placed = await compute(_place, swarm, tasks, choices, device, base.folder)
    settings = GrpoSettings(
        **run.model_dump(include=set(GrpoSettings.__dataclass_fields__)), optimizer=choices.optimizer
    )
    seed = seed_for_start(choices.seed, swarm.identity.id, home)
    reference = await compute(base.weights) if run.kl_coefficient else None
    arrangement = placed.arrangement or "device"
    learner = await compute(
        GrpoLearner, base.folder, task, settings, device, seed, reference, arrangement, home
    )
    steps = GrpoSteps(learner, config.metrics)
    trainer = await build_trainer(swarm, base, steps, device, placed.outer_state, config.metrics)
    if choices.rollouts != "local":
        remote_only = choices.rollouts == "remote"
        steps.remote = RemoteGroups(swarm, trainer.exchange, learner, tasks, seed, remote_only)
    steps.before_step = Curriculum(swarm, trainer, tasks, learner, steps.remote, seed).follow
    log.info("training on %s as %s; %s", device, peer_name(swarm.identity.id), placed)
    choices.when_loaded()
    trainer.after_round = Scoring(swarm, trainer, tasks, learner, base.weights, config.metrics).after_round
    activity.begin("catching up with the run")
    at_end = partial(save, swarm.home, trainer) if choices.waits else lambda: None
    await take_part(swarm, trainer, at_end, linger=not choices.waits)


def seed_for_start(seed: int | None, peer: bytes, home: Path) -> int:
    """A seed that no other trainer and no other start of this one has, whatever `--seed` they were given."""
    if seed is None:
        return secrets.randbits(62)
    with (home / "seeded-starts").open("ab") as starts:  # one byte for each
        starts.write(b".")
        return int.from_bytes(blake3(peer + f"{seed} {starts.tell()}".encode()).digest(7))


def _place(
    swarm: Swarm, tasks: RunTask, choices: TrainerOptions, device: torch.device, model: Path | None
) -> memory.Placement:
    """Choose where the training state goes. With no `model` folder yet, assume the least that it could need."""
    spec, run = tasks.spec, tasks.spec.settings
    work = Workload.guess(spec.model.parameters, spec.exchange)
    work = work.measured(*parameter_shapes(model)) if model else replace(work, embeddings=0, largest=0)
    work = replace(work, rows=run.prompts_per_step * run.group_size, new_tokens=tasks.task.max_new_tokens)
    optimizer = choices.optimizer or default_optimizer(device)
    room = memory.Room.for_peer(swarm, "trainer", device).shared_by(choices.sharers)
    return memory.place_trainer(work, room, optimizer, choices.arrangement, choices.outer_state)
