"""Runs whose trainers take the outer step, and runs that lose their outer state, with real peers."""

import json
import re
import shutil
from functools import partial

from pulse_swarm.node.config import read_join
from pulse_swarm.protocol.identity import peer_name
from tests.swarm import saboteurs
from tests.swarm.inspection import commits, contributors, folder_digest, round_of

SLICED = {"verifiers": "trainers", "slices": 6, "slack_seconds": 30.0}


def seals(peer):
    """Those of rounds that had contributions."""
    log = commits(peer)
    return [c["sealed"] for c in log if "sealed" in c and log[c["sealed"]["round"] - 1].get("entries")]


def holders(seal):
    return set(map(peer_name, seal["holders"]))


def test_trainers_share_the_outer_step_and_the_bootstrap_gets_no_contribution(cluster, tmp_path):
    cluster.init(start_trainers=3, rounds=12, prompts_per_step=8, **SLICED)
    bootstrap = cluster.bootstrap(prepare=[saboteurs.audit_at_once])
    server, auditor = cluster.add("serve", "server", "--evaluate-every", 12), cluster.add("verify", "auditor")
    cluster.until(lambda: server.events("evaluated") and "audits" in auditor.log)
    # Two of them can reach each other only through a relay.
    trainers = [
        cluster.add("train", n, "--seed", ord(n), prepare=[saboteurs.hide] * (n != "a")) for n in "abc"
    ]
    assert [peer.wait() for peer in (*trainers, auditor)] == [0] * 4
    cluster.until(lambda: server.events("evaluated")[-1]["round"] == 12)
    before, *_, after = (event["accuracy"] for event in server.events("evaluated"))
    assert after >= before + 0.15
    log, everyone = commits(bootstrap), {peer.id for peer in trainers}
    assert [contributors(commit) for commit in log] == [set()] + [everyone] * 11
    assert all(holders(seal) == everyone and "missed" not in seal for seal in seals(bootstrap))
    stored = {path.name for path in (bootstrap.home / "payloads").iterdir()}
    assert stored.isdisjoint(
        entry["payload"]["id"].hex() for commit in log[1:] for entry in commit["entries"]
    )
    assert "round 12: 6 of 6 slices are reproduced" in auditor.log

    status = cluster.status()
    assert status["slices"] == {"count": 6, "holders": 3, "unheld": 0, "missed": 0}
    assert sum(row["pieces"] for row in status["contributors"]) == 2 * 6 * 11
    assert all(row["pieces"] and row["steps"] for row in status["contributors"])
    cluster.command("export", cluster.join, "--out", tmp_path / "out")
    assert folder_digest(tmp_path / "out") == cluster.digests()[12]


def test_holders_that_lie_or_die_are_replaced_and_the_run_can_go_back_and_forth(cluster):
    cluster.init(start_trainers=3, slack_seconds=30.0)
    bootstrap, flag = cluster.bootstrap(), cluster.folder / "bending"
    a, b = (cluster.add("train", name) for name in "ab")
    liar = cluster.add("train", "liar", prepare=[partial(saboteurs.bend_pieces_while, flag)])
    cluster.advance(2, a, b, liar)
    switched = round_of(cluster.command("amend", cluster.run, "--verifiers", "trainers"))
    cluster.advance(3, a, b, liar)
    assert [seal["round"] > switched for seal in seals(bootstrap)] == [
        "slices" in s for s in seals(bootstrap)
    ]
    # The tiny model has one slice, and the liar has to be among its holders.
    bystander = next((peer for peer in (a, b) if liar.id not in holders(seals(bootstrap)[-1])), None)
    if bystander:
        assert bystander.stop() == 0
        cluster.until(lambda: liar.id in holders(seals(bootstrap)[-1]))
        bystander.start()
    flag.touch()
    cluster.until(lambda: any("missed" in seal for seal in seals(bootstrap)[-3:]))
    cluster.until(lambda: holders(seal := seals(bootstrap)[-1]) == {a.id, b.id} and "missed" not in seal)
    flag.unlink()

    a.kill()
    cluster.until(lambda: holders(seal := seals(bootstrap)[-1]) == {b.id, liar.id} and "missed" not in seal)
    assert "hold the outer step" in cluster.command("doctor", cluster.join, "--role", "inference")
    back_to = seals(bootstrap)[-1]["round"]
    cluster.command("keep", cluster.run, "--pin", back_to)
    rolled_back = round_of(cluster.command("amend", cluster.run, "--rollback", back_to))
    cluster.advance(4, b, liar)
    assert seals(bootstrap)[-1]["round"] > rolled_back and "missed" not in seals(bootstrap)[-1]
    cluster.command("amend", cluster.run, "--verifiers", "bootstrap")
    cluster.advance(3, b, liar)
    log = commits(bootstrap)
    assert "slices" not in seals(bootstrap)[-1]
    assert log[rolled_back]["sealed"]["digest"] == log[back_to]["sealed"]["digest"]
    cluster.digests()


