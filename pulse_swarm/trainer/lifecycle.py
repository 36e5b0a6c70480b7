"""A trainer's time in its run, whatever takes its steps: resume, train, and save or finish."""

import asyncio
import logging
from collections.abc import Callable

from pulse_swarm.errors import PulseError
from pulse_swarm.node.process import compute
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.round_deadline import SLOWEST_UPLINK
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.trainer.stop_record import RECORD, StopRecord, load_stop_record
from pulse_swarm.trainer.trainer import Trainer

log = logging.getLogger(__name__)

LAST_SEAL_SECONDS = 120.0  # and the time to upload the patch
GLANCE_SECONDS = 5.0  # that a peer whose word is not needed waits for the last seal, to compare with it


async def take_part(
    swarm: Swarm, trainer: Trainer, at_end: Callable[[], object] = lambda: None, linger: bool = True
) -> None:
    """Returns when the run has ended. If cancelled, it leaves the run and saves the trainer's state."""
    record = load_stop_record(swarm.home)
    swarm.store.in_use.append(lambda: [offer.payload] if (offer := trainer.outbox.offer) else [])
    await compute(resume, record, swarm.home, swarm.store, trainer)
    rounds = asyncio.create_task(trainer.run())
    try:
        await asyncio.shield(rounds)
    except asyncio.CancelledError:
        rounds.cancel()
        await swarm.heartbeats.leave()  # at once, so that no round waits for the step under way
        await asyncio.wait([rounds])
        await swarm.stop()
        swarm.pruner.make_room(swarm.run.spec.max_size(swarm.run.spec.exchange.saved_bytes_per_parameter))
        await compute(save, swarm.home, trainer)
        raise
    await compute(at_end)
    await finish(swarm, trainer.exchange.digest, linger)


def save(home: Home, trainer: Trainer) -> None:
    try:
        home.save(RECORD, trainer.outbox.save())
        log.info("saved the state after round %d", trainer.exchange.round)
    except OSError as error:
        log.warning("cannot save the state (%s); the next start rebuilds it from the log", error)


def resume(record: StopRecord | None, home: Home, store: Store, trainer: Trainer) -> None:
    if record and all(map(store.verify, record.payloads())):
        trainer.outbox.resume(record)
        try:
            trainer.steps.load_optimizer(store.path(record.optimizer))
        except PulseError as error:
            log.warning("starting with a fresh optimizer: %s", error)
        log.info("resuming after round %d with the work that was not sent", record.round)
    elif record:
        log.warning("the state saved at the last stop is damaged; rebuilding it from the log")
    # The record goes before anything is sent: work that is read twice would be sent twice.
    home.remove(RECORD)


async def finish(swarm: Swarm, digest: bytes, linger: bool = True) -> None:
    """Attesters hold the only copies of the last patch, so they stay until it is sealed. A server may `linger`."""
    chain, version, last = swarm.chain, swarm.presence.current.version, swarm.chain.round
    seconds = LAST_SEAL_SECONDS + (version.patch.size if version else 0) / SLOWEST_UPLINK
    needed = swarm.identity.id in chain.attesters
    await swarm.changed.until(lambda: chain.sealed_round >= last, seconds if needed else GLANCE_SECONDS)
    log.info("the run has ended at round %d", last)
    sealed = swarm.history.version(last)
    if sealed and sealed.digest != digest:
        raise PulseError(
            f"our weights at round {last} differ from the sealed ones, which `pulse-swarm export` writes"
        )
    if needed and not sealed and not swarm.voting.is_voter:
        raise PulseError(
            f"the last round is not sealed, so inference peers stay at round {chain.sealed_round}; "
            "start again when the voters and most of that round's trainers are up"
        )
    if swarm.is_server and linger:
        log.info("staying up as a voter; Ctrl-C stops it")
        await swarm.changed.until(lambda: not swarm.is_server)
