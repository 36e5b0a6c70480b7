"""Joining as a trainer. The run is reached first, since transformers takes long to import."""

import asyncio
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

from pulse_peers.client import homes
from pulse_peers.client.breaks import Breaks
from pulse_peers.client.display import Display
from pulse_peers.client.pausing import RESTING
from pulse_swarm.concurrency import Notice, race, retry
from pulse_swarm.node import process
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.run_task import RunTask, refuse_external, refuse_publishing
from pulse_swarm.rl.arrangement import Arrangement
from pulse_swarm.trainer.stop_record import parked_payloads

if TYPE_CHECKING:
    from pulse_swarm.node.swarm import Swarm

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 0.2, 5.0
ENDED = "waiting in case the run is opened again; Ctrl-C leaves"


@dataclass(frozen=True)
class TrainerOptions:
    """What a volunteer decides about a trainer. None leaves the choice to the trainer."""

    breaks: Breaks
    device: str | None = None
    seed: int | None = None
    max_gpu_memory: int | None = None
    outer_state: Literal["device", "host", "disk"] | None = None
    optimizer: Literal["adamw", "adamw8bit"] | None = None
    rollouts: Literal["any", "local", "remote"] = "any"
    arrangement: Arrangement | None = None
    waits: bool = False  # for a run that cannot be reached or has ended
    remembered: Mapping[str, Any] = field(default_factory=dict)
    sharers: int = 1  # the trainers that share the free memory and disk: this one, and those yet to start
    when_loaded: Callable[[], None] = lambda: None


def run(config: PeerConfig, choices: TrainerOptions, live: bool = False) -> bool:
    """True if the trainer has saved its work for a break, and is to start again in a new process.

    Only the end of a process gives all of a card back, the driver's own share included.
    """
    process.start_logging()
    with (display := Display(config.metrics)).shown(live):
        return bool(process.run(_keep_trying(config, choices, display)))


async def _keep_trying(config: PeerConfig, choices: TrainerOptions, display: Display) -> bool:
    from pulse_swarm.models.downloads import UnreachableError
    from pulse_swarm.net.transfer.download import Unavailable
    from pulse_swarm.node.joining import Unreachable

    async def attempt() -> bool:
        config.metrics.activity.begin("reaching the run")
        async with config.join("trainer") as swarm:
            display.swarm = swarm
            return await _take_part(swarm, config, choices)

    outage = Notice("")
    outages = (Unreachable, Unavailable, UnreachableError) if choices.waits else ()
    return await retry(
        attempt,
        *outages,
        seconds=RETRY_SECONDS,
        on_error=lambda error: outage.set(f"{error}; this trainer keeps trying"),
    )


async def _take_part(swarm: "Swarm", config: PeerConfig, choices: TrainerOptions) -> bool:
    swarm.store.in_use.append(lambda: parked_payloads(swarm.home))
    refuse_publishing(swarm.run.spec, "train")
    refuse_external(swarm.run.spec, "join with the organiser's training script")
    with suppress(OSError):
        homes.remember(swarm.home, choices.remembered)
    await _rest(swarm, config, choices)

    async def train() -> None:
        config.metrics.activity.begin("getting the task")
        tasks = await RunTask.fetch(swarm)
        config.metrics.activity.begin("loading its libraries")
        await process.compute(import_module, "pulse_peers.trainer.lifetime")
        from pulse_peers.trainer import lifetime

        await lifetime.train(swarm, config, tasks, choices)

    async def next_break() -> None:
        while not await asyncio.to_thread(choices.breaks.reason):
            await asyncio.sleep(POLL_SECONDS)
        log.info("pausing; the step under way is finished and saved first")

    training = await race(train(), next_break())
    if not training.cancelled():
        training.result()
    return training.cancelled() or choices.waits


async def _rest(swarm: "Swarm", config: PeerConfig, choices: TrainerOptions) -> None:
    """Wait with no model in memory. The peer still votes, verifies and relays meanwhile, if it is named to."""
    marker, said = swarm.home.path / RESTING, None
    if choices.waits:
        await swarm.sync(5)
    try:
        while reason := await asyncio.to_thread(choices.breaks.reason) or (
            choices.waits and swarm.chain.ended and ENDED
        ):
            if reason != said:
                log.info("%s", said := reason)
                config.metrics.activity.begin(reason)
                swarm.presence.update(state="paused")
                with suppress(OSError):
                    marker.write_text(str(os.getpid()))
                choices.when_loaded()
            await asyncio.sleep(POLL_SECONDS)
    finally:
        marker.unlink(missing_ok=True)
    swarm.presence.update(state="starting")
