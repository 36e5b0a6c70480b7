"""The default exchange, with real peers."""

import json
import re
import signal
from functools import partial

from safetensors.torch import load_file, save_file

from pulse_swarm import sync
from pulse_swarm.loco import strikes
from tests.swarm import loops, saboteurs
from tests.swarm.inspection import commits, contributors, folder_digest
from tests.swarm.pacing import at_full_speed


def held(peer, ref):
    return (peer.home / "payloads" / ref["id"].hex()).exists()


def test_a_swarm_learns_and_trainers_fetch_only_patches(cluster, tmp_path):
    cluster.init(start_trainers=2, rounds=12, prompts_per_step=8, slack_seconds=30.0)
    bootstrap = cluster.bootstrap()
    server = cluster.add("serve", "server", "--evaluate-every", 12)
    auditor = cluster.add("verify", "auditor")
    wrong = cluster.add("verify", "wrong", prepare=[saboteurs.flip_a_bit_in_round_three])
    wrong.expected = False
    cluster.until(lambda: server.events("evaluated") and "audits" in auditor.log and "audits" in wrong.log)
    a, b = (cluster.add("train", n, "--seed", seed, prepare=[at_full_speed]) for seed, n in enumerate("ab"))
    cluster.advance(3, a, b)
    entries = [entry for commit in commits(bootstrap)[:3] for entry in commit["entries"]]
    assert len(entries) == 6 and not any(held(a, e["payload"]) and held(b, e["payload"]) for e in entries)

    assert [peer.wait() for peer in (a, b, auditor)] == [0, 0, 0]
    cluster.until(lambda: len(server.events("evaluated")) == 2)
    before, after = (event["accuracy"] for event in server.events("evaluated"))
    assert after >= before + 0.15
    assert "round 12: the seal is reproduced" in auditor.log
    assert wrong.wait() == 1 and "cannot be reproduced" in wrong.log
    digests = cluster.digests(leaving_out=[wrong])
    assert a.round == b.round == 12 and bootstrap.events("verified")[-1]["digest"] == digests[12]
    assert not any(event["left_out"] for event in bootstrap.events("verified"))
    assert bootstrap.stop() == 0
    cluster.command("export", cluster.run, "--out", tmp_path / "out")
    assert folder_digest(tmp_path / "out") == digests[12]


def test_any_one_of_three_verifiers_may_die_and_newcomers_start_from_an_anchor(cluster, tmp_path):
    named = ["bootstrap", cluster.identify("both"), cluster.identify("third")]
    cluster.init(verifiers=named, min_round_seconds=0.0, inner_steps=1)
    bootstrap = cluster.bootstrap(prepare=[saboteurs.prune_at_once])
    both, third = cluster.add("train", "both"), cluster.add("verify", "third")
    cluster.advance(3, both, third)
    third.kill()
    cluster.advance(3, both)
    first = commits(bootstrap)[1]["sealed"]["patch"]
    cluster.until(lambda: not held(bootstrap, first))

    # With its only helper gone, the bootstrap seals nothing, and the run says why.
    assert both.stop(signal.SIGINT) == 0
    late = cluster.add("train", "late")
    cluster.until(lambda: "the run is paused: 1 of 3 verifiers are up, and a seal needs 2" in late.log)
    doctor = cluster.spawn("doctor", cluster.run, "--role", "bootstrap")
    assert doctor.wait() == 0 and "verifying takes" in doctor.log, doctor.log
    assert "warn  verifiers  1 of 3 verifiers are up, and a seal needs 2; this peer is one" in doctor.log
    status = cluster.status()
    assert "1 of 3 verifiers" in status["paused"] and status["sealed_round"] == status["round"] - 1
    assert late.round == status["sealed_round"] and late.events("commit")[0]["round"] > 5
    named = [commit["anchor"] for commit in commits(bootstrap) if "anchor" in commit][-1]
    anchor = sync.inspect((bootstrap.home / "payloads" / named["payload"]["id"].hex()).read_bytes())
    assert (anchor.base.hex(), anchor.result) == (folder_digest(cluster.model), named["digest"])

    third.start()
    cluster.advance(3, late, third)
    bootstrap.kill()
    bootstrap.start()
    both.start()
    cluster.until(lambda: contributors(commits(bootstrap)[-1]) == {both.id, late.id})
    cluster.advance(2, both, late, third)
    assert "resuming after round" in both.log and "the run has resumed" in late.log
    cluster.command("export", cluster.join, "--out", tmp_path / "out")
    cluster.until(lambda: folder_digest(tmp_path / "out") in cluster.digests().values())


