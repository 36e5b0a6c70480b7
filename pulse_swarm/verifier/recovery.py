"""Getting a verifier's state to the newest commit when stepping the next round is not enough.

The outer state is disposable. A peer that lacks it, or whose state differs from a seal, replays the rounds since
the last fresh start. If those are too many, or their contributions are gone, it asks for a new fresh start.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.interfaces import Averager
from pulse_swarm.net.transfer.download import Unavailable
from pulse_swarm.node.lag import Lag
from pulse_swarm.node.process import Worker
from pulse_swarm.protocol.chain import FreshStart
from pulse_swarm.storage.catch_up import cost, digest_at, replayable
from pulse_swarm.verifier.outer_state import Diverged, Interrupted, OuterState

log = logging.getLogger(__name__)

LONGEST_REPLAY = 16  # rounds, by a peer that the run waits for
POLL_SECONDS = 0.05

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
        worker: Worker,
        announce_lag: Callable[[], None],
        report: Callable[[int, int, int], None],
    ) -> None:
        self._averager, self._state, self._announce_lag, self._report = averager, state, announce_lag, report
        self._history, self._chain, self._store = averager.history, averager.history.chain, averager.store
        self._worker = worker
        self._diverged_at: int | None = None
        self._given_up: FreshStart | None = None  # from which a replay does not lead to the seals
        self._disputes = (
            0,
            0,
        )  # the sealed round at which a lack of seals last made us start over, and how often
        self._stuck = Notice("catching up again")

    async def catch_up(self, replay: Replay, rebuild: bool) -> None:
        lag = Lag()
        if self._is_in_dispute():
            log.warning("no round has been sealed since %d; rebuilding our state", self._chain.sealed_round)
            await self._worker(self._state.start_over)
        while self._is_behind():
            try:
                await retry(partial(self._attempt, replay), Unavailable, OSError, on_error=self._stalled)
                lag.note(self._chain.round - self._state.round)
            except Diverged as error:
                if not rebuild:
                    raise
                await self._start_over(error)
            except Interrupted as error:
                await self._start_over(error)
        self._averager.ask_for_restart(False)

    def _is_behind(self) -> bool:
        return self._state.round < self._chain.round and not self._chain.slices

    async def _attempt(self, replay: Replay) -> None:
        chain, state = self._chain, self._state
        if not self._is_behind():
            return
        if chain.round > state.round + 1:
            self._announce_lag()
        await self._take_over()
        if not self._can_replay():
            await self._await_fresh_start()
            return
        if not state.is_current:
            await self._start(chain.fresh)
        await replay()
        self._note_trouble(None)

    def _note_trouble(self, text: str | None) -> None:
        self._stuck.set(text)
        self._averager.report_trouble(text)

    def _stalled(self, error: Exception) -> None:
        self._note_trouble(f"cannot get past round {self._state.round} yet: {error}")
        if isinstance(error, Unavailable) and self._state.is_current:
            self._averager.ask_for_restart(True)

    def _holds_contributions(self, after: int, last: int) -> bool:
        commits = map(self._history.commit, range(after + 1, last + 1))
        return not any(cost([entry.payload for entry in commit.entries], self._store) for commit in commits)

    async def _take_over(self) -> None:
        """A log of an earlier codec may name a snapshot, from which the run goes on with its momentum."""
        chain, state, snapshot = self._chain, self._state, self._chain.snapshot
        if not (snapshot and snapshot.round > state.round and chain.fresh != self._given_up):
            return
        if not (chain.taking_over or self._store.holds(snapshot.state)):
            return
        if state.is_current and self._holds_contributions(state.round, snapshot.round):
            return
        log.info("starting from the snapshot of round %d", snapshot.round)
        version = self._history.version(snapshot.round)
        assert version
        try:
            await self._averager.fetch(snapshot.state, f"the snapshot of round {snapshot.round}")
            await self._worker(state.restore, self._store.path(snapshot.state), version, chain.fresh.round)
        except PulseError as error:
            log.warning("the snapshot is of no use: %s", error)
            self._given_up = chain.fresh

    def _can_replay(self) -> bool:
        chain, state, kept = self._chain, self._state, replayable(self._history)
        after = state.round if state.is_current else chain.fresh.after
        if chain.fresh == self._given_up:
            return False
        waited_for = chain.run.spec.exchange.needs_verifiers and self._averager.is_attester()
        if waited_for and chain.sealed_round - after > LONGEST_REPLAY and not chain.taking_over:
            return False
        return not kept or self._holds_contributions(after, kept[0][0] - 1)

    async def _start(self, fresh: FreshStart) -> None:
        state, version = self._state, self._history.version(fresh.weights) if fresh.weights else None
        plan = None
        if not state.holds(fresh.weights, digest_at(self._history, fresh.weights)):
            plan = await self._averager.fetch_version(fresh.weights)
        is_rollback = version and fresh.round == self._chain.rolled_back
        log.info(
            "starting %s round %d", "from the rollback of" if is_rollback else "afresh from", fresh.weights
        )
        await self._worker(state.start_afresh, fresh, version, plan)
        self._averager.ask_for_restart(False)
        if version and is_rollback:
            self._report(0, 0, version.patch.size)

    async def _await_fresh_start(self) -> None:
        chain, fresh = self._chain, self._chain.fresh
        log.info("the outer state cannot be rebuilt from the log; waiting for a round that starts it afresh")
        self._announce_lag()
        while chain.fresh == fresh:
            if chain.ended and chain.seal:  # only the last weights are of any use
                last = chain.round
                await self._start(replace(fresh, round=-1, weights=last, after=last, scattered=False))
                self._state.origin = None
                return
            self._averager.ask_for_restart(True)
            await asyncio.sleep(POLL_SECONDS)

    def _is_in_dispute(self) -> bool:
        """Whether rounds have gone unsealed for so long that the attesters must have different states.

        With no seal to tell them who is wrong, each rebuilds its state. They may only be slow, so each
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
        """Reset the state, so that the log is replayed. A round that fails twice is not tried again."""
        round, before, self._diverged_at = self._state.round, self._diverged_at, self._state.round
        sealed = self._state.sealed_round
        await self._worker(self._state.start_over)  # first, since a caller may try again
        if before != round:
            log.warning("our state at round %d differs from the sealed one; resynchronising", round)
            return
        self._given_up = self._chain.fresh
        if isinstance(error, Interrupted):
            raise PulseError(f"round {round + 1} was cut short twice over: {error.__cause__}")
        text = (
            f"round {round} comes out unlike its sealed version twice over. If others say so too, the seal is "
            f"wrong, and the organiser has to run `pulse-swarm amend --rollback {sealed}`; if not, try another --device"
        )
        if self._chain.ended:
            raise PulseError(text)
        self._note_trouble(text)
