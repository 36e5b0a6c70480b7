"""All that a peer reports about its work: to a file, to Prometheus, and to the run in its presence."""

import json
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_swarm.node.listening import Listener
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.presence import MAX_MILLISECONDS, PHASES, Phase, Score, Work
from pulse_swarm.rl.figures.learning import Learning, StepStats

if TYPE_CHECKING:
    from pulse_swarm.loco import StepReport
    from pulse_swarm.net.swarm import Swarm
    from pulse_swarm.node.prometheus import Exporter

log = logging.getLogger(__name__)


class Metrics:
    """A peer's code calls `write`, `start_round`, `phase`, `stepped` and `screened`. Its PeerConfig calls the rest."""

    def __init__(self, name: str = "", path: Path | None = None, prometheus: Listener | None = None) -> None:
        self._name, self._path, self._prometheus = name, path, prometheus
        self._swarm: Swarm | None = None
        self._exporter: Exporter | None = None
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._steps: list[StepStats] = []

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Comes before the join, so that a bad path or a port in use fails at once."""
        if self._path:
            self._path.open("a").close()
        with ExitStack() as stack:
            if self._prometheus:
                from pulse_swarm.node.prometheus import Exporter

                self._exporter = stack.enter_context(Exporter(self._prometheus))
            yield

    def attach(self, swarm: "Swarm") -> None:
        self._swarm = swarm
        swarm.update(name=self._name)
        if self._exporter:
            self._exporter.watch(swarm)

    def start_round(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Count the block's time towards a part of the round."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._seconds[phase] += time.monotonic() - started

    def stepped(self, stats: StepStats) -> None:
        """Count a step towards the next "trained" event. Any thread may call it."""
        self._steps.append(stats)

    def screened(self, round: int, report: "StepReport") -> None:
        """Take the verdicts on a commit's contributions. For the event loop's thread."""
        assert self._swarm
        if scale := report.clipped.get(self._swarm.identity.id):
            log.warning("round %d clipped our contribution to %.2g of its size", round, scale)

    def write(self, event: str, **figures: Any) -> None:
        assert self._swarm
        if event == "trained":
            steps, self._steps = self._steps, []
            figures = asdict(Learning.of(steps)) | figures | {"phase_seconds": dict(self._seconds)}
        self._tell_run(self._swarm, event, figures)
        if self._exporter:
            self._exporter.record(event, figures)
        if self._path:
            peer = peer_name(self._swarm.identity.id)
            line = json.dumps({"version": 1, "event": event, "time": time.time(), "peer": peer, **figures})
            with suppress(OSError), self._path.open("a") as file:
                file.write(line + "\n")

    def _tell_run(self, swarm: "Swarm", event: str, figures: dict[str, Any]) -> None:
        if event == "trained":
            spent = tuple(min(MAX_MILLISECONDS, round(1000 * self._seconds[phase])) for phase in PHASES)
            sent = figures["sent"] if figures["contribution_bytes"] else None
            work = Work(round=figures["round"], steps=figures["steps"], sent=sent, milliseconds=spent)
            swarm.update(work=work)
            if figures["reward"] is not None:
                swarm.update(reward=figures["reward"])
        elif event == "evaluated":
            digest = bytes.fromhex(figures["digest"])
            swarm.update(score=Score(round=figures["round"], digest=digest, accuracy=figures["accuracy"]))
