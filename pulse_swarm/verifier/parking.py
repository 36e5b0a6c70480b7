"""Keeping a verifier's outer state across a clean stop, so that the run need not start it afresh."""

import logging

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.wire import Count, Message
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.sync.checkpoint import read_checkpoint, write_safetensors
from pulse_swarm.verifier.outer_state import OuterState

log = logging.getLogger(__name__)

RECORD = "verifying"


class ParkedVerifier(Message):
    round: Count
    state: Ref
    sealed_round: Count
    sealed: Ref


class Parking:
    """Its methods block. Whatever fails here costs only a replay or a fresh start."""

    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self._record = home.load(RECORD, ParkedVerifier)
        store.in_use.append(lambda: (self._record.state, self._record.sealed) if self._record else ())

    def save(self, state: OuterState) -> None:
        if not (state.round and state.is_current):
            return
        try:
            record = ParkedVerifier(
                round=state.round,
                state=self._store.add(state.replica.save)[0],
                sealed_round=state.sealed_round,
                sealed=self._store.add(lambda file: write_safetensors(file, state.sealed))[0],
            )
            self._home.save(RECORD, record)
        except OSError as error:
            log.warning("cannot save the outer state: %s", error)

    def resume(self, state: OuterState) -> None:
        record, store = self._record, self._store
        try:
            if record and store.verify(record.state) and store.verify(record.sealed):
                sealed = read_checkpoint(store.path(record.sealed))
                state.resume(record.round, store.path(record.state), record.sealed_round, sealed)
                log.info("resuming with the outer state of round %d", record.round)
        except PulseError as error:
            log.warning("%s", error)
        self._record = None
        self._home.remove(RECORD)
