"""All that a peer reports about its work: to its log, files, Prometheus and trackers, and to the run."""

import json
import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_swarm.concurrency import Notice
from pulse_swarm.listening import Listener
from pulse_swarm.protocol.identity import peer_name, short_name
from pulse_swarm.protocol.presence import MAX_NAME
from pulse_swarm.protocol.reports import PHASES, HeldOutMarks, Phase, Score, Standing
from pulse_swarm.rl.metrics.advice import REMEMBERED_ROUNDS, no_signal
from pulse_swarm.rl.metrics.learning import Learning, StepStats
from pulse_swarm.rl.metrics.samples import append_samples
from pulse_swarm.telemetry.activity import DOING, Activity
from pulse_swarm.telemetry.marks import ADVICE
from pulse_swarm.telemetry.reports import trainer_report, verdict_report
from pulse_swarm.telemetry.trackers import Track, Trackers, flattened

if TYPE_CHECKING:
    from pulse_swarm.loco import StepReport
    from pulse_swarm.net.interfaces import Messaging
    from pulse_swarm.telemetry.prometheus import Exporter
    from pulse_swarm.telemetry.service import TelemetryService

log = logging.getLogger(__name__)

_UNTRACKED = ("round", "stepped_at")


class Metrics:
    """The one way in to telemetry. A peer's code calls `write`, `start_round`, `phase`, `stepped` and `screened`.

    None of them waits for the network. The other methods are for whatever starts the peer.
    """

    def __init__(self, name: str = "", path: Path | None = None, prometheus: Listener | None = None) -> None:
        self.name, self._path, self._prometheus = name, path, prometheus
        self.activity = Activity()
        self.samples: Path | None = None
        self.trackers = Trackers()
        self._stack = ExitStack()
        self._swarm: Messaging | None = None
        self._service: TelemetryService | None = None
        self._exporter: Exporter | None = None
        self._track: Track | None = None
        self._seconds = dict.fromkeys(PHASES, 0.0)
        self._steps: list[StepStats] = []
        self._recent: deque[Learning] = deque(maxlen=REMEMBERED_ROUNDS)
        self._no_signal = Notice("the rewards give a gradient again")
        self._marked = Notice("our recent contributions are in order again")
        self._samples_lost = Notice("samples are being written again")

    def renumber(self, number: int) -> None:
        """Become the second, third or later trainer of one command, with a name, files and a port of its own."""
        suffix = f"-{number}"
        self.name = self.name and self.name[: MAX_NAME - len(suffix)] + suffix
        self._path, self.samples = (
            path and path.with_stem(path.stem + suffix) for path in (self._path, self.samples)
        )
        if self._prometheus and self._prometheus.port:
            self._prometheus = replace(self._prometheus, port=self._prometheus.port + number - 1)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Comes before the join, so that a bad path or a port in use fails at once."""
        for path in filter(None, (self._path, self.samples)):
            path.open("a").close()
        self.trackers.check()
        with self._stack:
            if self._prometheus:
                from pulse_swarm.telemetry.prometheus import Exporter

                self._exporter = self._stack.enter_context(Exporter(self._prometheus))
            yield

    def attach(self, swarm: "Messaging", service: "TelemetryService") -> None:
        self._swarm, self._service = swarm, service
        swarm.presence.update(name=self.name)
        if self._exporter:
            self._exporter.watch(swarm)
        opened = self.trackers.opened(swarm.run.id, short_name(swarm.identity.id))
        self._track = self._stack.enter_context(opened)

    def start_round(self) -> None:
        self._seconds = dict.fromkeys(PHASES, 0.0)

    @contextmanager
    def phase(self, phase: Phase, detail: str = "") -> Iterator[None]:
        """Count the block's time towards a part of the round."""
        started = time.monotonic()
        try:
            with self.activity.doing(DOING[phase] + (detail and f", {detail}")):
                yield
        finally:
            self._seconds[phase] += time.monotonic() - started

    def stepped(self, stats: StepStats) -> None:
        """Count a step towards the next "trained" event. Any thread may call it."""
        self._steps.append(stats)

    def screened(self, round: int, report: "StepReport") -> None:
        """Take the verdicts on a commit's contributions. For the event loop's thread."""
        assert self._swarm and self._service
        self._service.send(verdict_report(round, report))
        if (scale := report.clipped.get(self._swarm.identity.id)) is not None:
            log.warning("round %d clipped our contribution to %.2g of its size", round, scale)

    def scored(self, report: HeldOutMarks, seconds: float) -> None:
        assert self._service
        self._service.send(report)
        self.write("scored", round=report.round, prompts=len(report.marks), seconds=seconds)

    def write(self, event: str, **values: Any) -> None:
        """Record an event. docs/reference/formats.md lists the events and their keys."""
        assert self._swarm and self._service
        if event == "trained":
            values = self._end_round(values)
        elif event == "evaluated":
            digest, sources = bytes.fromhex(values["digest"]), tuple(values.get("sources", {}).items())
            self._service.send(
                Score(round=values["round"], digest=digest, accuracy=values["accuracy"], sources=sources)
            )
        if self._exporter:
            self._exporter.record(event, values)
        if self._path:
            peer = peer_name(self._swarm.identity.id)
            line = json.dumps({"version": 1, "event": event, "time": time.time(), "peer": peer, **values})
            with suppress(OSError), self._path.open("a") as file:
                file.write(line + "\n")

    def _end_round(self, values: dict[str, Any]) -> dict[str, Any]:
        """Report the steps since the last round, and add their values to the trainer's."""
        assert self._service and self._track
        round, steps, self._steps = values["round"], self._steps, []
        learning = Learning.of(steps)
        values = asdict(learning) | values | {"phase_seconds": dict(self._seconds)}
        groups = steps[-1].groups if steps else ()
        self._service.send(trainer_report(values, groups))
        self._track(round, flattened({key: value for key, value in values.items() if key not in _UNTRACKED}))
        if groups:
            log.info("round %d: %s", round, learning.describe())
            if self._swarm and any(change.start == round for change in self._swarm.chain.task_changes):
                self._recent.clear()
            self._recent.append(learning)
            self._no_signal.set(no_signal(self._recent))
            self._write_samples(round, steps)
        return values

    def _write_samples(self, round: int, steps: list[StepStats]) -> None:
        if self.samples:
            try:
                for step, stats in enumerate(steps, 1):
                    append_samples(self.samples, stats.groups, round=round, step=step)
            except OSError as error:
                self._samples_lost.set(f"cannot write to {self.samples}: {error.strerror or error}")
            else:
                self._samples_lost.set(None)

    def hear_standing(self, standing: Standing) -> None:
        self.activity.standing = standing
        faults = [f"our recent contributions {ADVICE[mark]}" for mark in standing.marks]
        self._marked.set(
            f"the organiser sees a mark on this trainer: {'. Also, '.join(faults)}" if faults else None
        )
