"""Every kind of peer on a GPU, among peers on the CPU."""

import json
import os
import re
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import save_file

import pulse_swarm
from pulse_swarm.net.transfer.transfer import Transfer
from tests.swarm import loops
from tests.swarm.inspection import commits, contributors, http

ROOT = Path(__file__).parents[3]


def test_a_mixed_swarm_agrees(cluster, with_gpu):
    """Each seal needs both verifiers, one on the CPU and one on a GPU."""
    verifiers = ["bootstrap", cluster.identify("verifier")]
    cluster.init(exchange="dither", rounds=2, start_trainers=2, slack_seconds=100.0, verifiers=verifiers)
    bootstrap = cluster.bootstrap()
    verifier = cluster.add("verify", "verifier", prepare=with_gpu)
    server = cluster.add("serve", "server", prepare=with_gpu)
    trainers = [
        cluster.add("train", "gpu", prepare=with_gpu),
        cluster.add("train", "cpu", "--device", "cpu"),
    ]
    cluster.until(lambda: all(peer.round == 2 for peer in (*trainers, verifier, server)))
    assert "training on cuda" in trainers[0].log and "training on cpu" in trainers[1].log
    assert "arrangement: device" in trainers[0].log and "outer state: device" in verifier.log
    assert contributors(commits(bootstrap)[0]) == {trainer.id for trainer in trainers}
    digests = cluster.digests()
    verified = [(event["digest"], event["left_out"]) for event in bootstrap.events("verified")]
    assert [digest for digest, left_out in verified if not left_out] == [digests[1], digests[2]]
    assert digests[1] != digests[2] and all("fail their check" not in peer.log for peer in cluster.peers)
    with http(server) as client:
        assert client.get("/health").json()["digest"] == digests[2]
        request = {"model": cluster.model.name, "prompt": "Which is smaller, ", "max_tokens": 2, "n": 2}
        assert len(client.post("/v1/completions", json=request).json()["choices"]) == 2


def as_in_the_container(environment):
    """Also prints each of the model's files that is not in the store when it is asked for."""
    os.environ.update(environment)
    fetch_all = Transfer.fetch_all

    async def noting(self, wanted, what, *rest, **options):
        if what == "the model" and not all(self._store.holds(ref) for ref, _ in wanted):
            print("downloading the model", flush=True)
        return await fetch_all(self, wanted, what, *rest, **options)

    Transfer.fetch_all = noting


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it takes two GPUs")
def test_the_compose_file_runs_a_trainer_on_each_card_from_one_download(cluster, with_gpu):
    """There is no container. Its command runs here, with its variables, and a folder for its volume."""
    service = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["trainer"]
    (volume,), image = service["volumes"], (ROOT / "Dockerfile").read_text()
    mount, data = volume.partition(":")[2], cluster.folder / "volume"
    settings = dict(re.findall(r"(\w+)=(\S+)", re.search("^ENV .*", image, re.MULTILINE)[0]))
    environment = {"XDG_DATA_HOME": settings["XDG_DATA_HOME"].replace(mount, str(data))}
    command = [re.sub(r"\$\{PULSE_SWARM_DEVICE.*", "cuda:0,cuda:1", word) for word in service["command"]]

    cluster.init(exchange="pulse", start_trainers=2, slack_seconds=100.0, inner_steps=1)
    bootstrap = cluster.bootstrap()
    line = cluster.command("invite", cluster.run, "--uses", 2, "--line", "uvx", "--repository", "/repo@v1")
    variable, code = line.split()[0].split("=", 1)
    assert variable in service["environment"]
    environment[variable] = code
    flags = ("--arrangement", "host", "--metrics", cluster.folder / "card.jsonl")
    both = cluster.spawn(*command, *flags, prepare=[*with_gpu, partial(as_in_the_container, environment)])
    both.expected = True
    cluster.until(lambda: len(commits(bootstrap)) >= 2 and both.log.count(": round 1") >= 2)
    psutil.Process(both.process.pid).children()[-1].kill()
    cluster.until(lambda: both.log.count(": training on") == 3)
    seen = both.log.count("cuda:1: round")
    cluster.until(lambda: both.log.count("cuda:1: round") > seen)
    assert "the trainer on cuda:1 has ended with status -9" in both.log
    assert both.stop(signal.SIGINT) == 0, both.log
    assert len(contributors(commits(bootstrap)[0])) == 2 and both.log.count("downloading the model") == 1
    for card in range(2):
        assert re.search(
            f"cuda:{card}: training on cuda:{card} as .*arrangement: host.*state: device", both.log
        ), both.log
    assert len(list(data.rglob("identity.key"))) == len(list(data.rglob("parked"))) == 2, both.log
    assert (cluster.folder / "card-2.jsonl").stat().st_size and "Traceback" not in both.log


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


@pytest.mark.parametrize("exchange", ["dither", "pulse", "publish"])
def test_own_loops_end_on_the_sealed_weights(cluster, with_gpu, exchange):
    cluster.model = cluster.folder / "start.safetensors"
    save_file(dict(loops.network().named_parameters()), cluster.model)
    both = {"rounds": 2, "start_trainers": 2, "slack_seconds": 100.0} if exchange != "publish" else {}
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
