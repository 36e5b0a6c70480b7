"""Getting a verifier's state to the newest commit when replaying the next round is not enough.

A peer that is far behind starts from the snapshot, if that takes fewer bytes than the contributions. A peer
whose state differs from a seal starts again from the snapshot or the base model, and replays the log.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.interfaces import Averager
from pulse_swarm.net.transfer.download import Unavailable
from pulse_swarm.node.lag import TOO_SLOW, Lag
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.records import Snapshot
from pulse_swarm.storage.catch_up import ROUNDS_BEHIND, cost
from pulse_swarm.verifier.outer_state import Diverged, Interrupted, OuterState

log = logging.getLogger(__name__)

Replay = Callable[[], Awaitable[None]]


class Recovery:
    """Catches a verifier up with the log, and rebuilds its state when that has diverged.

    A rollback ends a round with no outer step, so `report` is called here for it, with the number of
    contributions, the number left out, and the patch's size.
    """

    def __init__(
        self,
        averager: Averager,
        state: OuterState,
        announce_lag: Callable[[], None],
        report: Callable[[int, int, int], None],
    ) -> None:
        self._averager, self._state, self._announce_lag, self._report = averager, state, announce_lag, report
        self._history, self._chain, self._store = averager.history, averager.history.chain, averager.store
        self._diverged_at: int | None = None
        self._blocked = False  # by a seal that the contributions do not lead to
        self._disputes = (
            0,
            0,
        )  # the sealed round at which a lack of seals last made us start over, and how often
        self._may_replay = True  # after a failed download, replay and the snapshot are tried in turn
        self._under_way = False  # servers keep older rounds for a peer that has begun to catch up
        self._snapshot: Snapshot | None = None  # the newest one when the present attempt began
        self._stuck = Notice("catching up again")

    async def catch_up(self, replay: Replay, rebuild: bool) -> None:
        self._may_replay, self._under_way, lag = True, False, Lag()
        if self._is_in_dispute():
            log.warning("no round has been sealed since %d; rebuilding our state", self._chain.sealed_round)
            await compute(self._state.start_over)
        while self._state.round < self._chain.round:
            try:
                await retry(partial(self._attempt, replay), Unavailable, OSError, on_error=self._stalled)
                lag.note(self._chain.round - self._state.round)
            except Diverged as error:
                if not rebuild:
                    raise
                again = self._diverged_at == self._state.round and not self._chain.ended
                await (self._await_way_past() if again else self._start_over(error))
            except Interrupted as error:
                await self._start_over(error)

    async def _attempt(self, replay: Replay) -> None:
        if self._chain.round > self._state.round + 1:
            self._announce_lag()
        snapshot = self._snapshot = self._chain.snapshot
        if snapshot and snapshot.round > self._state.round and not self._should_replay(snapshot):
            self._under_way = True
            await self._restore(snapshot)
            self._announce_lag()
        await replay()
        self._stuck.set(None)
        self._under_way = True

    def _stalled(self, error: Exception) -> None:
        outrun = isinstance(error, Unavailable) and self._chain.snapshot != self._snapshot and self._under_way
        cause = f"a newer snapshot has replaced what it was fetching; {TOO_SLOW}" if outrun else error
        self._stuck.set(f"cannot get past round {self._state.round} yet: {cause}")
        self._may_replay, self._under_way = not self._may_replay, False

    def _should_replay(self, snapshot: Snapshot) -> bool:
        """Whether the contributions up to the snapshot are still to be had, and take fewer bytes than it does."""
        impossible = self._blocked or self._chain.rolled_back > self._state.round
        if impossible or not self._may_replay or self._store.holds(snapshot.state):
            return False
        total = 0
        for round in range(self._state.round + 1, snapshot.round + 1):
            missing = cost([entry.payload for entry in self._history.commit(round).entries], self._store)
            if missing and not self._under_way and round <= snapshot.round - ROUNDS_BEHIND:
                return False
            total += missing
        return total <= snapshot.state.size

    async def _restore(self, snapshot: Snapshot) -> None:
        is_rollback = snapshot.round == self._chain.rolled_back
        log.info(
            "starting from the %s of round %d", "rollback" if is_rollback else "snapshot", snapshot.round
        )
        await self._averager.fetch(snapshot.state, f"the snapshot of round {snapshot.round}")
        self._blocked = False
        if is_rollback:
            await compute(self._state.roll_back, snapshot)
            self._report(0, 0, snapshot.anchor.size)
        else:
            await compute(self._state.restore, snapshot, self._history.version(snapshot.round))

    def _is_in_dispute(self) -> bool:
        """Whether rounds have gone unsealed for so long that the attesters must have different states.

        With no seal to tell them who is wrong, each replays the log afresh. They may only be slow, so each
        further try waits twice as long.
        """
        chain, sealed = self._chain, self._chain.sealed_round
        tries = self._disputes[1] if self._disputes[0] == sealed else 0
        if not sealed < self._state.round < chain.round or len(chain.attesters) < 2:
            return False
        # An amendment does not wait for a seal, so its commit is no sign that none was coming.
        unsealed = sum(not commit.amendment for commit in self._history.commits(sealed + 1))
        if unsealed < chain.run.spec.exchange.dispute_rounds << tries or not self._averager.is_attester():
            return False
        self._disputes = sealed, tries + 1
        return True

    async def _start_over(self, error: Diverged | Interrupted) -> None:
        """Reset the state, so that the log is replayed. Failing twice at the same round is an error."""
        round, before, self._diverged_at = self._state.round, self._diverged_at, self._state.round
        await compute(self._state.start_over)  # first, since a caller may try again
        if before != round:
            log.warning("our state at round %d differs from the sealed one; resynchronising", round)
        elif isinstance(error, Interrupted):
            raise PulseError(f"round {round + 1} was cut short twice over: {error.__cause__}")
        else:
            raise PulseError(
                f"round {round} comes out unlike its sealed version twice over; "
                "try another --device, and tell the organiser if that does not help"
            )

    async def _await_way_past(self) -> None:
        """Wait at a seal that we cannot reproduce, for a rollback or a snapshot by those who agree with it."""
        self._blocked, round = True, self._state.round
        self._stuck.set(
            f"round {round} comes out unlike its sealed version twice over, so this peer waits. If others "
            f"say so too, the seal is wrong, and the organiser has to run `pulse-swarm amend --rollback "
            f"{self._state.sealed_round}`; if not, try another --device"
        )
        self._announce_lag()
        while not (self._chain.ended or self._chain.snapshot_round > round):
            await asyncio.sleep(0.2)
