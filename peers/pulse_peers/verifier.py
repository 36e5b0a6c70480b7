"""`verify`: a peer that does nothing but replay the run, as one of its verifiers or to audit them."""

import logging

from pulse_swarm.models.devices import pick_device
from pulse_swarm.node import memory
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.run_task import refuse_publishing
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.trainer.building import build_verifier
from pulse_swarm.trainer.lifecycle import finish

log = logging.getLogger(__name__)


async def verify(config: PeerConfig, device_name: str | None) -> None:
    async with config.join("verifier") as swarm:
        chain, me = swarm.chain, swarm.identity.id
        refuse_publishing(swarm.run.spec, "verify")
        device = pick_device(device_name)
        await swarm.sync(5)
        if me not in chain.verifiers:
            log.info("the run does not name %s as a verifier, so it audits the seals", peer_name(me))
        room = memory.Room.here(device, swarm.home.path)
        place = memory.place_verifier(swarm.run.spec.model.parameters, room)
        log.info("verifying on %s; outer state: %s", device, place)
        averager = SparseAverager(swarm)
        averager.overhear_offers()
        base = await fetch_base_model(swarm)
        verifier = await build_verifier(swarm, averager, base, device, place, config.metrics)
        state = verifier.state
        while True:
            await verifier.attest_newest(rebuild=me in chain.verifiers)  # an auditor trusts its own result
            averager.announce("ready", state.round, state.replica.digest)
            if me not in chain.verifiers and state.round:
                await swarm.changed.until(lambda: chain.seal or chain.round > state.round)
                if sealed := swarm.history.version(state.round):
                    state.require(sealed)
                    log.info("round %d: the seal is reproduced", state.round)
            if chain.ended and chain.round == state.round:
                return await finish(swarm, state.replica.digest)
            await averager.commit(state.round + 1)
