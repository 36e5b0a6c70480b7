"""A trainer on each of several devices. Each is a peer of its own, in a process and a home of its own."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from multiprocessing.process import BaseProcess
from pathlib import Path

from pulse_peers.trainer import peer
from pulse_peers.trainer.options import TrainerOptions
from pulse_swarm.errors import PulseError
from pulse_swarm.node import process
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.storage.home import Home

# Neither torch nor a thread has started in this process, so it is safe to fork.
_CONTEXT = multiprocessing.get_context("fork")


def train_on_each(config: PeerConfig, choices: TrainerOptions, devices: list[str]) -> None:
    """They start in turn, so each finds the model fetched, and sees what memory the others have left."""
    process.start_logging()
    trainers: list[BaseProcess] = []
    stopping = threading.Event()

    def pass_on(number: int, _: object) -> None:
        stopping.set()
        for trainer in trainers:
            if trainer.pid and trainer.is_alive():
                os.kill(trainer.pid, number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, pass_on)
    for index, device in enumerate(devices):
        loaded = _CONTEXT.Event()
        seed = None if choices.seed is None else choices.seed + index
        own = replace(choices, device=device, seed=seed, when_loaded=loaded.set)
        trainer = _CONTEXT.Process(target=_train, args=(config, own, index, len(devices)), name=device)
        trainers.append(trainer)
        trainer.start()
        while trainer.is_alive() and not loaded.wait(0.1):
            pass
        if stopping.is_set() or not (index or loaded.is_set()):  # what stopped the first would stop them all
            break
    for started in trainers:
        started.join()
    if failed := [started.name for started in trainers if started.exitcode]:
        raise PulseError(f"the trainer on {' and '.join(failed)} failed; its last lines above give the cause")


def _train(config: PeerConfig, choices: TrainerOptions, index: int, count: int) -> None:
    # Or a Ctrl-C would come twice, from the terminal and from the parent, and the second quits without saving.
    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    label = str(choices.device).replace("%", "%%")
    logging.basicConfig(format=f"%(asctime)s {label}: %(message)s", datefmt="%H:%M:%S", force=True)
    try:
        process.run(peer.train(_own_config(config, index, count), choices))
    except (PulseError, OSError) as error:
        sys.exit(f"error: {choices.device}: {error}")


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _own_config(config: PeerConfig, index: int, count: int) -> PeerConfig:
    """The first has the home, the ports and the files that were named. All share the caps."""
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
