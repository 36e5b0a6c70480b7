"""A trainer's time in its run, whatever its learner: resume, train, and save or finish."""

import asyncio
import logging

from pulse_swarm.errors import PulseError
from pulse_swarm.net.swarm import Swarm
from pulse_swarm.node.disk_needs import PARKED_BYTES_PER_PARAMETER
from pulse_swarm.node.process import compute
from pulse_swarm.node.trainer import parking
from pulse_swarm.node.trainer.stop_record import RECORD, Parked
from pulse_swarm.node.trainer.trainer import Trainer
from pulse_swarm.protocol.closing import SLOWEST_UPLINK

log = logging.getLogger(__name__)

LAST_SEAL_SECONDS = 120.0  # and the time to upload the patch


async def take_part(swarm: Swarm, trainer: Trainer) -> None:
    """Returns when the run has ended. If cancelled, it leaves the run and saves the trainer's state."""
    parts = (swarm.store, trainer.shared, trainer.errors, trainer.learner)
    parked = swarm.home.load(RECORD, Parked)
    restored = await compute(parking.unpark, parked, *parts) if parked else False
    # The record goes before anything is sent: a buffer that is read twice would send an update twice.
    swarm.home.remove(RECORD)
    if parked and restored:
        trainer.carried, trainer.offer = parked.carried, parked.offer
        swarm.update(offer=parked.offer, snapshot=parked.snapshot)
    rounds = asyncio.create_task(trainer.run())
    try:
        await asyncio.shield(rounds)
    except asyncio.CancelledError:
        rounds.cancel()
        await swarm.check_ins.leave()  # at once, so that no round waits for the step under way
        await asyncio.wait([rounds])
        await swarm.stop()
        await compute(trainer.carry)
        swarm.archive.make_room(swarm.run.spec.max_size(PARKED_BYTES_PER_PARAMETER))
        snapshot = swarm.owed_snapshot
        try:
            await compute(parking.park, swarm.home, *parts, trainer.carried, trainer.offer, snapshot)
            log.info("saved the state after round %d", trainer.shared.round)
        except OSError as error:
            log.warning("cannot save the state (%s); the next start rebuilds it from the log", error)
        raise
    await finish(swarm)


async def finish(swarm: Swarm) -> None:
    """Attesters hold the only copies of the last patch, so they stay until it is sealed."""
    chain, version = swarm.chain, swarm.check_ins.presence.version
    seconds = LAST_SEAL_SECONDS + (version.patch.size if version else 0) / SLOWEST_UPLINK
    sealed = await swarm.changed.until(
        lambda: chain.seal or swarm.identity.id not in chain.attesters, seconds
    )
    log.info("the run has ended at round %d", chain.round)
    if not sealed and not swarm.voting.is_voter:
        raise PulseError(
            f"the last round is not sealed, so inference peers stay at round {chain.sealed_round}; "
            "start again when the voters and most of that round's trainers are up"
        )
    if swarm.voting.is_voter:
        log.info("staying up as a voter; Ctrl-C stops it")
        await swarm.changed.until(lambda: not swarm.voting.is_voter)
