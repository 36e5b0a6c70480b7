"""Replaying each commit: the duty of a verifier that the run names, and an audit by any other member."""

import asyncio
import logging

import torch

from pulse_swarm.concurrency import Notice
from pulse_swarm.errors import PulseError
from pulse_swarm.net.averager import SparseAverager
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.process import compute
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.verifier.outer_state import Announce, OuterState

log = logging.getLogger(__name__)

RETRY_SECONDS, LONGEST_RETRY_SECONDS = 2.0, 300.0


async def verify_round(swarm: Swarm, averager: SparseAverager, state: OuterState, announce: Announce) -> None:
    """Reach the newest commit and attest its version. A peer that the run does not name trusts its own result."""
    named = swarm.identity.id in swarm.chain.verifiers
    while not (version := await state.advance(announce, rebuild=named)) and state.round > state.sealed_round:
        await asyncio.sleep(RETRY_SECONDS)  # the patch could not be stored, and no round closes without it
    averager.attest(version)


async def verify_beside(swarm: Swarm, metrics: Metrics) -> None:
    """The duty in a peer that has another role. Its state lies on disk, and no failure of it stops that role."""
    chain, averager = swarm.chain, SparseAverager(swarm)
    trouble, pause = Notice("verifying again"), RETRY_SECONDS
    state: OuterState | None = None
    if swarm.role != "bootstrap":
        averager.overhear_offers()
    while True:
        await swarm.changed.until(lambda: swarm.identity.id in chain.verifiers)
        try:
            if state is None:
                base, cpu = await fetch_base_model(swarm), torch.device("cpu")
                state = await compute(
                    OuterState, averager, base.weights, cpu, metrics, swarm.home.path, "verified"
                )
                log.info("verifying, with the outer state on disk")
            await verify_round(swarm, averager, state, lambda *_: None)
        except Exception as error:
            if not isinstance(error, PulseError | OSError):  # such as no memory, in the middle of a step
                state = None
            trouble.set(f"this peer is a verifier, and cannot verify: {str(error) or repr(error)}")
            await asyncio.sleep(pause)
            pause = min(LONGEST_RETRY_SECONDS, 2 * pause)
        else:
            trouble.set(None)
            pause = RETRY_SECONDS
            await averager.commit(state.round + 1)
