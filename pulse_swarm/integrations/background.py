"""A peer on a thread of its own, for a program that is not built on asyncio."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pulse_swarm.node.config import PeerConfig, peer_config, read_join_to_look
from pulse_swarm.node.flags import network_options
from pulse_swarm.telemetry.metrics import Metrics

PathLike = str | os.PathLike[str]


def config_for(
    join: PathLike, home: PathLike | None, name: str, listen: str | None, max_upload: str | None
) -> PeerConfig:
    options = network_options([listen] if listen else None, None, False, max_upload, None)
    config = peer_config(os.fspath(join), None if home is None else Path(home), name, options, Metrics())
    if config.code.invite and config.code.invite.grant == "inference":
        # As is a publish run's join.txt. The owner's own program needs no other code.
        return replace(config, code=read_join_to_look(os.fspath(join), "trainer"))
    return config


class Background:
    """Runs a peer until it returns, fails or is stopped. Its failure is raised in whichever thread waits."""

    def __init__(self, main: Callable[[], Coroutine[Any, Any, object]]) -> None:
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        self.done = False
        self._stopping = False  # `task.cancelling()` would also count a timeout that is running out
        self._loop = asyncio.new_event_loop()
        self._main = main
        self._task: asyncio.Task[object] | None = None
        self._thread = threading.Thread(target=self._run, name="pulse-swarm", daemon=True)

    def start(self, ready: Callable[[], object]) -> None:
        self._thread.start()
        try:
            self.wait(ready)
        except BaseException:
            self.stop()
            raise

    def _run(self) -> None:
        async def main() -> None:
            self._task = asyncio.current_task()
            await self._main()

        try:
            with suppress(asyncio.CancelledError), asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(main())
        except BaseException as error:
            self._failure = error
        finally:
            self.done = True
            self.notify()

    def notify(self) -> None:
        """Called by the peer after it has changed what `wait` looks at."""
        with self._changed:
            self._changed.notify_all()

    def soon(self, action: Callable[[], object]) -> None:
        """Have the peer's thread do something, unless it has ended."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(action)

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def wait(self, condition: Callable[[], object], seconds: float | None = None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.done or condition(), seconds)
        self.check()
        return bool(condition())

    def stop(self) -> None:
        def cancel() -> None:
            if self._task is None:
                self._loop.call_soon(cancel)
            elif not self._stopping:
                self._stopping = True
                self._task.cancel()

        if self._thread.ident is None:  # as on a rank that is not the peer
            self._loop.close()
            return
        self.soon(cancel)
        self._thread.join()


def before_exit(close: Callable[[], object]) -> None:
    """`atexit` comes too late, when thread pools take no more work; this is the hook that they use."""
    method = weakref.WeakMethod(close)
    getattr(threading, "_register_atexit", lambda _: None)(lambda: (alive := method()) and alive())
