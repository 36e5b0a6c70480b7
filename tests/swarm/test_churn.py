import re
import signal

import torch
from safetensors.torch import load_file

from pulse_swarm.storage.home import Home
from pulse_swarm.trainer.stop_record import RECORD, Parked, ParkedDithered
from tests.swarm import saboteurs
from tests.swarm.inspection import commits, contributors, folder_digest, http


def test_a_gated_run_outlives_every_trainer_on_a_pruned_log(cluster, tmp_path):
    cluster.init(min_round_seconds=0.0, inner_steps=1, exchange="pulse-fp32")
    bootstrap = cluster.bootstrap(prepare=[saboteurs.prune_at_once])
    first = cluster.add("train", "first")
    cluster.advance(15, first, bootstrap)
    oldest = bootstrap.home / "payloads" / commits(bootstrap)[0]["entries"][0]["payload"]["id"].hex()
    cluster.until(lambda: not oldest.exists())
    first.kill()

    status = cluster.status()
    sealed, digests = status["sealed_round"], cluster.digests()
    server = cluster.add("serve", "server")
    pinned = cluster.add("serve", "pinned", "--round", status["snapshot_round"])
    cluster.command("export", cluster.join, "--out", tmp_path / "out", "--round", sealed)
    assert folder_digest(tmp_path / "out") == digests[sealed]
    assert "pruned" in cluster.failure("export", cluster.join, "--out", tmp_path / "old", "--round", 1)
    cluster.until(lambda: server.round >= sealed and pinned.round > 0)

    second = cluster.add("train", "second")
    cluster.advance(5, second, server)
    assert "starting afresh from round" in second.log and second.events("commit")[0]["round"] > 5
    with http(pinned) as client:
        assert client.get("/health").json()["digest"] == digests[status["snapshot_round"]]

    for peer in (second, server, bootstrap):
        assert peer.stop() == 0
    digests = cluster.digests()
    for peer in (second, server, bootstrap):
        said = cluster.command("export", peer.home, "--out", tmp_path / f"from-{peer.name}")
        round = int(re.search(r"wrote round (\d+)", said)[1])
        assert round >= server.round - 1
        assert folder_digest(tmp_path / f"from-{peer.name}") == digests[round]


def test_every_peer_stops_and_starts_again(cluster):
    cluster.init(start_trainers=2)
    bootstrap = cluster.bootstrap()
    clean, crashed, server = (
        cluster.add("train", "clean"),
        cluster.add("train", "crashed"),
        cluster.add("serve", "s"),
    )
    cluster.advance(4, clean, crashed, server)
    assert "another peer is using" in cluster.failure("train", cluster.join, "--home", clean.home)

    assert clean.stop(signal.SIGINT) == 0
    for peer in (crashed, server, bootstrap):
        peer.kill()
    parked = Home(clean.home).load(RECORD, ParkedDithered)

    for peer in (clean, crashed, server, bootstrap):
        peer.start()
    cluster.advance(5, clean, crashed, server)
    assert f"resuming after round {parked.round}" in clean.log and "resuming" not in crashed.log
    assert not (clean.home / RECORD).exists()
    cluster.until(lambda: contributors(commits(bootstrap)[-1]) == {clean.id, crashed.id})

    for peer in (clean, bootstrap):
        peer.daemons()[0].kill()
    cluster.advance(4, clean, crashed, server)
    assert "starting it again" in clean.log and "starting it again" in bootstrap.log
    assert len(cluster.digests()) > 12


def test_a_very_slow_trainer_still_contributes(cluster):
    cluster.init(start_trainers=2, slack_seconds=0.2)
    bootstrap = cluster.bootstrap()
    fast, slow = cluster.add("train", "fast"), cluster.add("train", "slow", prepare=[saboteurs.step_slowly])
    cluster.advance(2, fast, slow)
    cluster.until(lambda: sum(slow.id in contributors(commit) for commit in commits(bootstrap)) >= 4)
    cluster.until(lambda: any(contributors(commit) == {fast.id} for commit in commits(bootstrap)))

    def offered_before_any_step(event):
        began = event["time"] - event["seconds"]
        return event["contribution_bytes"] and event["stepped_at"] - began < saboteurs.SLOW_STEP_SECONDS

    cluster.until(lambda: any(map(offered_before_any_step, slow.events("trained"))))
    assert {event["left_out"] for event in bootstrap.events("verified")} == {0}
    cluster.digests()


def test_a_gated_trainer_resynchronises_when_its_state_goes_wrong_and_resumes_after_a_stop(cluster):
    cluster.init(exchange="pulse", start_trainers=3)
    cluster.bootstrap()
    honest = [cluster.add("train", name) for name in "ab"]
    faulty = cluster.add("train", "faulty", prepare=[saboteurs.flip_a_bit_in_round_three])
    server = cluster.add("serve", "server", prepare=[saboteurs.damage_served_weights_once])
    cluster.until(lambda: "resynchronising" in faulty.log and "staying at round" in server.log)
    last = cluster.advance(5, faulty, server, *honest)
    # A trainer that lags may come back by a snapshot, and so skip that very round.
    mended = next(event for event in faulty.events("commit") if event["round"] >= last)
    cluster.until(lambda: mended["round"] in cluster.digests(leaving_out=[faulty]))
    assert mended["digest"] == cluster.digests(leaving_out=[faulty])[mended["round"]]

    stopped = honest[0]
    assert stopped.stop(signal.SIGINT) == 0
    parked = Home(stopped.home).load(RECORD, Parked)
    errors = load_file(stopped.home / "payloads" / parked.error.id.hex())
    assert any(torch.count_nonzero(tensor) for tensor in errors.values())
    cluster.advance(2, stopped.start())
    assert f"resuming after round {parked.round}" in stopped.log and not (stopped.home / RECORD).exists()
    cluster.digests(leaving_out=[faulty])
