"""Putting a trainer together, with its side of the exchange that the run uses."""

from contextlib import suppress

import torch

from pulse_swarm.loco import DitheredWeights
from pulse_swarm.loco.warm_up import warm_up
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.base_model import BaseModel
from pulse_swarm.node.follower import Follower
from pulse_swarm.node.memory import Place
from pulse_swarm.node.process import compute
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.slices.delivery import SlicingAverager
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.dithered import DitheredExchange
from pulse_swarm.trainer.gated import GatedExchange
from pulse_swarm.trainer.interfaces import Steps
from pulse_swarm.trainer.trainer import Trainer
from pulse_swarm.verifier.outer_state import OuterState, round_settings
from pulse_swarm.verifier.verifier import Verifier


async def build_verifier(
    swarm: Swarm,
    averager: SparseAverager,
    base: BaseModel,
    device: torch.device,
    place: Place,
    metrics: Metrics,
) -> Verifier:
    device = device if place == "device" else torch.device("cpu")
    folder = swarm.home.path if place == "disk" else None
    state = await compute(OuterState, swarm.history, swarm.store, base.weights, device, folder)
    return Verifier(averager, state, metrics)


async def build_trainer(
    swarm: Swarm, base: BaseModel, steps: Steps, device: torch.device, place: Place, metrics: Metrics
) -> Trainer:
    if swarm.run.spec.exchange.trainers_step:
        averager = SparseAverager(swarm)
        averager.overhear_offers()
        verifier = await build_verifier(swarm, averager, base, device, place, metrics)
        return Trainer(averager, steps, await compute(GatedExchange, averager, verifier, steps), metrics)
    folder = swarm.home.path if place == "disk" else None
    held = await compute(lambda: DitheredWeights(base.weights(), steps.weights, folder))
    with suppress(OSError):
        await compute(warm_up, round_settings(swarm.chain, 1), device)
    averager = SlicingAverager(swarm, held.base, held.at)
    follower = Follower(swarm, base, held, metrics)
    return Trainer(averager, steps, DitheredExchange(averager, held, follower, steps, metrics), metrics)
