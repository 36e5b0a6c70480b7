"""The dithered exchange: a trainer sends one contribution, follows the sealed patches, and holds no outer state."""

from collections.abc import Mapping
from typing import BinaryIO

from torch import Tensor

from pulse_swarm.loco import MAX_STEPS_FACTOR, DitheredWeights, RoundSettings
from pulse_swarm.loco.error_buffer import ContributionReport
from pulse_swarm.loco.slices import Slicing
from pulse_swarm.net.interfaces import Averager
from pulse_swarm.node.follower import Follower
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.interfaces import Steps
from pulse_swarm.trainer.stop_record import ParkedDithered, StopRecord
from pulse_swarm.verifier.outer_state import round_settings


class DitheredExchange:
    """The local weights are never reset. What a contribution leaves out stays in them, and patches add to them.

    `follower` moves `held`, whose live weights are those of `steps`.
    """

    overlaps = True

    def __init__(
        self, averager: Averager, held: DitheredWeights, follower: Follower, steps: Steps, metrics: Metrics
    ) -> None:
        self._averager, self._history, self._chain = averager, averager.history, averager.history.chain
        self._held, self._follower, self._steps, self._metrics = held, follower, steps, metrics
        self._floor: int | None = None  # the run's `floor_exponent` when the weights were scattered
        self._scale = RateScale()  # of the next round; the compute thread cannot read the log
        self.most_steps = MAX_STEPS_FACTOR * self._chain.run.spec.settings.inner_steps

    @property
    def round(self) -> int:
        return self._held.round

    @property
    def digest(self) -> bytes:
        return self._held.digest

    @property
    def weights(self) -> Mapping[str, Tensor]:
        return self._held.base

    def version_weights(self, round: int, digest: bytes) -> Mapping[str, Tensor] | None:
        return self._held.at(round, digest)

    @property
    def is_stale(self) -> bool:
        # Steps that were taken at a very different `lr` are not what the owner now wants.
        return self._floor is None or abs(self._floor - self._next_floor) > 1

    @property
    def _next_floor(self) -> int:
        return round_settings(self._chain, self.round + 1).floor_exponent

    def begin_round(self) -> None:
        """The weights go on from where they are."""
        self._held.rescale(self._in_force(self.round + 1))

    def _in_force(self, round: int) -> RoundSettings:
        return round_settings(self._chain, round).at(self._scale)

    def contribute(self, file: BinaryIO, round: int, steps: int, fresh: bool) -> ContributionReport:
        return self._held.contribute(file, round, steps, self._in_force(round))

    def keep(self) -> None:
        """The steps are in the weights, and stay there."""

    def settle(self, payload: Ref, counted: bool) -> None:
        self._held.settle(counted)

    def drop(self) -> None:
        self._steps.load(self.weights)  # which also mends an optimizer that NaN has spoilt
        self._held.scatter(self._in_force(self.round + 1))
        self._floor = self._next_floor

    async def fetch(self) -> None:
        if self._chain.round > self.round:
            await self._follower.fetch_next(self._held.prepare)

    async def advance(self) -> None:
        while self._chain.sealed_round > self.round:
            if self._floor is None or self._chain.round > self.round + 1:  # or rounds would wait for it
                self._averager.announce("catching up", self.round, self.digest)
            self._refund_missed()
            with self._metrics.phase("applying"):
                await self._follower.reach_newest()
            self._report(self.round)
        self._scale = self._history.rate_scale(self.round + 1)

    def _refund_missed(self) -> None:
        """Keep the work in flight where the first seal since has left a slice as it was."""
        later = map(self._history.version, range(self.round + 1, self._chain.sealed_round + 1))
        if (version := next(filter(None, later))).missed:
            slicing = Slicing(self.weights, len(version.slices))
            missed = {*version.missed} & {*range(slicing.count)}
            self._held.refund(number for index in missed for number in slicing.blocks[index])

    def _report(self, round: int) -> None:
        version = self._history.version(round)
        assert version
        self._metrics.write(
            "commit",
            round=round,
            digest=self.digest.hex(),
            contributions=len(self._history.commit(round).entries),
            left_out=None,  # only verifiers screen
            patch_bytes=version.patch.size,
        )

    def save(self, optimizer: Ref, carried: int, offer: Offer | None, fresh: int) -> StopRecord:
        state, _ = self._averager.store.add(self._held.save)
        return ParkedDithered(
            round=self.round,
            state=state,
            optimizer=optimizer,
            carried=carried,
            fresh_steps=fresh,
            offer=offer,
        )

    def resume(self, record: StopRecord) -> None:
        self._held.restore(self._averager.store.path(record.state))
        self._floor = self._next_floor
