"""The ranks of torch.distributed jobs. They meet through a file, and talk over gloo on loopback."""

import json
import os
import signal
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import pulse_swarm
from pulse_swarm.integrations import ranks
from tests.swarm.loops import network


def start(cluster, name, function, *arguments):
    """Two ranks, whose peer has the home `name`."""
    home = cluster.folder / name
    return [cluster.call(run_rank, rank, function, cluster.join, home, *arguments) for rank in (0, 1)]


def run_rank(rank, function, join, home, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    meeting = f"file://{home}.meeting"
    dist.init_process_group("gloo", meeting, timedelta(seconds=100), world_size=2, rank=rank)
    function(rank, join, home, *arguments)


def shard(model):
    fully_shard(model[0])
    return fully_shard(model)


def whole(model):
    named = ((name.removeprefix("module."), p.detach()) for name, p in model.named_parameters())
    return {name: (p.full_tensor() if isinstance(p, DTensor) else p).bfloat16() for name, p in named}


def half_loss(model, seed, rank, offset=0):
    """This rank's half of `loops.loss_of`."""
    points = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed)).chunk(2)[rank].bfloat16()
    output = model(points.to(next(model.parameters()).dtype))
    return (output.float() - offset - points[:, :1] * points[:, 1:2]).square().mean()


def train(rank, join, home, kind, seed, dtype, offset):
    model = network().to(dtype)
    torch.nn.init.zeros_(model[0].weight)  # the run's weights must replace these, on every rank
    model = shard(model) if kind == "fsdp" else DistributedDataParallel(model)
    inner, steps = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), 0
    with pulse_swarm.SwarmOptimizer(model, inner, join, home=home) as optimizer:
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        while not optimizer.ended:
            optimizer.zero_grad()
            loss = half_loss(model, 1000 * seed + steps, rank, offset)
            loss.backward()
            optimizer.step()
            schedule.step()
            steps += 1
    save_file(weights := whole(model), f"{home}.{rank}.safetensors")
    print(json.dumps([optimizer.round, steps, pulse_swarm.digest(weights).hex()]))


def lose_a_rank(rank, join, home, victim):
    """It dies where the other is about to wait for it in `step`, outside any collective."""
    model = shard(network())
    optimizer = pulse_swarm.SwarmOptimizer(model, torch.optim.SGD(model.parameters()), join, home=home)
    half_loss(model, 0, rank).backward()
    if rank == victim:
        while not os.path.exists(f"{home}.ready"):
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    Path(f"{home}.ready").touch()
    ranks.SILENCE_SECONDS, ranks._PARTING_SECONDS = 1, 0
    with pytest.raises(pulse_swarm.PulseError, match=f"rank {victim} has died"):
        while True:  # rank 0 needs the other only at the end of a round
            optimizer.step()
    assert rank or optimizer._trainer.outbox.fresh == 0, "the stop record claims steps that it does not hold"


def publish(rank, join, home):
    """The model is sharded only after the Publisher is made, as transformers' Trainer does it."""
    model = network().float()
    with pytest.raises(pulse_swarm.PulseError, match="takes a Publisher"):  # which only rank 0 finds out
        pulse_swarm.SwarmOptimizer(model, torch.optim.SGD(model.parameters()), join, home=home)
    with pulse_swarm.Publisher(model, join, home=home) as publisher:
        optimizer = torch.optim.SGD(shard(model).parameters(), lr=0.1)
        for step in range(2):
            half_loss(model, step, rank).backward()
            optimizer.step()
            expected = pulse_swarm.digest(whole(model)).hex()
            with torch.no_grad():
                half_loss(model, step, rank)  # as sampling does, this leaves part of the model unsharded
            publisher.publish()
            print(json.dumps([publisher.flush(), expected]), flush=True)
    if rank == 0:  # alone, it can publish a whole model and is refused a sharded one
        ranks.SILENCE_SECONDS, plain = 1, network()
        with pulse_swarm.Publisher(plain, join, home=home) as publisher:
            publisher.publish()
            print(json.dumps([publisher.flush(), pulse_swarm.digest(whole(plain)).hex()]))
            publisher._module = model
            with pytest.raises(pulse_swarm.PulseError, match="rank 1 has no Publisher"):
                publisher.publish()
        ranks._made.clear()  # as in a process that torchrun has started again
        with pytest.raises(pulse_swarm.PulseError, match="last attempt's store"):
            pulse_swarm.Publisher(plain, join, home=home)
