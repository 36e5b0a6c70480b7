"""Real peers as real processes, each running the command line's `main` with its own libp2p daemon.

They fork from a server that has run preload.py, which saves ten seconds a start.
"""

import itertools
import json
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import psutil
import tomlkit

CONTEXT = multiprocessing.get_context("forkserver")
PRELOAD = ["tests.swarm.preload"]
SETTINGS = {
    "lr": 1e-3,
    "inner_steps": 2,
    "prompts_per_step": 4,
    "slack_seconds": 2.0,
    "min_round_seconds": 0.25,
}
PATIENCE = 120


def _main(arguments, log, prepare):
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    threading.Thread(
        target=lambda: (multiprocessing.parent_process().join(), os._exit(1)), daemon=True
    ).start()
    from tests.ports import use_own_ports
    from tests.swarm.pacing import pace_extra_steps

    import_module(PRELOAD[-1])  # the fork server keeps quiet about an ImportError
    use_own_ports()
    if not callable(arguments):
        pace_extra_steps()
    for step in prepare:
        step()
    if callable(arguments):
        os.environ["XDG_DATA_HOME"] = str(log.parent)
        return arguments()
    from pulse_peers.cli.main import main

    sys.argv = ["pulse-swarm", *map(str, arguments)]
    main()


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Peer:
    def __init__(self, folder, name, arguments, prepare=(), home=None):
        self.name, self.arguments, self.prepare, self.home = name, arguments, prepare, home
        self._log, self.metrics = folder / f"{name}.log", folder / f"{name}.jsonl"
        self.process = None
        self.expected = False
        self._events, self._read = [], 0

    def start(self):
        CONTEXT.set_forkserver_preload(PRELOAD)
        with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
            multiprocessing.forkserver.ensure_running()
        self.process = CONTEXT.Process(target=_main, args=(self.arguments, self._log, self.prepare))
        self.process.start()
        self.expected = True
        return self

    @property
    def log(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def events(self, *kinds):
        if self.metrics.exists():
            with self.metrics.open("rb") as file:
                file.seek(self._read)
                for line in file:
                    if line.endswith(b"\n"):
                        self._events.append(json.loads(line))
                        self._read += len(line)
        return [event for event in self._events if event["event"] in kinds]

    @property
    def round(self):
        """The round that it last reported, or -1."""
        events = self.events("commit", "applied")
        return events[-1]["round"] if events else -1

    @property
    def id(self):
        return self.events("commit", "applied")[0]["peer"]

    def daemons(self):
        with suppress(psutil.NoSuchProcess):
            return [child for child in psutil.Process(self.process.pid).children() if child.name() == "p2pd"]
        return []

    def send(self, number):
        if self.process.exitcode is None:
            os.kill(self.process.pid, number)

    def wait(self):
        self.expected = False
        self.process.join(PATIENCE)
        assert self.process.exitcode is not None, f"{self.name} does not exit:\n{self.log[-2000:]}"
        return self.process.exitcode

    def stop(self, number=signal.SIGTERM):
        """Signal the peer, and see that its daemon goes with it."""
        daemons = self.daemons()
        self.send(number)
        code = self.wait()
        deadline = time.monotonic() + PATIENCE
        while any(map(is_running, daemons)):
            assert time.monotonic() < deadline, f"the daemon of {self.name} is left behind"
            time.sleep(0.02)
        return code

    def kill(self):
        self.stop(signal.SIGKILL)


class Cluster:
    def __init__(self, folder, model):
        self.folder, self.model = Path(folder), model
        self.run = self.folder / "run"
        self.join = self.run / "join.txt"
        self.peers = []
        self._numbers = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for peer in self.peers:
            if peer.process and peer.process.exitcode is None:
                peer.kill()

    def spawn(self, *arguments, prepare=()):
        """Start a command that ends by itself."""
        return self._once(arguments[0], arguments, prepare)

    def call(self, function, *arguments, prepare=()):
        """Start a function, as a user's own program."""
        return self._once(function.__name__, partial(function, *arguments), prepare)

    def _once(self, name, arguments, prepare):
        peer = Peer(self.folder, f"{name}-{next(self._numbers)}", arguments, prepare).start()
        peer.expected = False
        self.peers.append(peer)
        return peer

    def command(self, *arguments, prepare=()):
        peer = self.spawn(*arguments, prepare=prepare)
        assert peer.wait() == 0, peer.log
        return peer.log.strip()

    def failure(self, *arguments):
        """The last line of a command that must fail without a traceback."""
        peer = self.spawn(*arguments)
        assert peer.wait() != 0 and "Traceback" not in peer.log, peer.log
        last = peer.log.strip().splitlines()[-1]
        assert last.startswith("error: "), peer.log
        return last

    def init(self, prepare=(), **settings):
        config = self.folder / "config.toml"
        config.write_text(tomlkit.dumps(SETTINGS | settings))
        return self.command("init", self.run, "--config", config, "--model", self.model, prepare=prepare)

    def identify(self, name):
        return self.command("id", "--home", self.folder / name)

    def _peer(self, name, home, arguments, prepare):
        peer = Peer(self.folder, name, None, prepare, home)
        peer.arguments = [*arguments, "--metrics", peer.metrics]
        self.peers.append(peer.start())
        return peer

    def bootstrap(self, name="run", *flags, prepare=()):
        home = self.folder / name
        joining = [] if name == "run" else ["--join", self.join]
        peer = self._peer(name, home, ["bootstrap", home, *joining, *flags], prepare)
        self.until((home / "join.txt").exists)
        return peer

    def add(self, command, name, *flags, join=None, prepare=()):
        home = self.folder / name
        port = ["--port", 0] if command == "serve" else []
        return self._peer(name, home, [command, join or self.join, "--home", home, *port, *flags], prepare)

    def status(self, join=None):
        return json.loads(self.command("status", join or self.join, "--json"))

    def until(self, condition, seconds=PATIENCE):
        deadline = time.monotonic() + seconds
        while not (result := condition()):
            for peer in self.peers:
                assert not (peer.expected and peer.process.exitcode), f"{peer.name} died:\n{peer.log[-3000:]}"
            if time.monotonic() > deadline:
                logs = [f"--- {peer.name}\n{peer.log[-1200:]}" for peer in self.peers if peer.expected]
                raise AssertionError("the swarm is stuck\n" + "\n".join(logs))
            time.sleep(0.05)
        return result

    def advance(self, rounds, *peers):
        """Wait until the peers are all that many rounds past the furthest that anyone has got."""
        goal = max(0, *(peer.round for peer in self.peers)) + rounds
        self.until(lambda: all(peer.round >= goal for peer in peers))
        return goal

    def digests(self, leaving_out=()):
        """The one digest of each round. Fails if two peers ever differed, or a peer logged a traceback."""
        digests = {}
        for peer in self.peers:
            assert "Traceback" not in peer.log, (
                f"{peer.name}:\n{peer.log[peer.log.index('Traceback') :][:3000]}"
            )
            for event in [] if peer in leaving_out else peer.events("commit", "applied"):
                if "digest" in event:
                    known = digests.setdefault(event["round"], event["digest"])
                    same = event["digest"] == known or self._is_abandoned(event["round"])
                    assert same, f"{peer.name} differs in round {event['round']}"
        return digests

    def _is_abandoned(self, round):
        """Whether the round was never sealed, and a fresh start then took its outer step anew."""
        from tests.swarm.inspection import commits

        later = commits(next(peer for peer in self.peers if peer.home == self.run))[round:]
        return any("restart" in commit for commit in itertools.takewhile(lambda c: "sealed" not in c, later))
