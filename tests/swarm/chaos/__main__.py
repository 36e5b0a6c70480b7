"""Nine real peers on a tiny model under a seeded series of faults. Fails if an invariant does."""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from tests.swarm.chaos import faults
from tests.swarm.chaos.hosts import Host, build_switches
from tests.swarm.harness import SETTINGS, Cluster, is_running
from tests.swarm.inspection import commits, folder_digest
from tests.tiny import make_tiny_model

VOTERS = ["run", "voter-2", "voter-3"]
TRAINERS = ["trainer-1", "trainer-2", "trainer-3", "trainer-4"]
WITNESSES = ["voter-3", "trainer-1", "server"]  # never restarted, so that a leak would add up
BEHIND_NAT = ["trainer-3", "trainer-4", "follower"]
MAX_GROWTH = 30e6
MAX_OPEN_FILES = 400


class Scene:
    def __init__(self, cluster, seed, exchange, sliced):
        self.cluster, self.random = cluster, random.Random(seed)
        names = [*VOTERS, *TRAINERS, "server", "follower"]
        self.hosts = {
            name: Host(name, number, cluster.folder / name, name in BEHIND_NAT)
            for number, name in enumerate(names, 1)
        }
        cluster.init(
            voters=["bootstrap", *map(cluster.identify, VOTERS[1:])],
            exchange=exchange,
            **({"verifiers": "trainers", "slices": 6} if sliced else {}),
            inner_steps=1,
            min_round_seconds=0.8,
        )
        self.voters = [self._start(cluster.bootstrap, name) for name in VOTERS]
        self.trainers = [self._start(cluster.add, "train", name) for name in TRAINERS]
        self.server = self._start(cluster.add, "serve", "server")
        out = ("--out", cluster.folder / "live")
        self.follower = self._start(cluster.add, "follow", "follower", flags=out)
        self.peers = [*self.voters, *self.trainers, self.server, self.follower]
        self.samples = {name: [] for name in WITNESSES}

    def _start(self, start, *arguments, flags=()):
        host = self.hosts[arguments[-1]]
        return start(*arguments, *flags, *host.listen, prepare=[host.enter])

    @property
    def round(self):
        return max(peer.round for peer in self.peers)

    def pause(self, seconds):
        end = time.monotonic() + seconds
        self.cluster.until(lambda: time.monotonic() > end)

    def sample(self):
        for peer in self.peers:
            if peer.name in WITNESSES:
                process = psutil.Process(peer.process.pid)
                stored = self.hosts[peer.name].stored_bytes()
                self.samples[peer.name].append((process.memory_info().rss, process.num_fds(), stored))

    def strike(self, count, longest):
        struck, kinds = Counter(), itertools.cycle(faults.ALL)
        for number, fault in zip(range(1, count + 1), kinds, strict=False):
            spared = [] if fault in faults.KEEP_THE_PROCESS else WITNESSES
            exposed = BEHIND_NAT if fault is faults.forgetful_router else self.hosts.keys() - spared
            peer = self.random.choice([peer for peer in self.peers if peer.name in exposed])
            # Every seventeenth fault outlasts the time after which libp2p drops a silent connection.
            seconds = 45 if number % 17 == 2 and count >= 17 else self.random.uniform(0.5, longest)
            print(f"round {self.round}: {fault.__name__} of {peer.name} for {seconds:.1f} s", flush=True)
            with fault(self, peer):
                self.pause(seconds)
            # A voter with damaged votes sits out two rounds; a second one meanwhile would be two faults.
            self.cluster.advance(4 if peer in self.voters and fault is faults.damaged_files else 1, peer)
            struck[fault.__name__] += 1
            self.sample()
        return struck

    def rounds_delayed_by_a_death(self):
        watcher, victim = self.voters[-1], self.trainers[-1]
        self.cluster.advance(4, *self.peers)
        victim.kill()
        died = watcher.round
        self.cluster.advance(8, watcher)
        times = [event["time"] for event in watcher.events("commit") if event["round"] >= died]
        victim.start()
        return [later - earlier for earlier, later in itertools.pairwise(times)]


def check_memory(scene):
    for name, samples in scene.samples.items():
        quarter = max(1, len(samples) // 4)
        early = statistics.median(sample[0] for sample in samples[quarter : 2 * quarter])
        late = statistics.median(sample[0] for sample in samples[-quarter:])
        files, stored = (max(sample[column] for sample in samples) for column in (1, 2))
        print(
            f"{name}: {early / 1e6:.0f} MB in the second quarter, {late / 1e6:.0f} MB in the last; ", end=""
        )
        print(f"at most {files} open files and {stored / 1e6:.1f} MB on disk")
        assert late - early < MAX_GROWTH and files < MAX_OPEN_FILES


def main():
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=200, help="at least this many")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--longest", type=float, default=6, help="seconds that an ordinary fault may hold")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--exchange", choices=["dither", "pulse"], default="dither")
    parser.add_argument("--sliced", action="store_true", help="the trainers take the outer step, in slices")
    parser.add_argument("--untimed", action="store_true", help="leave out the timing of a trainer's death")
    parser.add_argument("--logs", type=Path, help="a new folder in which to keep the peers' logs")
    options = parser.parse_args()
    build_switches()
    folder = options.logs or Path(tempfile.mkdtemp(dir="/run"))
    folder.mkdir(exist_ok=True)
    with Cluster(folder, make_tiny_model(folder / "model")) as cluster:
        scene = Scene(cluster, options.seed, options.exchange, options.sliced)
        cluster.advance(2, *scene.peers)
        struck = scene.strike(options.faults, options.longest)
        if not options.untimed:
            seconds = scene.rounds_delayed_by_a_death()
            print("rounds after a trainer's death took", ", ".join(f"{s:.1f}" for s in seconds), "s")
            assert sum(s > SETTINGS["slack_seconds"] + min(seconds) for s in seconds) <= 1
        while scene.round < options.rounds:
            cluster.advance(4, *scene.peers)
            scene.sample()
        cluster.advance(2, *scene.peers)
        check_memory(scene)
        assert all(peer.stop() == 0 for peer in reversed(scene.peers))
        digests = cluster.digests()
        assert not any("resynchronising" in peer.log for peer in scene.peers)
        screened = [event for peer in scene.peers for event in peer.events("commit", "verified")]
        assert {event.get("left_out") for event in screened} - {None} == {0}
        assert folder_digest(folder / "live") in digests.values()
        logs = [commits(peer) for peer in scene.peers]
        longest = max(logs, key=len)
        assert all(log == longest[: len(log)] for log in logs)
        orphans = [
            process for process in psutil.process_iter() if is_running(process) and process.name() == "p2pd"
        ]
        assert not orphans
        seals = [commit["sealed"] for commit in longest if "sealed" in commit]
        assert not seals[-1].get("missed")
    stepped = [seal for seal in seals if longest[seal["round"] - 1].get("entries")]
    missed, restarts = (
        sum(len(seal.get("missed", ())) for seal in stepped),
        sum("restart" in c for c in longest),
    )
    print(f"{missed} slices missed a round, and the outer state started afresh {restarts} times")
    print(f"{len(longest)} rounds, {struck.total()} faults: {dict(struck)}")
    print("one history, one digest a round, nothing honest left out, no orphans")


main()
