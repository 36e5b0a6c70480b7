"""`--report-to`: metrics by round, for TensorBoard and for Weights & Biases."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pulse_swarm.errors import PulseError

log = logging.getLogger(__name__)

Track = Callable[[int, Mapping[str, float]], None]


@contextmanager
def _tensorboard(folder: Path, run: str, name: str, whole: bool) -> Iterator[Track]:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(str(folder / run / name), purge_step=0 if whole else None, flush_secs=10)

    def track(round: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, round)

    with writer:
        yield track


@contextmanager
def _wandb(folder: Path, run: str, name: str, _: bool) -> Iterator[Track]:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    import wandb

    # Its metadata has the command line, and so the join code.
    private = wandb.Settings(
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_disable_stats=True,
        x_save_requirements=False,
        disable_git=True,
        save_code=False,
        console="off",
        silent=True,
    )
    project = os.environ.get("WANDB_PROJECT", "pulse-swarm")
    kept = wandb.init(project=project, group=run, name=name, dir=folder, mode="offline", settings=private)
    try:
        kept.define_metric("*", step_metric="round")  # its own steps only go forward, and a score comes late
        log.info("to upload the metrics: wandb sync %s", Path(kept.dir).parent)
        yield lambda round, values: kept.log({"round": round, **values})
    finally:
        kept.finish()


_KINDS = {"tensorboard": _tensorboard, "wandb": _wandb}


def flattened(values: Mapping[str, Any]) -> dict[str, float]:
    """The known numbers, with names such as rewards/exact for those of an inner mapping."""
    flat: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}/{inner}": number for inner, number in value.items()}
        elif isinstance(value, int | float):
            flat[key] = value
    return flat


@dataclass(frozen=True)
class Trackers:
    kinds: Sequence[str] = ()
    folder: Path = Path("reports")

    def check(self) -> None:
        """Fail before the join, and not after it."""
        for kind in self.kinds:
            if kind not in _KINDS:
                raise PulseError(f"--report-to cannot be {kind[:80]!r}; give {' or '.join(_KINDS)}")
            if not find_spec(kind):
                raise PulseError(
                    f"--report-to {kind} needs that package; install the {kind} extra, as "
                    f"`scripts/setup {kind}` does"
                )
        if self.kinds:
            self.folder.mkdir(parents=True, exist_ok=True)
            if not os.access(self.folder, os.W_OK):  # wandb would quietly write elsewhere
                raise PulseError(f"cannot write to {self.folder}; choose another --report-dir")

    @contextmanager
    def opened(self, run: bytes, name: str, whole: bool = False) -> Iterator[Track]:
        """`whole` says that all rounds will be told again from the first. A tracker that fails stops no peer."""
        with ExitStack() as stack:
            live = {
                kind: stack.enter_context(_KINDS[kind](self.folder, run.hex()[:12], name, whole))
                for kind in dict.fromkeys(self.kinds)
            }

            def track(round: int, values: Mapping[str, float]) -> None:
                for kind in list(live):
                    try:
                        live[kind](round, values)
                    except Exception as error:
                        del live[kind]
                        log.warning("no more metrics go to %s: %s", kind, error)

            yield track
