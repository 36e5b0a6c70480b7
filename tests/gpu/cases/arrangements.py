"""Master weights, gradients and the optimizer on the card, on the host and on disk."""

import gc
import io

import pytest
import torch

from pulse_swarm.rl import logprobs, offload
from pulse_swarm.rl.arrangement import ARRANGEMENTS
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings, StepFailed
from pulse_swarm.rl.rollouts import Group, Rollout
from pulse_swarm.tasks.task import Example, Task

LR = 1e-6
EXAMPLE = Example([{"role": "user", "content": "ab"}], "")


class Parity(Task):
    name, max_new_tokens = "parity", 8

    def examples(self, seed):
        while True:
            yield EXAMPLE

    def reward(self, example, text):
        return float(sum(text.encode()) % 5)


@pytest.fixture
def learner(tiny_model, tmp_path, monkeypatch):
    """Its steps have several micro-batches, each of several chunks, and its tensors several blocks."""
    monkeypatch.setattr(offload, "BLOCK", 4096)
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 10 * 263)

    def make(arrangement, **settings):
        settings = GrpoSettings(LR, prompts_per_step=1, group_size=4, max_grad_norm=0.1, **settings)
        made = GrpoLearner(tiny_model, Parity(), settings, "cuda", 0, None, arrangement, tmp_path)
        made._reader.micro_batch_tokens = 24
        noise = torch.Generator().manual_seed(0)
        for _, weight in sorted(made.weights.items()):  # as the dithered exchange does
            weight.mul_((1 + (torch.rand(weight.shape, generator=noise) - 0.5) / 128).to(weight.device))
        return made

    return make


def groups(seed):
    tokens = torch.randint(4, 130, (4, 8), generator=torch.Generator().manual_seed(seed)).tolist()
    return [Group(EXAMPLE, [Rollout([5, 6, 7], own, [-5.0] * 8) for own in tokens])]


def flat(weights):
    return torch.cat([weight.detach().cpu().flatten() for _, weight in sorted(weights.items())])


def shows_its_weights(learner):
    with learner._master.rounded():
        return torch.equal(flat(dict(learner._model.named_parameters())), flat(learner.weights).bfloat16())


def two_steps(learner):
    """How far they move each weight, and their gradients' norms."""
    start = flat(learner.weights)
    norms = [learner.step(groups(seed)).grad_norm for seed in range(2)]
    assert shows_its_weights(learner)
    return flat(learner.weights) - start, norms


def test_every_arrangement_gives_the_same_update(learner):
    results = {each: two_steps(learner(each, optimizer="adamw", kl_coefficient=0.1)) for each in ARRANGEMENTS}
    expected, norms = results["device"]
    assert expected.abs().mean() > LR / 2 and torch.equal(results["host"][0], results["disk"][0])
    for moved, own_norms in results.values():
        assert (moved - expected).norm() < 0.03 * expected.norm()
        assert own_norms == pytest.approx(norms, rel=0.01)


def test_8_bit_state_rounds_no_worse_on_the_host_and_moves_between_arrangements(learner, tmp_path):
    exact, on_card, on_disk = learner("device", optimizer="adamw"), learner("device"), learner("disk")
    expected = two_steps(exact)[0]
    errors = [(two_steps(each)[0] - expected).norm() / expected.norm() for each in (on_card, on_disk)]
    assert errors[1] < 1.2 * errors[0] < 0.2
    with open(tmp_path / "optimizer", "wb") as file:
        on_card.save_optimizer(file)
    on_disk.load_optimizer(tmp_path / "optimizer")
    on_disk.save_optimizer(saved := io.BytesIO())
    assert saved.getvalue() == (tmp_path / "optimizer").read_bytes()


@pytest.mark.parametrize("arrangement", ["split", "host"])
def test_only_changed_weights_go_to_the_card_and_a_failed_step_leaves_it_right(learner, arrangement, card):
    each = learner(arrangement)
    before = flat(each.weights)
    each.step(groups(0))
    changed = (flat(each.weights).bfloat16() != before.bfloat16()).sum()
    with card.counting() as counts, each._master.rounded():
        assert 0 < changed < len(before) / 20
    assert counts["bytes_up"] == 6 * changed and not counts["bytes_down"]

    before = flat(each.weights)
    hook = each._model.model.embed_tokens.weight.register_hook(lambda gradient: gradient * torch.inf)
    with pytest.raises(StepFailed, match="not finite"):
        each.step(groups(1))
    hook.remove()
    assert torch.equal(flat(each.weights), before) and shows_its_weights(each)
    assert each.step().grad_norm > 0 and shows_its_weights(each)


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
def test_sampling_has_the_room_of_the_gradients(learner, arrangement, card):
    gc.collect()
    before, each = card.used, learner(arrangement)
    each.step(groups(0))
    with each._master.rounded():
        held = card.used - before
    parameters, table = len(flat(each.weights)), each.weights["model.embed_tokens.weight"].numel()
    # The embeddings' optimizer state is FP32, and so is that of the tensors with under 4,096 entries.
    small = sum(weight.numel() for weight in each.weights.values() if weight.numel() < 4096)
    expected = 8 * parameters + 6 * (table + small) if arrangement == "device" else 2 * parameters
    assert held == pytest.approx(expected, rel=0.02)
