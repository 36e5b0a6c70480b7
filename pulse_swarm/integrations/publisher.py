"""Publisher: one trainer sends its weights to a run's inference peers."""

from collections import deque
from contextlib import nullcontext
from types import TracebackType
from typing import Any, Self

from torch import nn

from pulse_swarm.errors import PulseError
from pulse_swarm.integrations.background import Background, PathLike, before_exit, config_for
from pulse_swarm.integrations.binding import CurrentWeights, like, require_runs_adapter, shapes_of
from pulse_swarm.integrations.patch_rounds import Publishing
from pulse_swarm.integrations.ranks import Ranks
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.process import compute

CLOSE_SECONDS = 300.0


class Publisher:
    """Publishes the BF16 rounding of a module's parameters, in a run founded with `--exchange publish`.

    Making one joins the run. It only ever reads the module. `join` is a join code or a file that holds one;
    `home`, `listen` and `max_upload` are the command line's options of those names. With `merge_lora`, a PEFT model
    publishes to a run on the whole model, though BF16 then rounds the adapter's smaller changes away.

    In a torch.distributed job every rank makes one and calls it alike, and rank 0 is the peer. If the module is
    not sharded, rank 0 may also do so alone.
    """

    def __init__(
        self,
        module: nn.Module,
        join: PathLike,
        *,
        home: PathLike | None = None,
        listen: str | None = None,
        max_upload: str | None = None,
        merge_lora: bool = False,
    ) -> None:
        self._module, self._ranks, self._merging = module, Ranks("Publisher"), merge_lora
        self._joined = self._closed = False
        self._background = Background(self._run)

        def start() -> dict[str, list[int]]:
            self._config = config_for(join, home, "publisher", listen, max_upload)
            self._background.start(lambda: self._joined)
            return self._shapes

        try:
            self._like = like(self._ranks.from_leader("Publisher", start))
            CurrentWeights(module, self._like, self._merging)  # a module that does not fit fails now
        except BaseException:
            self._leave()
            raise
        before_exit(self.close)

    async def _run(self) -> None:
        async with self._config.join("trainer") as swarm:
            if swarm.run.spec.exchange.has_outer_step:
                raise PulseError("this run averages its trainers' steps; found one with --exchange publish")
            await swarm.require_sync()
            if swarm.chain.ended:
                raise PulseError("this run has ended; extend it with `pulse-swarm amend --rounds`")
            base = await fetch_base_model(swarm)
            self._shapes = shapes_of(base.weights())
            await require_runs_adapter(self._module, swarm, base)
            self._swarm, averager = swarm, SparseAverager(swarm)
            self._publishing = await compute(
                Publishing, swarm, base, self._config.metrics, self._background.notify
            )
            self._joined = True
            self._background.notify()
            await self._publishing.run(averager)

    def publish(self) -> None:
        """Copy the parameters and return; the rest happens in the background.

        Weights that are still waiting their turn are replaced, so a slow link skips versions.
        """
        if self._closed:
            self._background.check()
            raise PulseError("this publisher is closed")
        self._ranks.from_leader("publish", self._require_running)
        weights = CurrentWeights(self._module, self._like, self._merging)
        with self._ranks.together("publish") if weights.is_sharded else nullcontext():
            if self._ranks.leads:
                self._publishing.stage(weights)
                self._background.soon(self._swarm.changed.fire)
            elif weights.is_sharded:
                deque(weights.values(), maxlen=0)  # this rank's part in gathering each

    def _require_running(self) -> None:
        self._background.check()
        if self._background.done:
            raise PulseError("the run has ended")

    def flush(self, timeout: float | None = None) -> int:
        """Wait until the weights last published are sealed, and return their round."""
        return self._ranks.from_leader("flush", lambda: self._flush(timeout))

    def _flush(self, timeout: float | None) -> int:
        publishing = self._publishing
        if publishing.is_torn:
            raise PulseError("the last `publish` did not finish; publish again")
        if not self._background.wait(lambda: publishing.published >= publishing.staged, timeout):
            cause = "the run has ended" if self._background.done else self._swarm.heartbeats.paused.text
            raise PulseError(f"the newest weights are not sealed: {cause or 'they are still on their way'}")
        return publishing.round

    def close(self) -> None:
        """Flush, for five minutes at most, and leave the run. A program that exits does this by itself."""
        if not self._closed:
            self._closed = True
            try:
                if self._ranks.leads and not self._publishing.is_torn:  # `publish` has raised that
                    self._flush(CLOSE_SECONDS)
            finally:
                self._leave()

    def _leave(self) -> None:
        self._closed = True
        self._background.stop()
        self._ranks.leave()

    def callback(self) -> Any:
        """A transformers TrainerCallback, for TRL too, that publishes after each step and flushes at the end."""
        from pulse_swarm.integrations.callback import AfterEachStep

        return AfterEachStep(self._module, self.publish, lambda: self.flush(CLOSE_SECONDS))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if error is None:
            self.close()
        else:
            self._leave()
