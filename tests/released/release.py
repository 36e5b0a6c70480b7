"""The released code, taken from git, and peers that run it."""

import io
import json
import os
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from filelock import FileLock

from tests.swarm.harness import Peer

RELEASE = "2e3239c"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
TREE = ROOT / ".released_cache" / RELEASE  # kept between runs, for the kernels that Numba compiles into it


def check_out():
    TREE.parent.mkdir(exist_ok=True)
    with FileLock(TREE.parent / "lock"):
        if TREE.exists():
            return
        command = ["git", "-c", f"safe.directory={ROOT}", "archive", RELEASE]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True) if (ROOT / ".git").exists() else None
        if archive is None or archive.returncode:
            reason = f"the git history lacks the release, {RELEASE}; in a shallow clone, run `git fetch --unshallow`"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(TREE.with_suffix(".part"), filter="data")
        TREE.with_suffix(".part").rename(TREE)


def released_python(*arguments, cwd=HERE, **options):
    """Start Python with the release's packages in place of ours."""
    check_out()
    path = os.pathsep.join(str(TREE / name) for name in ("", "kernels", "peers"))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-P", *arguments]
    return subprocess.Popen(command, cwd=cwd, env=environment, stdout=subprocess.PIPE, text=True, **options)


class _Process:
    """As much of a `multiprocessing.Process` as the harness uses."""

    def __init__(self, pid, status):
        self.pid, self._status = pid, status

    @property
    def exitcode(self):
        text = self._status.read_text()
        return int(text) if text else None

    def join(self, seconds):
        deadline = time.monotonic() + seconds
        while self.exitcode is None and time.monotonic() < deadline:
            time.sleep(0.02)


@contextmanager
def released_peers():
    """A kind of `Peer` that runs the release's command line."""
    with released_python("fork_server.py", stdin=subprocess.PIPE) as server:

        class ReleasedPeer(Peer):
            def start(self):
                status = self._log.with_suffix(".status")
                status.write_text("")
                order = [list(map(str, self.arguments)), str(self._log), str(status)]
                print(json.dumps(order), file=server.stdin, flush=True)
                self.process, self.expected = _Process(int(server.stdout.readline()), status), True
                return self

        try:
            yield ReleasedPeer
        finally:
            server.stdin.close()
