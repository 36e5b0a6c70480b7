"""Setting up a trainer that has joined its run."""

import logging
import secrets

from pulse_peers.trainer.options import TrainerOptions
from pulse_peers.trainer.placing import place
from pulse_swarm.node import memory
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.trainer.building import build_trainer
from pulse_swarm.trainer.curriculum import Curriculum
from pulse_swarm.trainer.grpo_steps import GrpoSteps
from pulse_swarm.trainer.lifecycle import take_part
from pulse_swarm.trainer.remote_groups import RemoteGroups

log = logging.getLogger(__name__)


async def train(swarm: Swarm, config: PeerConfig, tasks: RunTask, choices: TrainerOptions) -> None:
    spec, run, task, home = tasks.spec, tasks.spec.settings, tasks.task, swarm.home.path
    device = memory.choose_device(choices.device, choices.max_gpu_memory, spec.model.parameters)
    place(spec, task, choices, device, home, None)  # so that a machine which is too small downloads nothing
    base = await fetch_base_model(swarm)
    placed = await compute(place, spec, task, choices, device, home, base.folder)
    settings = GrpoSettings(
        **run.model_dump(include=set(GrpoSettings.__dataclass_fields__)), optimizer=choices.optimizer
    )
    seed = secrets.randbits(62) if choices.seed is None else choices.seed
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
    await take_part(swarm, trainer)
