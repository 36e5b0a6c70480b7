"""A built-in reward, computed in a child process that dies if a check takes too long."""

import json
import logging
import os
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from pulse_swarm.extras import install_advice
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.task import NotInstalled

log = logging.getLogger(__name__)

CHECK_SECONDS = 5.0


class Checker:
    """Any thread may call it. The child ends with this object, or with this process."""

    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self._lock = threading.Lock()
        self._start()

    def __call__(self, text: str, answer: str, context: object = "") -> float:
        """`context` is the prompt, or for `gym` the example's columns."""
        with self._lock:
            if reply := self._ask([text, answer, context]):
                return float(reply)
            log.warning("the %s reward gave up on a completion, which scores 0", self._reward.name)
            self._stop()
            self._start()
            return 0.0

    def _start(self) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "pulse_swarm.tasks.rewards.checks"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C lets the step under way finish, with its rewards
        )
        self._stop = weakref.finalize(self, _end, self._child)
        reply = self._ask([self._reward.model_dump(), CHECK_SECONDS])
        if reply != "ready":
            name = self._reward.name
            remedy = install_advice("gym") if name == "gym" else "install pulse-swarm again"
            raise NotInstalled(f"the {name} reward cannot start ({reply or 'its process died'}); {remedy}")

    def _ask(self, request: object) -> str:
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self._child.stdin, flush=True)
        return str(self._child.stdout.readline()).strip()


def _end(child: "subprocess.Popen[str]") -> None:
    with suppress(BrokenPipeError), child:
        child.kill()
