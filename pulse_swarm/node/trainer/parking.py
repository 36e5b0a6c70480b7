"""What a trainer keeps over a clean stop. After a crash it replays the log and starts with an empty buffer."""

import logging

from pulse_swarm.errors import PulseError
from pulse_swarm.loco import ErrorBuffer
from pulse_swarm.node.trainer.outer_state import OuterState
from pulse_swarm.node.trainer.stop_record import RECORD, Parked
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.records import Snapshot
from pulse_swarm.rl.learner import Learner
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync.checkpoint import read_checkpoint, write_safetensors

log = logging.getLogger(__name__)


def park(
    home: Home,
    store: Store,
    shared: OuterState,
    errors: ErrorBuffer,
    learner: Learner,
    carried: int,
    offer: Offer | None,
    snapshot: Snapshot | None,
) -> None:
    parked = Parked(
        round=shared.round,
        state=store.add(shared.replica.save)[0],
        sealed_round=shared.sealed_round,
        sealed=store.add(lambda file: write_safetensors(file, shared.sealed))[0],
        error=store.add(errors.save)[0],
        optimizer=store.add(learner.save_optimizer)[0],
        carried=carried,
        offer=offer,
        snapshot=snapshot,
    )
    home.save(RECORD, parked)


def unpark(parked: Parked, store: Store, shared: OuterState, errors: ErrorBuffer, learner: Learner) -> bool:
    if not all(map(store.verify, parked.payloads())):
        log.warning("the state saved at the last stop is damaged; rebuilding it from the log")
        return False
    sealed = read_checkpoint(store.path(parked.sealed))
    shared.resume(parked.round, store.path(parked.state), parked.sealed_round, sealed)
    errors.restore(store.path(parked.error))
    try:
        learner.load_optimizer(store.path(parked.optimizer))
    except PulseError as error:
        log.warning("starting with a fresh optimizer: %s", error)
    log.info("resuming after round %d with the saved error buffer", parked.round)
    return True
