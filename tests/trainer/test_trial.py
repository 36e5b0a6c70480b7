"""The learning experiments run in one process. Their round must be the shipped trainer's, bit for bit."""

import asyncio
from types import SimpleNamespace

import torch

from pulse_swarm import sync
from pulse_swarm.concurrency import Signal
from pulse_swarm.loco import DitheredWeights
from pulse_swarm.rl.grpo import GrpoSettings
from pulse_swarm.rl.loss import Objective, group_advantages
from pulse_swarm.rl.metrics.learning import StepStats
from pulse_swarm.trainer.outbox import Outbox
from scripts.experiments.learning import trial
from scripts.experiments.learning.last_layer import LastLayer
from tests.loco.rounds import make_weights
from tests.trainer.memory import LR, H, SeededSteps
from tests.trainer.test_dithered_round import DitheredSwarm

ROUNDS, NAMES = 5, "ab"
RULE = {"max_crowd": 64, "outer_lr": 1.0, "outer_momentum": 0.5}


async def test_a_trial_steps_from_the_same_weights_as_real_trainers(tmp_path, monkeypatch):
    seen, scatter, move = [], DitheredWeights.scatter, SeededSteps.move

    def noted(steps):
        seen.append((steps._name, steps.taken, sync.digest(steps.weights)))
        return move(steps)

    monkeypatch.setattr(SeededSteps, "move", noted)
    monkeypatch.setattr(DitheredWeights, "scatter", lambda self, settings, seed: scatter(self, settings, 0))
    monkeypatch.setattr(Outbox, "can_step_ahead", property(lambda self: self.offer and self.fresh < H // 2))
    async with DitheredSwarm(tmp_path, rounds=ROUNDS, **RULE) as swarm:
        peers = [swarm.add(name) for name in NAMES]
        for round in range(1, ROUNDS + 1):
            due = min(H * round + H // 2, H * ROUNDS)
            await swarm.until(lambda due=due: all(peer.steps.taken == due for peer in peers))
            await swarm.round(*peers)
        await asyncio.gather(*(peer.task for peer in peers))
        factor = swarm.history.rate_scale(ROUNDS).factor
    shipped, seen[:] = sorted(seen), []

    def learner(settings, seed):
        steps, stats = SeededSteps(NAMES[seed // 1000 % 1000], Signal()), StepStats(0.0, 0.0)
        return SimpleNamespace(
            weights=steps.weights,
            step=lambda: (steps.move(), stats)[1],
            set_lr=lambda lr: None,
            deck=SimpleNamespace(deal=lambda *_: None),
        )

    model = SimpleNamespace(
        base=make_weights(), learner=learner, scores=lambda weights: {"digest": sync.digest(weights)}
    )
    members = (trial.Member(steps=H),) * len(NAMES)
    rows = trial.run(trial.Trial("dither", members, 0.5, H, ROUNDS, LR, **RULE, score_every=ROUNDS), model)
    assert sorted(seen) == shipped and len(seen) == len(NAMES) * H * ROUNDS
    assert rows[-1]["digest"] == peers[0].exchange.digest != rows[0]["digest"]
    assert rows[-1]["rate"] == factor * LR > 1.3 * LR


def test_the_benchmarks_gradient_is_autograds():
    torch.manual_seed(0)
    features = {"o_proj": torch.randn(24, 16), "norm": torch.randn(24), "head": torch.randn(32, 24) / 4}
    features |= {"train.inputs": torch.randn(40, 16), "train.rest": torch.randn(40, 24)}
    model = LastLayer(features | {"train.label": torch.arange(40) % 32})
    learner = model.learner(GrpoSettings(1e-3, group_size=64), 0)
    visible = model.visible(learner.weights)
    batch = learner.play(learner.deck.draw(5), visible)
    slopes, inputs = learner.gradient(batch)

    rows, weights = [each.group.example.columns["row"] for each in batch], visible.requires_grad_()
    stream = features["train.rest"][rows] + features["train.inputs"][rows] @ weights.T
    logits = torch.rms_norm(stream, (24,), features["norm"], 1e-5) @ features["head"].T
    logprobs = logits.log_softmax(-1).gather(1, torch.tensor([each.tokens for each in batch])).flatten()
    advantages = torch.tensor(group_advantages([s.reward for each in batch for s in each.group.samples], 64))
    Objective().losses(logprobs, logprobs.detach(), advantages).mean().backward()
    assert weights.grad.abs().max() > 1e-3
    torch.testing.assert_close(torch.from_numpy(slopes.T @ inputs), weights.grad)
