import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.swarm.inspection import commits, contributors, folder_digest, http

DIAL_OUT_ONLY = ("--listen", "none")


def remote_ports(peer):
    (daemon,) = peer.daemons()
    return {
        connection.raddr.port if connection.raddr else None for connection in daemon.net_connections("tcp")
    }


def test_patches_reach_an_inference_peer_that_is_connected_to_no_trainer(cluster, tmp_path):
    cluster.init(start_trainers=2)
    bootstrap = cluster.bootstrap()
    server = cluster.add("serve", "server", "--evaluate-every", 4, *DIAL_OUT_ONLY)
    hook = f"echo switched >> {tmp_path / 'updates'}"
    follower = cluster.add(
        "follow", "follower", "--out", tmp_path / "live", "--on-update", hook, *DIAL_OUT_ONLY
    )
    cluster.until(lambda: server.round == follower.round == 0)
    trainers = [cluster.add("train", name, *DIAL_OUT_ONLY) for name in "ab"]
    cluster.advance(6, *trainers, server, follower)

    (port,) = [c.laddr.port for c in bootstrap.daemons()[0].net_connections("tcp") if c.status == "LISTEN"]
    assert [remote_ports(peer) for peer in (server, *trainers)] == [{port}] * 3
    assert contributors(commits(bootstrap)[0]) == {trainer.id for trainer in trainers}
    cluster.until(lambda: server.events("evaluated"))
    peers = {peer["id"]: peer for peer in cluster.status()["peers"]}
    assert sorted(peer["role"] for peer in peers.values()) == [
        "bootstrap",
        *["inference"] * 2,
        *["trainer"] * 2,
    ]
    assert peers[server.id]["score"]["accuracy"] in [
        event["accuracy"] for event in server.events("evaluated")
    ]

    cluster.command("amend", cluster.run, "--end")
    assert [trainer.wait() for trainer in trainers] == [0, 0]
    status = cluster.status()
    last = status["round"]
    cluster.until(lambda: server.round == follower.round == last)
    digests = cluster.digests()
    assert status["ended"] and status["digest"] == digests[last]
    assert len(set(digests.values())) == last + 1
    assert folder_digest(tmp_path / "live") == digests[last]
    assert "switched" in (tmp_path / "updates").read_text()

    model = AutoModelForCausalLM.from_pretrained(tmp_path / "live", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "live")
    prompt = tokenizer("Which is smaller, 82 or", return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    with http(server) as client:
        assert client.get("/health").json()["digest"] == digests[last]
        request = {
            "model": cluster.model.name,
            "prompt": prompt[0].tolist(),
            "max_tokens": 6,
            "temperature": 0,
        }
        text = client.post("/v1/completions", json=request).json()["choices"][0]["text"]
    assert text == tokenizer.decode(expected, skip_special_tokens=True)
    assert server.stop(signal.SIGINT) == bootstrap.stop() == 0


@pytest.mark.parametrize(("exchange", "voters"), [("dense", 1), ("pulse-fp32", 5)])
def test_every_exchange_keeps_replicas_identical(cluster, exchange, voters):
    names = ["a", "b", "c", "d"][: voters - 1]
    cluster.init(
        exchange=exchange, rounds=5, start_trainers=2, voters=["bootstrap", *map(cluster.identify, names)]
    )
    bootstrap = cluster.bootstrap()
    trainers = [cluster.add("train", name) for name in "ab"]
    for name in names[2:]:
        cluster.bootstrap(name)
    cluster.until(lambda: all("has ended" in trainer.log for trainer in trainers))
    assert [len(trainer.events("commit")) for trainer in trainers] == [5, 5]
    assert len(set(cluster.digests().values())) == 5
    sent = [event["sent"] for event in trainers[0].events("trained") if event["contribution_bytes"]]
    assert (min(sent) > 0.999) == (exchange == "dense")
    cluster.until(lambda: len(commits(bootstrap)) >= 5)
    assert len(commits(bootstrap)) == 5


def test_verifiers_alone_seal_an_open_gated_run(cluster):
    cluster.init(exchange="pulse", open=True, verifiers=[cluster.identify("verifier")])
    bootstrap = cluster.bootstrap()
    for_inference_only = cluster.command("invite", cluster.run, "--role", "inference")
    trainer = cluster.add("train", "stranger", join=for_inference_only)
    auditor = cluster.add("verify", "auditor")
    cluster.advance(3, trainer, auditor)
    assert cluster.status()["sealed_round"] == 0 and "so it audits" in auditor.log

    cluster.add("verify", "verifier")
    server = cluster.add("serve", "server")
    cluster.advance(3, server)
    first, *_ = cluster.until(lambda: [c["sealed"] for c in commits(bootstrap) if "sealed" in c])
    assert first["base"] == 0 and first["round"] >= 3
    assert cluster.digests()[first["round"]] == first["digest"].hex()
