"""What the other cases rely on: the device refuses what CUDA refuses, and its counts are right."""

import pytest
import torch

from pulse_kernels import backend
from pulse_swarm.rl import rollouts
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.tasks.task import load_task


def test_devices_do_not_mix():
    ones = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(3, device="cuda", generator=torch.Generator())
    assert (ones * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


def test_memory_and_the_bus_are_counted(card):
    before = card.used
    with card.counting() as counts, card.leaving(6000):
        values = torch.ones(1000).to("cuda:1")
        with pytest.raises(torch.OutOfMemoryError):
            values * 2
        with pytest.raises(RuntimeError, match="cuda:0 and cuda:1"):
            values[:1] + torch.ones(1, device="cuda")
        assert values[:10].sum().item() == 10 and values[:5].tolist() == [1] * 5
    assert (counts["syncs"], counts["bytes_up"], counts["bytes_down"]) == (3, 4000, 20)
    del values
    assert card.used <= before + 4


def test_tritons_kernels_run_on_the_device_of_their_tensors():
    assert backend.check(f"cuda:{torch.cuda.device_count() - 1}").name == "triton"


def test_a_trainer_on_the_second_card_leaves_the_first_alone(tiny_model, card):
    """A context there would take 0.6 GB from its own trainer."""
    card.opened.clear()
    GrpoLearner(tiny_model, load_task("smaller-number"), GrpoSettings(1e-3, 2), "cuda:1", 0).step()
    assert card.opened == {1}


def test_a_planted_mix_up_is_caught(tiny_model, monkeypatch):
    def draw_on_the_host(probabilities, generator, count=1):
        return torch.searchsorted(probabilities.cumsum(-1), torch.rand(len(probabilities), count) * 0.99)

    def step(device):
        return GrpoLearner(tiny_model, load_task("smaller-number"), GrpoSettings(1e-3, 2), device, 0).step()

    monkeypatch.setattr(rollouts, "draw", draw_on_the_host)
    step("cpu")
    with pytest.raises(RuntimeError, match="device"):
        step("cuda")
