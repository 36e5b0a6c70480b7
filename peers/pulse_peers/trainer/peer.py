"""Joining as a trainer. The run is reached first, since transformers takes long to import."""

from importlib import import_module

from pulse_peers.trainer.options import TrainerOptions
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask, refuse_external, refuse_publishing
from pulse_swarm.trainer.stop_record import parked_payloads


async def train(config: PeerConfig, choices: TrainerOptions) -> None:
    async with config.join("trainer") as swarm:
        swarm.store.pins.append(lambda: parked_payloads(swarm.home))
        refuse_publishing(swarm.run.spec, "train")
        refuse_external(swarm.run.spec, "join with the organiser's training script")
        tasks = await RunTask.fetch(swarm)
        await compute(import_module, "pulse_peers.trainer.lifetime")
        from pulse_peers.trainer import lifetime

        await lifetime.train(swarm, config, tasks, choices)
