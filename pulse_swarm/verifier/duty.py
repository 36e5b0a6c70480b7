"""Verifying on a peer that has another role, such as the run's bootstrap."""

import logging

import torch

from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.memory import Room
from pulse_swarm.node.process import outer_step
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.verifier.outer_state import OuterState
from pulse_swarm.verifier.parking import Parking
from pulse_swarm.verifier.verifier import RETRY_SECONDS, Verifier

log = logging.getLogger(__name__)

LONGEST_RETRY_SECONDS = 300.0


async def verify_beside(swarm: Swarm, metrics: Metrics) -> None:
    """Attest every round for which the run names this peer. The state lies on disk, to leave the memory to the
    peer's own role, and no failure here stops that role."""
    averager, trouble = SparseAverager(swarm), Notice("verifying again")
    verifier: Verifier | None = None
    parking = Parking(swarm.home, swarm.store)

    async def attest() -> int:
        nonlocal verifier
        await swarm.changed.until(lambda: swarm.identity.id in swarm.chain.verifiers)
        if verifier is None:
            if swarm.role != "bootstrap":  # a peer that is named later has left no room for this
                Room.here(torch.device("cpu"), swarm.home.path).beside_verifier(
                    swarm.run.spec.model.parameters
                )
            base, cpu = await fetch_base_model(swarm), torch.device("cpu")
            state = await outer_step(
                OuterState, swarm.history, swarm.store, base.weights, cpu, swarm.home.path
            )
            await outer_step(parking.resume, state)
            verifier = Verifier(averager, state, metrics, beside=True)
            log.info("verifying, with the outer state on disk")
        await verifier.attest_newest()
        return verifier.state.round

    def failed(error: Exception) -> None:
        nonlocal verifier
        if not isinstance(error, PulseError | OSError):  # such as no memory, in the middle of a step
            verifier = None
        trouble.set(f"this peer is a verifier, and cannot verify: {str(error) or repr(error)}")
        averager.report_trouble(str(error) or repr(error))

    if swarm.role != "bootstrap":
        averager.overhear_offers()
    try:
        while True:
            round = await retry(
                attest, Exception, seconds=RETRY_SECONDS, longest=LONGEST_RETRY_SECONDS, on_error=failed
            )
            trouble.set(None)
            averager.report_trouble(None)
            if swarm.identity.id not in swarm.chain.verifiers:
                verifier = None  # which frees its files
            await averager.commit(round + 1)
    finally:
        if verifier:
            await outer_step(parking.save, verifier.state)
