"""`verify`: a peer that does nothing but replay the run, as one of its verifiers or to audit them."""

import asyncio
import logging

import torch

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import pick_device
from pulse_swarm.node import memory
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import refuse_publishing
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.slices.auditor import audit
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.building import build_verifier
from pulse_swarm.trainer.lifecycle import finish
from pulse_swarm.verifier.parking import Parking

log = logging.getLogger(__name__)


async def verify(config: PeerConfig, device_name: str | None) -> None:
    async with config.join("verifier") as swarm:
        chain, me = swarm.chain, swarm.identity.id
        refuse_publishing(swarm.run.spec, "verify")
        device = pick_device(device_name)
        await swarm.sync(5)
        if me not in chain.verifiers:
            log.info("the run does not name %s as a verifier, so it audits the seals", peer_name(me))
        averager, parking = SparseAverager(swarm), Parking(swarm.home, swarm.store)
        averager.overhear_offers()
        while True:
            if chain.slices:
                await audit(swarm)
            else:
                await _verify_whole(swarm, averager, parking, device, config.metrics)
            if chain.ended and (chain.seal or not chain.slices):
                return await finish(swarm, swarm.presence.current.digest or b"")


async def _verify_whole(
    swarm: Swarm, averager: SparseAverager, parking: Parking, device: torch.device, metrics: Metrics
) -> None:
    """Until the run has ended, or its trainers take the outer step in slices."""
    chain, me = swarm.chain, swarm.identity.id
    place = memory.place_verifier(swarm.run.spec.model.parameters, memory.Room.here(device, swarm.home.path))
    log.info("verifying on %s; outer state: %s", device, place)
    verifier = await build_verifier(swarm, averager, await fetch_base_model(swarm), device, place, metrics)
    await compute(parking.resume, state := verifier.state)
    try:
        while not chain.slices:
            await verifier.attest_newest(rebuild=me in chain.verifiers)  # an auditor trusts its own result
            averager.announce("ready", state.round, state.replica.digest)
            if me not in chain.verifiers and state.round:
                await swarm.changed.until(lambda: chain.seal or chain.round > state.round)
                if state.origin is None:
                    raise PulseError(
                        "the run has ended, and its contributions are gone, so no seal can be checked"
                    )
                if sealed := swarm.history.version(state.round):
                    state.require(sealed)
                    log.info("round %d: the seal is reproduced", state.round)
            if chain.ended and chain.round == state.round:
                return
            await averager.commit(state.round + 1)
    except asyncio.CancelledError:
        await compute(parking.save, state)
        raise
