"""Every kind of peer on a GPU, among peers on the CPU."""

import json

import pytest
import torch
from safetensors.torch import save_file

import pulse_swarm
from tests.swarm import loops
from tests.swarm.harness import Cluster
from tests.swarm.inspection import commits, contributors, http


@pytest.fixture
def cluster(tmp_path, tiny_model):
    with Cluster(tmp_path, tiny_model) as cluster:
        yield cluster


def test_a_mixed_swarm_agrees(cluster, with_gpu):
    verifiers = [cluster.identify("verifier")]
    cluster.init(exchange="pulse", rounds=2, start_trainers=2, slack_seconds=100.0, verifiers=verifiers)
    bootstrap = cluster.bootstrap()
    verifier = cluster.add("verify", "verifier", prepare=with_gpu)
    server = cluster.add("serve", "server", prepare=with_gpu)
    trainers = [
        cluster.add("train", "gpu", "--outer-state", "device", prepare=with_gpu),
        cluster.add("train", "cpu", "--device", "cpu"),
    ]
    cluster.until(lambda: all(peer.round == 2 for peer in (*trainers, verifier, server)))
    assert "training on cuda" in trainers[0].log and "training on cpu" in trainers[1].log
    assert contributors(commits(bootstrap)[0]) == {trainer.id for trainer in trainers}
    digests = cluster.digests()
    assert digests[1] != digests[2] and all("fail their check" not in peer.log for peer in cluster.peers)
    with http(server) as client:
        assert client.get("/health").json()["digest"] == digests[2]
        request = {"model": cluster.model.name, "prompt": "Which is smaller, ", "max_tokens": 2, "n": 2}
        assert len(client.post("/v1/completions", json=request).json()["choices"]) == 2


def loss_on(model, device, seed):
    points = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed)).to(device, torch.bfloat16)
    return (model(points).float() - points[:, :1] * points[:, 1:2]).square().mean()


def digest_of(model):
    return pulse_swarm.digest(
        {name: p.detach().cpu().bfloat16() for name, p in model.named_parameters()}
    ).hex()


def train(join, home, device):
    model, step = loops.network().to(device), 0
    inner = torch.optim.SGD(model.parameters(), lr=0.05)
    with pulse_swarm.SwarmOptimizer(model, inner, join, home=home) as optimizer:
        while not optimizer.ended:
            optimizer.zero_grad()
            loss_on(model, device, step := step + 1).backward()
            optimizer.step()
    print(json.dumps(digest_of(model)))


def publish(join, home):
    model = loops.network().to("cuda")
    publisher, optimizer = (
        pulse_swarm.Publisher(model, join, home=home),
        torch.optim.SGD(model.parameters(), 0.05),
    )
    for step in range(2):
        loss_on(model, "cuda", step).backward()
        optimizer.step()
        publisher.publish()
        publisher.flush()
    print(json.dumps(digest_of(model)))


@pytest.mark.parametrize("exchange", ["pulse", "publish"])
def test_own_loops_end_on_the_sealed_weights(cluster, with_gpu, exchange):
    cluster.model = cluster.folder / "start.safetensors"
    save_file(dict(loops.network().named_parameters()), cluster.model)
    both = {"rounds": 2, "start_trainers": 2, "slack_seconds": 100.0} if exchange == "pulse" else {}
    cluster.init(exchange=exchange, min_round_seconds=0.0, **both)
    cluster.bootstrap()
    if both:
        peers = [
            cluster.call(train, cluster.join, cluster.folder / device, device, prepare=with_gpu)
            for device in ("cuda", "cpu")
        ]
    else:
        peers = [cluster.call(publish, cluster.join, cluster.folder / "home", prepare=with_gpu)]
    assert not any(peer.wait() for peer in peers), [peer.log for peer in peers]
    printed = {json.loads(line) for peer in peers for line in peer.log.splitlines() if line[0] == '"'}
    assert printed == {cluster.status()["digest"]} != {digest_of(loops.network())}
