"""Setting up a trainer that has joined its run."""

import logging
import secrets

import torch

from pulse_peers.trainer.options import TrainerOptions
from pulse_swarm.net.swarm import Swarm
from pulse_swarm.node import memory
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.process import compute
from pulse_swarm.node.trainer.building import build_trainer
from pulse_swarm.node.trainer.grpo_steps import GrpoSteps
from pulse_swarm.node.trainer.remote_groups import RemoteGroups
from pulse_swarm.node.trainer.taking_part import take_part
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.rl.optimizer import default_optimizer
from pulse_swarm.tasks.task import Task

log = logging.getLogger(__name__)


async def train(swarm: Swarm, config: PeerConfig, task: Task, choices: TrainerOptions) -> None:
    run = swarm.run.spec.settings
    device = memory.choose_device(choices.device, choices.max_gpu_memory, swarm.run.spec.model.parameters)
    optimizer = choices.optimizer or default_optimizer(device)
    place = _place(swarm, device, *memory.trainer_sizes(optimizer), choices.outer_state)
    base = await fetch_base_model(swarm)
    settings = GrpoSettings(
        **run.model_dump(include=set(GrpoSettings.__dataclass_fields__)), optimizer=optimizer
    )
    seed = secrets.randbits(62) if choices.seed is None else choices.seed
    reference = await compute(base.weights) if run.kl_coefficient else None
    learner = await compute(GrpoLearner, base.folder, task, settings, device, seed, reference)
    steps = GrpoSteps(learner, config.metrics)
    trainer = await build_trainer(swarm, base, steps, device, place, config.metrics)
    if choices.rollouts != "local":
        remote_only = choices.rollouts == "remote"
        steps.remote = RemoteGroups(swarm, trainer.exchange, learner, task, seed, remote_only)
    log.info("training on %s as %s; outer state: %s", device, peer_name(swarm.identity.id), place)
    await take_part(swarm, trainer)


def _place(
    swarm: Swarm, device: torch.device, learner: int, outer: int, asked: memory.Place | None
) -> memory.Place:
    room = memory.Room.here(device, swarm.home.path)
    return memory.place_outer_state(swarm.run.spec.model.parameters, room, learner, outer, asked)
