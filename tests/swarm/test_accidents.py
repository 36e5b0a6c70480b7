"""Kept versions, rollbacks, a changed task, a lost voter and a fork, with real peers."""

import json
import os
import re
import shutil
import signal
from itertools import islice

import pytest

from pulse_swarm.net.log import forks
from pulse_swarm.protocol.retention import Kept
from pulse_swarm.retention import archive
from pulse_swarm.storage.home import Home
from pulse_swarm.tasks.task import load_task
from tests.swarm import saboteurs
from tests.swarm.inspection import commits, folder_digest, round_of

BACKUP = ("owner.key", "identity.key", "join.txt", "pulse-swarm-home")


def without_write_access():
    """Root may write anywhere, so the folder's mode would not do."""
    access = os.access
    os.access = lambda path, mode, **options: mode != os.W_OK and access(path, mode, **options)


def hurry():
    forks.PAUSE_SECONDS, archive.SWAP_SECONDS = 0.2, 1.0


def files(folder):
    return {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def kept_in(server):
    return (Home(server.home).load("kept", Kept) or Kept()).versions


@pytest.mark.parametrize("exchange", ["dither", "pulse"])
def test_a_run_keeps_its_versions_rolls_back_and_changes_its_task(cluster, tmp_path, exchange):
    cluster.init(exchange=exchange, keep_every=3, inner_steps=1, min_round_seconds=0.5)
    bootstrap = cluster.bootstrap(prepare=[saboteurs.prune_at_once])
    server = cluster.add("serve", "server", "--evaluate-every", 4, "--rollouts")
    follower = cluster.add("follow", "follower", "--out", tmp_path / "followed")
    assert "pinned: 5" in cluster.command("keep", cluster.run, "--pin", 5, "--budget", "1GB")
    cluster.until(lambda: server.events("evaluated"))
    samples = tmp_path / "samples.jsonl"
    trainer = cluster.add("train", "trainer", "--rollouts", "remote", "--samples", samples)
    cluster.advance(8, trainer)
    patch = bootstrap.home / "payloads" / commits(bootstrap)[5]["sealed"]["patch"]["id"].hex()
    cluster.until(lambda: not patch.exists())
    heir = cluster.bootstrap("heir", prepare=[hurry])

    # A new task and batch reach the trainer, and the server that samples for it and scores.
    examples = islice(load_task("smaller-number").examples(0), 60)
    rows = "".join(f"{example.messages[0]['content']};-1\n" for example in examples)
    (tmp_path / "never.csv").write_text(f"Question;Answer\n{rows}")
    config = tmp_path / "next.toml"
    config.write_text('task = "never.csv"\nmax_new_tokens = 4\nprompts_per_step = 2\n')
    cluster.command("amend", cluster.run, "--config", config)
    config.write_text('max_new_tokens = 3\ngroup_size = 3\n[[rewards]]\nname = "exact"')
    assert "round 2 is over" in cluster.failure("amend", cluster.run, "--config", config, "--from-round", 2)
    changed = round_of(cluster.command("amend", cluster.run, "--config", config))
    cluster.until(lambda: server.events("evaluated")[-1]["round"] > changed)
    stepped = cluster.until(
        lambda: [e for e in trainer.events("trained") if e["round"] > changed + 2 and e["steps"]]
    )
    lines = [json.loads(line) for line in samples.read_text().split("\n")[:-1]]
    late = [line for line in lines if line["round"] == stepped[0]["round"]]
    assert len(late) == 6 * stepped[0]["steps"] and max(line["length"] for line in late) == 3
    assert all((line["answer"], line["rewards"]) == ("-1", {"exact": 0}) for line in late)
    assert (
        sum((line["round"], line["step"]) == (1, 1) for line in lines) == 32
        and "no more rollouts" not in trainer.log
    )
    assert server.events("evaluated")[-1]["accuracy"] == 0

    assert "has been pruned" in cluster.failure("amend", cluster.run, "--rollback", 1)
    back = round_of(cluster.command("amend", cluster.run, "--rollback", 5))
    last = cluster.advance(2, trainer, server, follower) + 6
    cluster.command("amend", cluster.run, "--rounds", last + (last % 4 == 0))
    assert trainer.wait() == 0
    cluster.until(lambda: server.events("evaluated")[-1]["round"] == trainer.round == follower.round)
    # Every score on the new task is 0, so the earliest of the trainer's own is the best.
    first = min(event["round"] for event in trainer.events("scored") if event["round"] > changed)
    status = cluster.until(lambda: (status := cluster.status())["best"]["round"] == first and status)
    digests, log = cluster.digests(), commits(bootstrap)
    assert log[back]["sealed"]["digest"].hex() == digests[5] and log[back + 1]["sealed"]["base"] == back
    assert folder_digest(tmp_path / "followed") == digests[trainer.round]

    assert status["task"] == "never.csv" and status["trends"]["accuracy"]["first"] == 0
    reasons = {version["round"]: version["reason"] for version in status["kept"]}
    assert reasons[5] == "pinned" and reasons.keys() >= set(range(3, back, 3))
    cluster.command("export", cluster.join, "--round", 3, "--out", tmp_path / "third")
    assert folder_digest(tmp_path / "third") == log[3]["sealed"]["digest"].hex()

    pinned = next(version for version in status["kept"] if version["round"] == 5)
    cluster.until(lambda: pinned["digest"] in [v.digest.hex() for v in kept_in(heir) if v.patch])
    assert heir.stop() == 0
    cluster.command("export", heir.home, "--round", 5, "--out", tmp_path / "fifth")
    assert folder_digest(tmp_path / "fifth") == digests[5]

    older = "kept: rounds 5(,| and) "  # the best may be newer than the anchor
    assert re.search(older, cluster.command("keep", cluster.run, "--budget", 0))
    assert bootstrap.stop() == 0
    before = files(cluster.run)
    best = cluster.spawn(
        "export", cluster.run, "--best", "--out", tmp_path / "best", prepare=[without_write_access]
    )
    assert best.wait() == 0 and folder_digest(tmp_path / "best") == digests[first], best.log
    assert files(cluster.run) == before


@pytest.mark.parametrize("exchange", ["dither", "pulse"])
def test_a_lost_voter_is_rebuilt_from_the_backup_and_a_stale_home(cluster, tmp_path, exchange):
    cluster.init(exchange=exchange, start_trainers=2)
    bootstrap = cluster.bootstrap()
    a, b = (cluster.add("train", name, "--listen", "none") for name in "ab")
    cluster.advance(2, a, b)
    assert b.stop() == 0
    cluster.advance(3, a)
    bootstrap.kill()
    for path in cluster.run.iterdir():
        if path.name not in BACKUP:
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = commits(a)
    for entry in before[1]["entries"]:  # in a dithered run only its maker had it, so the outer state is lost
        (b.home / "payloads" / entry["payload"]["id"].hex()).unlink(missing_ok=True)

    assert "pulse-swarm recover" in cluster.failure("bootstrap", cluster.run)
    assert "give --from" in cluster.failure("recover", cluster.run)
    recover = ["recover", cluster.run, "--from", b.home, "--wait"]
    a.send(signal.SIGSTOP)
    assert "nothing is given up yet" in cluster.failure(*recover, 0)
    shutil.copytree(cluster.run, tmp_path / "hasty")
    hasty = cluster.command("recover", tmp_path / "hasty", *recover[2:], 0, "--accept-loss")
    assert "Recovered the run" in hasty and "Peers reached: 0" in hasty
    a.send(signal.SIGCONT)
    assert "has all that rebuilds" in cluster.command(*recover, 120)
    bootstrap.start()
    b.start()
    newcomer = cluster.add("train", "newcomer")
    cluster.advance(3, a, b, newcomer)
    assert len(commits(b)) > len(before) + 2 and commits(newcomer)[: len(before)] == before
    cluster.digests()
    if exchange == "pulse":
        cluster.command("revoke", cluster.run, b.id[-8:])
        assert b.wait() == 1 and "removed this peer" in b.log


def test_a_voter_started_from_a_copy_stops_at_the_fork_and_the_organiser_picks_a_history(cluster, tmp_path):
    cluster.init()
    bootstrap = cluster.bootstrap(prepare=[hurry])
    assert bootstrap.stop() == 0
    shutil.copytree(cluster.run, tmp_path / "copy")
    bootstrap.start()
    old = cluster.add("train", "old", prepare=[hurry])
    cluster.advance(3, old)
    assert old.stop() == bootstrap.stop() == 0
    shutil.rmtree(cluster.run)
    (tmp_path / "copy").rename(cluster.run)
    bootstrap.start()
    new = cluster.add("train", "new", prepare=[hurry])
    cluster.until(lambda: new.round >= 1)
    old.start()

    cluster.until(lambda: all("the run has two histories" in peer.log for peer in (bootstrap, old, new)))
    assert all("pulse-swarm recover" in peer.log for peer in (bootstrap, old, new))
    stopped = len(commits(bootstrap))
    assert "two histories" in cluster.status()["paused"]
    doctor = cluster.spawn("doctor", cluster.join, "--role", "bootstrap", "--home", tmp_path / "patient")
    assert doctor.wait() == 1 and "histories" in doctor.log, doctor.log
    assert bootstrap.stop() == 0 and len(commits(bootstrap)) == stopped

    kept, new.expected = commits(old), False
    cluster.command("recover", cluster.run, "--from", old.home, "--wait", 0)
    bootstrap.start()
    assert new.wait() == 1 and "given up" in new.log
    new.metrics.unlink()
    cluster.peers.remove(new)
    new = cluster.add("train", "new")
    cluster.advance(3, old, new)
    assert commits(new)[: len(kept)] == commits(bootstrap)[: len(kept)] == kept
    cluster.digests()
