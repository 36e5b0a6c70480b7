"""A verifier's round: take the outer step on a commit's contributions, code the patch, and attest the result.

The voters seal a round when more than half of its attesters name the same version; see
`pulse_swarm.protocol.attesting` and `pulse_swarm.protocol.sealing`. The arithmetic is `loco.Replica.step`.
"""

import logging
import time

from pulse_swarm.concurrency import retry
from pulse_swarm.loco import StepReport
from pulse_swarm.net.interfaces import Averager
from pulse_swarm.node.process import compute, outer_step
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.records import Commit, Version
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.verifier.outer_state import OuterState
from pulse_swarm.verifier.recovery import Recovery

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0
RETRY_SECONDS = 2.0


class Verifier:
    """`beside` is for a peer whose presence and "commit" events describe another role."""

    def __init__(self, averager: Averager, state: OuterState, metrics: Metrics, beside: bool = False) -> None:
        self._averager, self.state, self._metrics, self._beside = averager, state, metrics, beside
        self._history, self._chain = averager.history, averager.history.chain
        self._worker = outer_step if beside else compute
        self._recovery = Recovery(averager, state, self._worker, self._announce_lag, self._report)
        self._progress = (0, 0.0)  # the round, and the time, at which progress was last logged

    async def verify_commits(self) -> None:
        """Take the outer step of every round that has been committed by now, in order."""
        state, averager, last = self.state, self._averager, self._chain.round
        self._progress = (state.round, time.monotonic())
        while state.is_current and state.round < last and not self._chain.slices:
            commit = self._history.commit(state.round + 1)
            averager.prefetch(self._history.commit(commit.round + 1) if commit.round < last else None)
            with self._metrics.phase("fetching"):
                contributions = await averager.gather(commit)
            with self._metrics.phase("applying"):
                if commit.sealed:  # the seal of the round that we are about to leave
                    state.require(commit.sealed)
                report = await self._worker(state.step, commit, contributions)
                await self._worker(state.make_patch)
            self._report_step(commit, report, last)

    async def advance(self, rebuild: bool = True) -> Version | None:
        """Reach the newest commit, and return its version unless the patch could not be stored.

        If our state turns out to differ from a seal, this rebuilds it, or without `rebuild` raises Diverged.
        """
        await self._recovery.catch_up(self.verify_commits, rebuild)
        if self.state.lacks_patch:
            await self._worker(self.state.make_patch)
        await self._worker(lambda: self.state.replica.digest)  # so that no one hashes on the network's thread
        return self.state.version

    async def attest_newest(self, rebuild: bool = True) -> None:
        """Advance, and tell the voters the result. No round closes without a patch, so this waits for room for it."""
        version = await retry(
            lambda: self.advance(rebuild), until=lambda _: not self.state.lacks_patch, seconds=RETRY_SECONDS
        )
        self._averager.attest(version)

    def _announce_lag(self) -> None:
        if not self._beside:
            self._averager.announce("catching up", self.state.round, self.state.replica.digest)

    def _report_step(self, commit: Commit, report: StepReport, last: int) -> None:
        self._metrics.screened(commit.round, report)
        for peer, reason in report.left_out.items():
            log.warning("round %d leaves out %s: %s", commit.round, short_name(peer), reason[:200])
        scale = self.state.replica.rate_scale
        if scale.guard < self._history.rate_scale(commit.round).guard:
            log.warning("round %d: %s", commit.round, scale.describe_guard())
        version = self.state.version
        self._report(len(commit.entries), len(report.left_out), version.patch.size if version else None)
        (before, then), now = self._progress, time.monotonic()
        if commit.round < last and now - then > PROGRESS_SECONDS:
            left = (now - then) / (commit.round - before) * (self._chain.round - commit.round)
            log.info("catching up: round %d of %d, %.0f s left", commit.round, self._chain.round, left)
            self._progress = (commit.round, now)
            self._announce_lag()

    def _report(self, contributions: int, left_out: int, patch_bytes: int | None) -> None:
        self._metrics.write(
            "verified" if self._beside else "commit",
            round=self.state.round,
            digest=self.state.replica.digest.hex(),
            contributions=contributions,
            left_out=left_out,
            patch_bytes=patch_bytes,
        )