def test_a_trainer_that_pushes_against_the_rest_is_left_out_told_and_marked_until_it_stops(cluster):
    cluster.init(start_trainers=3, lr=1e-4, inner_steps=1, slack_seconds=30.0)
    bootstrap, flag = cluster.bootstrap(), cluster.folder / "backwards"
    flag.touch()
    honest = [cluster.add("train", name, prepare=[saboteurs.drift]) for name in "ab"]
    rebel = cluster.add("train", "rebel", prepare=[partial(saboteurs.drift, flag)])
    cluster.until(lambda: "our recent contributions are left out" in rebel.log)
    status = cluster.status()
    assert {row["id"] for row in status["contributors"] if row["left_out"]} == {rebel.id}
    assert {row["id"] for row in status["contributors"] if "left out" in row["marks"]} == {rebel.id}
    assert {(row["id"], row["reason"]) for row in status["left_out"]} == {(rebel.id, strikes.REASON)}

    # Each version records the strikes, so they outlast the loss of the outer state.
    bootstrap.kill()
    known = bootstrap.events("verified")[-1]["round"]
    bootstrap.start()
    cluster.advance(3, rebel)
    # Over the outage their private drift averages out, so an honest one may pass for a copy in one round.
    cluster.until(lambda: [event["left_out"] for event in bootstrap.events("verified")][-2:] == [1, 1])
    later = [event for event in bootstrap.events("verified") if event["round"] > known]
    assert all(event["left_out"] for event in later if event["contributions"] == 3) and later

    flag.unlink()
    cluster.until(
        lambda: [(e["contributions"], e["left_out"]) for e in bootstrap.events("verified")][-1] == (3, 0)
    )
    assert not any("are left out" in peer.log for peer in honest)
    cluster.digests()


def test_a_run_with_a_fixed_rate_follows_the_crowd_once_it_is_amended(cluster):
    cluster.init(start_trainers=2, lr=1e-5, max_crowd=0, slack_seconds=30.0)
    cluster.bootstrap()
    a, b = (cluster.add("train", name) for name in "ab")
    cluster.advance(2, a, b)
    assert cluster.status()["crowd"] is None and a.events("trained")[-1]["lr"] == 1e-5
    assert "lr goes from 1e-05 to 3.5e-05" in cluster.command("amend", cluster.run, "--max-crowd", 8)
    cluster.until(lambda: all(peer.events("trained")[-1]["lr"] > 1.25 * 3.5e-5 for peer in (a, b)))
    assert re.search(
        r"a crowd of [12]\S* counts: the rate is \S+, from lr 3.5e-05",
        cluster.command("status", cluster.join),
    )
    assert b.stop() == 0
    cluster.until(lambda: a.events("trained")[-1]["lr"] == 3.5e-5)
    cluster.digests()


def test_own_loops_join_a_dithered_run_and_end_on_its_sealed_weights(cluster):
    cluster.model = cluster.folder / "start.safetensors"
    save_file(dict(loops.network().named_parameters()), cluster.model)
    cluster.init(lr=1e-5, rounds=4, inner_steps=3, start_trainers=2, slack_seconds=60.0)
    cluster.bootstrap()
    out = cluster.folder / "out.safetensors"
    peers = [
        cluster.call(loops.train_in_bf16, cluster.join, cluster.folder / f"home{seed}", seed, f"{out}{seed}")
        for seed in (1, 2)
    ]
    assert [peer.wait() for peer in peers] == [0, 0], [peer.log for peer in peers]
    for peer in peers:
        result = json.loads(peer.log.splitlines()[-1])
        assert (result["round"], result["digest"]) == (4, cluster.status()["digest"]) and result[
            "steps"
        ] >= 12
    before, after = loops.network(), loops.network()
    after.load_state_dict(load_file(f"{out}1"))
    losses = [sum(loops.loss_of(model, seed).item() for seed in range(20)) for model in (before, after)]
    assert losses[1] < losses[0]
