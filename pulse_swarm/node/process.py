"""The life of a peer's process: logging, signals, and heavy work off the network's thread."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

TIED_TO_STDIN = "PULSE_SWARM_TIED_TO_STDIN"  # set by a parent whose death, even by SIGKILL, should end us
log = logging.getLogger(__name__)


def start_logging() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    for package in ("pulse_swarm", "pulse_peers"):
        logging.getLogger(package).setLevel(logging.INFO)


def run(main: Coroutine[Any, Any, T]) -> T | None:
    """Run a peer. SIGINT or SIGTERM cancels it so that it leaves cleanly; a second one ends it at once."""
    start_logging()
    if os.environ.pop(TIED_TO_STDIN, None):
        threading.Thread(target=_exit_at_end_of_input, daemon=True).start()

    async def supervised() -> T | None:
        task = asyncio.create_task(main)
        asked = False  # not `task.cancelling()`, which also counts a timeout that is just running out

        def stop() -> None:
            nonlocal asked
            if asked:
                os._exit(130)
            asked = True
            log.info("stopping; a second Ctrl-C quits at once")
            task.cancel()

        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop)
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    return asyncio.run(supervised())


def completed(main: Coroutine[Any, Any, T]) -> T:
    """Run a command that has a result, and so has failed if it is stopped."""
    result = run(main)
    if result is None:
        sys.exit(130)
    return result


def _exit_at_end_of_input() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os._exit(1)


class Worker:
    """One thread, on which heavy work is done in turn. Torch keeps a pool of its own for each."""

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    async def __call__(self, work: Callable[..., T], *args: object) -> T:
        """If cancelled, the work still finishes first, so state is never half changed."""
        future = asyncio.get_running_loop().run_in_executor(self._executor, work, *args)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            with contextlib.suppress(Exception):
                await future
            raise


compute = Worker("compute")  # for the peer's own role
outer_step = Worker("outer step")  # for what a seal waits for, where that is a duty beside the role
housekeeping = Worker("housekeeping")  # for what no round waits for
