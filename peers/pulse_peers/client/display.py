"""What a trainer shows of its work: a live view in a terminal, and elsewhere a line whenever it has been quiet."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal
from rich.live import Live
from rich.text import Text

from pulse_swarm.protocol.identity import short_name
from pulse_swarm.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from pulse_swarm.node.swarm import Swarm

log = logging.getLogger(__name__)

QUIET_SECONDS = 20.0


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Display(logging.Handler):
    """It runs on a thread of its own, so it goes on whatever holds the peer up."""

    def __init__(self, metrics: Metrics) -> None:
        super().__init__()
        self._metrics, self._said_at = metrics, time.monotonic()
        self._console: Console | None = None
        self.swarm: Swarm | None = None

    def rows(self) -> dict[str, str]:
        activity, swarm = self._metrics.activity, self.swarm
        rows = {"now": f"{activity.what} ({_duration(time.monotonic() - activity.since)})"}
        if swarm is None:
            return rows
        chain, standing, traffic = swarm.chain, activity.standing, swarm.client.traffic
        if fetching := swarm.transfer.progress:
            rows["now"] += f", {fetching}"
        rows["run"] = f"round {chain.round}" + (f" of {chain.last_round}" if chain.last_round else "")
        if score := standing.score:
            rows["run"] += f", held-out accuracy {score.accuracy:.2f} at round {score.round}"
        if paused := swarm.heartbeats.paused.text:
            rows["run"] += f", but {paused}"
        rows["you"] = (
            f"{self._metrics.name or short_name(swarm.identity.id)}, {activity.steps:,} steps since this start"
        )
        if standing.rank:
            rows["you"] += (
                f", {standing.steps:,} credited in all, rank {standing.rank} of {standing.contributors}"
            )
        rows["traffic"] = f"{decimal(traffic.sent)} sent, {decimal(traffic.received)} received"
        return rows

    def _view(self) -> Text:
        lines = (Text.assemble((f"{label:8}", "dim"), text) for label, text in self.rows().items())
        return Text("\n").join([Text(), *lines])

    def emit(self, record: logging.LogRecord) -> None:
        self._said_at = time.monotonic()
        if self._console:
            self._console.print(Text(self.format(record)), soft_wrap=True)

    @contextmanager
    def shown(self, live: bool) -> Iterator[None]:
        root, over = logging.getLogger(), threading.Event()
        handlers = root.handlers
        try:
            if live:
                self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
                self.setFormatter(handlers[0].formatter)
                root.handlers = [self]
                with Live(
                    console=self._console, get_renderable=self._view, refresh_per_second=2, transient=True
                ):
                    yield
            else:
                root.handlers = [*handlers, self]
                threading.Thread(target=self._keep_saying, args=(over,), daemon=True).start()
                yield
        finally:
            over.set()
            root.handlers = handlers

    def _keep_saying(self, over: threading.Event) -> None:
        while not over.wait(max(0.1, self._said_at + QUIET_SECONDS - time.monotonic())):
            if time.monotonic() >= self._said_at + QUIET_SECONDS:
                log.info("%s", "; ".join(self.rows().values()))


def is_terminal() -> bool:
    return sys.stderr.isatty()
