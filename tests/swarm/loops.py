"""Training loops as users write them. Each runs as a process of the cluster, and prints what a test checks."""

import json
import runpy
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import pulse_swarm
from pulse_swarm.trainer import lifecycle

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, *arguments):
    if "trl" in name:
        import_module("tests.adapters")  # TRL imports PEFT
    sys.argv = [name, *map(str, arguments)]
    torch.manual_seed("--join" in arguments)  # a joiner starts with other weights than the run's
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)).bfloat16()


def loss_of(model, seed):
    points = torch.randn(64, 8, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return (model(points).float() - points[:, :1] * points[:, 1:2]).square().mean()


def digest_of(model):
    return pulse_swarm.digest({name: p.detach().bfloat16() for name, p in model.named_parameters()}).hex()


def train_in_bf16(join, home, seed, out):
    """SGD with a schedule and a closure, on a wrapped BF16 module."""
    model = network()
    torch.nn.init.zeros_(model[0].weight)  # the run's weights must replace these
    wrapped = torch.nn.ModuleDict({"module": model})
    inner = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    place = "disk" if seed % 2 else "device"
    with pulse_swarm.SwarmOptimizer(wrapped, inner, join, home=home, outer_state=place) as optimizer:
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = 0
        while not optimizer.ended:

            def closure(step=step):
                optimizer.zero_grad()
                loss = loss_of(model, 1000 * seed + step)
                loss.backward()
                return loss

            optimizer.step(closure)
            schedule.step()
            step += 1
        save_file(dict(model.named_parameters()), out)
        print(json.dumps({"round": optimizer.round, "steps": step, "digest": digest_of(model)}))


def train_with_a_scaler(join, home):
    """Print how far a fused optimizer moves a bias, first on an overflow. Then move the module."""
    model, scaler = network().float(), torch.amp.GradScaler("cpu")
    inner, bias = torch.optim.SGD(model.parameters(), lr=0.5, fused=True), model[2].bias
    with pulse_swarm.SwarmOptimizer(model, inner, join, home=home) as optimizer:
        for slope in (float("inf"), 1.0):
            before = bias.item()
            optimizer.zero_grad()
            scaler.scale(slope * bias.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            print(json.dumps([before - bias.item()]))
        model.double()
        with pytest.raises(pulse_swarm.PulseError, match="has moved"):
            optimizer.step()


def end_badly(join, home):
    async def finish(*_):
        raise pulse_swarm.PulseError("the last round is not sealed")

    lifecycle.finish, model = finish, network()
    optimizer = pulse_swarm.SwarmOptimizer(model, torch.optim.SGD(model.parameters()), join, home=home)
    with pytest.raises(pulse_swarm.PulseError, match="not sealed"), optimizer:
        while not optimizer.ended:
            optimizer.step()
        optimizer._background._thread.join()  # as while a program saves its model
    optimizer.close()


def publish(join, home, first, last):
    """Publish a version of its own for each number. The last one is left for the exit to flush."""
    model = network().float()
    publisher = pulse_swarm.Publisher(model, join, home=home)
    for number in range(first, last + 1):
        with torch.no_grad():
            generator = torch.Generator().manual_seed(number)
            for parameter in model.parameters():
                parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.01)
        publisher.publish()
        print(json.dumps([publisher.flush() if number < last else None, digest_of(model)]), flush=True)
