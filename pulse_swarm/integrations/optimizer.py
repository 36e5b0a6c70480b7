"""SwarmOptimizer: any torch training loop as a trainer of a run."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, Self, get_args

import torch
from torch import Tensor, nn

from pulse_swarm.errors import PulseError
from pulse_swarm.integrations.background import Background, PathLike, before_exit, config_for
from pulse_swarm.integrations.binding import bind, like, require_runs_adapter, shapes_of
from pulse_swarm.integrations.masters import Masters
from pulse_swarm.integrations.ranks import Ranks
from pulse_swarm.integrations.turns import Turns
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.memory import Place, Room, place_own_loop
from pulse_swarm.node.process import compute
from pulse_swarm.trainer.building import build_trainer
from pulse_swarm.trainer.lifecycle import LAST_SEAL_SECONDS, take_part
from pulse_swarm.trainer.stop_record import parked_payloads


class SwarmOptimizer(torch.optim.Optimizer):
    """Wraps `optimizer`, whose steps become a trainer's local steps. Use the wrapper from then on.

    Making one joins the run and sets the module's parameters to the run's. At the end of each round, `step`
    waits for the other trainers and sets them again. `join` is a join code or a file that holds one; `home`,
    `listen` and `max_upload` are the command line's options of those names. `outer_state` is where the exchange
    keeps its state; "device" falls back to "host" and then "disk" if there is no room.

    In a torch.distributed job every rank makes one and calls it alike, and the job is one trainer.
    """

    # Otherwise a fused inner optimizer's True would show through, and GradScaler would not unscale gradients.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer,
        join: PathLike,
        *,
        home: PathLike | None = None,
        listen: str | None = None,
        max_upload: str | None = None,
        outer_state: Place = "device",
    ) -> None:
        if outer_state not in get_args(Place):
            raise PulseError(f"outer_state is {outer_state!r}; use 'device', 'host' or 'disk'")
        # Optimizer.__init__ is not called: groups, state and hooks are the wrapped optimizer's own.
        self._inner, self._module, self._place = optimizer, module, outer_state
        self._factor = 1.0  # on the rate, in a run whose rate follows the crowd
        self._joined = self._ended = self._run_over = self._closed = False
        self._turns_used = self._round = 0
        self._reward: float | None = None  # the loop's latest, if it tells us
        self._background, self._ranks = Background(self._run), Ranks("SwarmOptimizer")

        def start() -> dict[str, list[int]]:
            self._config = config_for(join, home, "trainer", listen, max_upload)
            self._background.start(lambda: self._joined)
            return shapes_of(self._masters.weights)

        try:
            shapes = self._ranks.from_leader("SwarmOptimizer", start)
            if not self._ranks.leads:
                self._bind(like(shapes))
            self._await_turn()
        except BaseException:
            self.close()
            raise
        self._masters.take_over()
        before_exit(self.close)

    def _bind(self, run: Mapping[str, Tensor]) -> None:
        self._masters = Masters(bind(self._module, run), self._inner, self._ranks)

    async def _run(self) -> None:
        metrics, notify = self._config.metrics, self._background.notify
        async with self._config.join("trainer") as swarm:
            swarm.store.in_use.append(lambda: parked_payloads(swarm.home))
            if not swarm.run.spec.exchange.has_outer_step:
                raise PulseError("one trainer publishes this run's weights; that takes a Publisher")
            base = await fetch_base_model(swarm)
            await compute(self._bind, base.weights())
            await require_runs_adapter(self._module, swarm, base)
            devices = [weight.device for weight in self._masters.weights.values()]
            device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
            self._turns = Turns(self._masters, notify)
            spec, room = swarm.run.spec, Room.for_peer(swarm, "trainer", device)
            place = place_own_loop(spec.model.parameters, spec.exchange, room, self._place)
            self._trainer = await build_trainer(swarm, base, self._turns, device, place, metrics)
            await swarm.sync(5)
            self._swarm = swarm
            swarm.changed.listeners.append(notify)
            self._joined = True
            notify()
            await take_part(swarm, self._trainer, self._end)

    def _end(self) -> None:
        self._turns.load(self._trainer.exchange.weights)
        self._run_over = True
        self._background.notify()

    def _await_turn(self) -> None:
        """Do what the peer asks of the ranks, until the weights are the loop's again."""
        while True:
            task, self._round, self._ended, self._factor = self._ranks.from_leader("step", self._next_task)
            if task != "gather":
                break
            self._masters.gather()
            self._hand_back()
        if task == "spread":
            self._masters.spread()

    def _next_task(self) -> tuple[str, int, bool, float]:
        turns = self._turns
        self._background.wait(lambda: turns.grants > self._turns_used or self._run_over)
        if turns.task == "gather" and turns.grants > self._turns_used:
            return "gather", self._round, False, self._factor
        touched, turns.touched = turns.touched, False
        return (
            "spread" if touched else "step",
            self._trainer.exchange.round,
            self._run_over,
            self._trainer.rate_scale.factor,
        )

    def _hand_back(self) -> None:
        if self._ranks.leads:
            self._turns_used = self._turns.grants
            self._background.soon(partial(self._turns.hand_back, self._reward))

    @property
    def round(self) -> int:
        """The last round that the module's weights include."""
        return self._round

    @property
    def ended(self) -> bool:
        """Whether the run is over. The module then holds its final weights."""
        return self._ended

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if self._closed or not self._ranks.many:  # else every rank hears of a failure, after the step
            self._background.check()
        if self.ended or self._closed:
            raise PulseError(
                "the run has ended; stop at `ended`" if self.ended else "this optimizer is closed"
            )
        masters = self._masters
        masters.require_unmoved(self._module)

        def evaluate() -> Any:
            assert closure
            masters.write_back()
            loss = closure()
            masters.read_gradients()
            return loss

        masters.read_gradients()
        with _scaled(self._inner, self._factor):
            loss = self._inner.step(evaluate) if closure else self._inner.step()
        masters.write_back()
        masters.synchronize()
        self._hand_back()
        try:
            self._await_turn()
        except BaseException:
            self.close()  # or, after Ctrl-C, the peer would write to weights that the program is saving
            raise
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._inner.zero_grad(set_to_none)
        self._masters.zero_gradients(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._inner.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        raise PulseError("a run's parameters are fixed; add every group before wrapping the optimizer")

    def close(self) -> None:
        """Leave the run, and keep what is not sent yet in the home. A program that exits does this by itself."""
        was_open, self._closed = not self._closed, True
        try:
            if self._run_over and was_open:
                # Only a voter's peer does not end by itself. Either wait raises what the peer found at the end.
                if self._swarm.voting.is_voter:
                    self._background.wait(lambda: self._swarm.chain.seal, LAST_SEAL_SECONDS)
                else:
                    self._background.wait(lambda: False)
        finally:
            if self._joined:
                self._background.soon(self._turns.forget_ungathered)
            self._background.stop()
            self._ranks.leave()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self._inner, name)


@contextmanager
def _scaled(optimizer: torch.optim.Optimizer, factor: float) -> Iterator[None]:
    """Follow the crowd for one step. The loop's schedulers see only its own rates."""
    rates = [
        (group, group["lr"])
        for group in optimizer.param_groups
        if factor != 1 and group.get("lr") is not None
    ]
    for group, rate in rates:
        group["lr"] = rate * factor
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate
