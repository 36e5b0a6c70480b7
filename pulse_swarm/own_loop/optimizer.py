"""SwarmOptimizer: any torch training loop as a trainer of a run."""

from collections.abc import Callable
from typing import Any, Self, get_args

import torch
from torch import nn

from pulse_swarm.errors import PulseError
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.memory import Place
from pulse_swarm.node.process import compute
from pulse_swarm.node.trainer.building import build_trainer
from pulse_swarm.node.trainer.stop_record import parked_payloads
from pulse_swarm.node.trainer.taking_part import LAST_SEAL_SECONDS, take_part
from pulse_swarm.own_loop.background import Background, PathLike, before_exit, config_for
from pulse_swarm.own_loop.binding import bind
from pulse_swarm.own_loop.masters import Masters
from pulse_swarm.own_loop.turns import Turns


class SwarmOptimizer(torch.optim.Optimizer):
    """Wraps `optimizer`, whose steps become a trainer's local steps. Use the wrapper from then on.

    Making one joins the run and sets the module's parameters to the run's. At the end of each round, `step`
    waits for the other trainers and sets them again. `join` is a join code or a file that holds one; `home`,
    `listen`, `max_upload` and `outer_state` are the command line's options of those names.
    """

    # Else GradScaler would find a fused optimizer's True, and leave its scale here, where nothing reads it.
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
        self._config = config_for(join, home, "trainer", listen, max_upload)
        self._joined = self._ended = False
        self._turns_used = 0
        self._background = Background(self._run)
        self._background.start(lambda: self._joined and self._has_turn())
        self._masters.take_over()
        before_exit(self.close)

    async def _run(self) -> None:
        metrics, notify = self._config.metrics, self._background.notify
        async with self._config.join("trainer") as swarm:
            swarm.archive.pins.append(lambda: parked_payloads(swarm.home, swarm.run.spec))
            if swarm.run.spec.settings.exchange == "publish":
                raise PulseError("one trainer publishes this run's weights; that takes a Publisher")
            base = await fetch_base_model(swarm)
            self._masters = await compute(Masters, bind(self._module, base.weights()), self._inner)
            devices = [weight.device for weight in self._masters.weights.values()]
            device = next((device for device in devices if device.type == "cuda"), torch.device("cpu"))
            self._turns = Turns(self._masters, notify)
            self._trainer = await build_trainer(swarm, base, self._turns, device, self._place, metrics)
            await swarm.sync(5)
            self._swarm = swarm
            swarm.changed.listeners.append(notify)
            self._joined = True
            await take_part(swarm, self._trainer, self._end)

    def _end(self) -> None:
        self._masters.load(self._trainer.exchange.weights)
        self._ended = True
        self._background.notify()

    def _has_turn(self) -> bool:
        return self._turns.grants > self._turns_used or self._ended

    @property
    def round(self) -> int:
        """The last round that the module's weights include."""
        return self._trainer.exchange.round

    @property
    def ended(self) -> bool:
        """Whether the run is over. The module then holds its final weights."""
        return self._ended

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        self._background.check()
        if self.ended or self._background.done:
            raise PulseError(
                "the run has ended; stop at `ended`" if self.ended else "this optimizer is closed"
            )
        masters = self._masters
        masters.require_unmoved()

        def evaluate() -> Any:
            assert closure
            masters.write_back()
            loss = closure()
            masters.read_gradients()
            return loss

        masters.read_gradients()
        loss = self._inner.step(evaluate) if closure else self._inner.step()
        masters.write_back()
        masters.synchronize()
        self._turns_used = self._turns.grants
        self._background.soon(self._turns.hand_back)
        try:
            self._background.wait(self._has_turn)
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
        try:
            if self.ended and not self._background.done:
                # Only a voter's peer does not give up on the seal by itself.
                seconds = LAST_SEAL_SECONDS if self._swarm.voting.is_voter else None
                self._background.wait(lambda: self._swarm.chain.seal, seconds)
        finally:
            self._background.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Any:
        if "_inner" not in self.__dict__:
            raise AttributeError(name)
        return getattr(self._inner, name)
