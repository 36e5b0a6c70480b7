"""A trainer on each of several devices. Each is a peer of its own, in a process and a home of its own."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from pulse_peers.client.exits import START_AGAIN
from pulse_peers.trainer import peer
from pulse_peers.trainer.peer import TrainerOptions
from pulse_swarm.errors import PulseError
from pulse_swarm.node import process
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.storage.home import Home

log = logging.getLogger(__name__)

# Neither torch nor a thread has started in this process, so it is safe to fork.
_CONTEXT = multiprocessing.get_context("fork")
RESTARTS = 3  # of each trainer, if it had got as far as training


def train_on_each(config: PeerConfig, choices: TrainerOptions, devices: list[str]) -> None:
    """They start in turn, so each finds the model fetched, and sees what memory the others have left."""
    process.start_logging()
    running: dict[int, BaseProcess] = {}
    restarts, failed, stopping = [RESTARTS] * len(devices), list[str](), threading.Event()

    def pass_on(number: int, _: object) -> None:
        stopping.set()
        for trainer in running.values():
            if trainer.pid and trainer.is_alive():
                os.kill(trainer.pid, number)

    def start(index: int, sharers: int) -> bool:
        loaded = _CONTEXT.Event()
        own = replace(choices, device=devices[index], sharers=sharers, when_loaded=loaded.set)
        trainer = running[index] = _CONTEXT.Process(target=_train, args=(config, own, index, len(devices)))
        trainer.start()
        while trainer.is_alive() and not loaded.wait(0.1):
            pass
        restarts[index] *= loaded.is_set()
        return loaded.is_set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    for index in range(len(devices)):
        # What stopped the first would stop them all.
        if not (start(index, len(devices) - index) or index) or stopping.is_set():
            break
    while running:
        sentinels: dict[object, int] = {trainer.sentinel: index for index, trainer in running.items()}
        index = sentinels[wait([trainer.sentinel for trainer in running.values()])[0]]
        (ended := running.pop(index)).join()
        if ended.exitcode == START_AGAIN:
            if not stopping.is_set():
                start(index, len(devices) - len(running))
        elif ended.exitcode:
            log.warning("the trainer on %s has ended with status %d", devices[index], ended.exitcode)
            if restarts[index] and not stopping.is_set():
                restarts[index] -= 1
                start(index, 1)
            else:
                failed.append(devices[index])
    if failed:
        raise PulseError(f"the trainer on {' and '.join(failed)} failed; its last lines above give the cause")


def _train(config: PeerConfig, choices: TrainerOptions, index: int, count: int) -> None:
    # Otherwise a Ctrl-C would come twice, from the terminal and from the parent, and the second quits without saving.
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    label = str(choices.device).replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s {label}: %(message)s", datefmt="%H:%M:%S", force=True)
    try:
        if peer.run(_own_config(config, index, count), choices):
            sys.exit(START_AGAIN)
    except (PulseError, OSError) as error:
        sys.exit(f"error: {choices.device}: {error}")


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _own_config(config: PeerConfig, index: int, count: int) -> PeerConfig:
    """The first trainer gets the home, ports and files that the user named. All share the upload and disk caps."""
    given = config.options
    options = replace(
        given,
        max_upload=given.max_upload and given.max_upload / count,
        max_disk=given.max_disk and given.max_disk // count,
    )
    if not index:
        return replace(config, options=options)
    assert config.home
    home = config.home / f"trainer-{index + 1}"
    _share_payloads(config.home, home)
    options = replace(options, listen=None if given.listen is None else (), announce=(), upnp=False)
    config.metrics.renumber(index + 1)
    return replace(config, home=home, options=options)


def _share_payloads(source: Path, target: Path) -> None:
    """Whole payloads never change, so a hard link stands for a download. The hub's cache is shared anyway."""
    with Home(target).locked():
        folder = Home(target).payloads
        folder.mkdir(exist_ok=True)
        for payload in Home(source).payloads.iterdir():
            if not payload.suffix:
                with suppress(OSError):  # it is there already, or has just been pruned
                    os.link(payload, folder / payload.name)