def test_what_cannot_be_sliced_is_refused(cluster):
    def refusal(text):
        (config := cluster.folder / "run.toml").write_text(text)
        return cluster.failure("init", cluster.run, "--config", config, "--model", cluster.model)

    assert "one stranger" in refusal('verifiers = "trainers"\nopen = true')
    assert "dithered" in refusal('verifiers = "trainers"\nexchange = "pulse"')
    assert "one or the other" in refusal('verifiers = ["trainers", "bootstrap"]')
    assert "no effect" in refusal("slices = 4")
    assert "room for" in refusal('verifiers = "trainers"\nslices = 100')


def test_a_lone_verifier_keeps_its_state_at_a_clean_stop_and_goes_on_without_it_after_damage(cluster):
    cluster.init(inner_steps=1, min_round_seconds=0.0)
    bootstrap, trainer = cluster.bootstrap(), cluster.add("train", "trainer")
    cluster.advance(20, trainer)
    assert bootstrap.stop() == 0
    bootstrap.start()
    cluster.advance(3, trainer)
    assert "resuming with the outer state" in bootstrap.log and not any(
        "restart" in c for c in commits(bootstrap)
    )

    bootstrap.kill()
    for entry in (entry for commit in commits(bootstrap) for entry in commit["entries"]):
        if (path := bootstrap.home / "payloads" / entry["payload"]["id"].hex()).exists():
            path.write_bytes(b"damaged")
    bootstrap.start()
    cluster.advance(4, trainer)
    assert (
        "starting afresh" in bootstrap.log and sum("restart" in commit for commit in commits(bootstrap)) == 1
    )
    cluster.digests()


def test_friends_with_no_server_can_join_watch_amend_and_export(cluster, tmp_path):
    cluster.init(voters=[cluster.identify(name) for name in "abc"], start_trainers=3, **SLICED)
    bootstrap = cluster.bootstrap()
    friends = [cluster.add("train", name) for name in "abc"]
    cluster.advance(3, *friends)
    cluster.until(lambda: len(read_join(str(friends[0].home)).addresses) == 4)
    assert bootstrap.stop() == 0

    late = cluster.add("train", "late", join=friends[0].home / "join.txt")
    cluster.until(lambda: late.round > 0 and late.id in contributors(commits(friends[0])[-1]))
    status = cluster.status(late.home)
    assert status["paused"] is None and len(status["contributors"]) == 4
    assert all(row["steps"] for row in status["contributors"] if row["id"] != late.id)
    shutil.copy(friends[1].home / "join.txt", cluster.join)
    round = round_of(cluster.command("amend", cluster.run, "--lr", 2e-4))
    cluster.advance(2, *friends, late)
    assert json.loads(cluster.command("status", cluster.run, "--json"))["lr"] == 2e-4
    said = cluster.command("export", late.home, "--out", tmp_path / "out")
    exported = int(re.search(r"wrote round (\d+)", said)[1])
    cluster.until(lambda: exported in cluster.digests())
    assert exported > round and folder_digest(tmp_path / "out") == cluster.digests()[exported]
