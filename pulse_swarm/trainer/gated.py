"""The exchanges in which every trainer takes the outer step: pulse, pulse-fp32 and dense."""

import logging
from collections.abc import Mapping
from typing import BinaryIO

from torch import Tensor

from pulse_swarm.errors import PulseError
from pulse_swarm.loco import ErrorBuffer
from pulse_swarm.loco.error_buffer import ContributionReport
from pulse_swarm.net.interfaces import Averager
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.sync.checkpoint import read_checkpoint, write_safetensors
from pulse_swarm.trainer.interfaces import Steps
from pulse_swarm.trainer.stop_record import Parked, StopRecord
from pulse_swarm.verifier.outer_state import round_settings
from pulse_swarm.verifier.verifier import Verifier

log = logging.getLogger(__name__)


class GatedExchange:
    """Each round starts from the shared weights, and what the gate holds back stays in an error buffer."""

    overlaps = is_stale = False

    def __init__(self, averager: Averager, verifier: Verifier, steps: Steps) -> None:
        self._store, self._steps = averager.store, steps
        self._chain, self._verifier, self.state = averager.history.chain, verifier, verifier.state
        self.errors = ErrorBuffer(self.state.replica)
        self.most_steps = self._chain.run.spec.settings.inner_steps

    @property
    def round(self) -> int:
        return self.state.round

    @property
    def digest(self) -> bytes:
        return self.state.replica.digest

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return self.state.replica.theta

    def version_weights(self, round: int, digest: bytes) -> Mapping[str, Tensor] | None:
        return self.state.version_weights(round, digest)

    def begin_round(self) -> None:
        self._steps.load(self.weights)

    def contribute(self, file: BinaryIO, round: int, steps: int, fresh: bool) -> ContributionReport:
        local = self._steps.weights if fresh else None
        return self.errors.contribute(file, round, steps, round_settings(self._chain, round), local)

    def keep(self) -> None:
        self.errors.absorb(self._steps.weights)

    def settle(self, payload: Ref, counted: bool) -> None:
        try:
            if not counted and self._store.verify(payload):
                self.errors.refund(self._store.path(payload))
        except (PulseError, OSError) as error:
            log.warning("%s", error)

    def drop(self) -> None:
        self.errors.zero()

    async def fetch(self) -> None:
        """Nothing runs beside the download, so it is left to `advance`."""

    async def advance(self) -> Version | None:
        return await self._verifier.advance()

    def save(self, optimizer: Ref, carried: int, offer: Offer | None, fresh: int) -> StopRecord:
        state, store = self.state, self._store
        return Parked(
            round=state.round,
            state=store.add(state.replica.save)[0],
            sealed_round=state.sealed_round,
            sealed=store.add(lambda file: write_safetensors(file, state.sealed))[0],
            error=store.add(self.errors.save)[0],
            optimizer=optimizer,
            carried=carried,
            offer=offer,
        )

    def resume(self, record: StopRecord) -> None:
        assert isinstance(record, Parked)
        path = self._store.path
        sealed = read_checkpoint(path(record.sealed))
        self.state.resume(record.round, path(record.state), record.sealed_round, sealed)
        self.errors.restore(path(record.error))
