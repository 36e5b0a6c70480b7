"""Peers as child processes, each with a log and a metrics file, that cannot outlive their parent."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pulse_swarm.errors import PulseError
from pulse_swarm.node.process import TIED_TO_STDIN


class Child:
    def __init__(self, name: str, folder: Path, arguments: Sequence[object], threads: int) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self._metrics = folder / f"{name}.jsonl"
        self._metrics.touch()
        command = [sys.executable, "-m", "pulse_peers", *map(str, arguments), "--metrics", str(self._metrics)]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | {TIED_TO_STDIN: "1", "OMP_NUM_THREADS": str(threads)},
                start_new_session=True,
            )

    def events(self, kind: str) -> list[dict[str, Any]]:
        whole_lines = self._metrics.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, whole_lines) if event["event"] == kind]

    def check(self) -> None:
        if code := self.process.poll():
            last = (self.log.read_text(errors="replace").strip().splitlines() or [""])[-1].removeprefix(
                "error: "
            )
            cause = "was killed, most likely for lack of memory" if code == -9 else f"failed: {last}"
            raise PulseError(f"the {self.name} {cause}")

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()
