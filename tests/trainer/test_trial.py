"""The learning experiments run in one process. Their round must be the shipped trainer's, bit for bit."""

import asyncio
from types import SimpleNamespace

from pulse_swarm import sync
from pulse_swarm.concurrency import Signal
from pulse_swarm.loco import DitheredWeights
from pulse_swarm.trainer.outbox import Outbox
from scripts.experiments.learning import trial
from tests.trainer.memory import LR, H, SeededSteps
from tests.trainer.test_dithered_round import DitheredSwarm

ROUNDS, NAMES = 5, "ab"


async def test_a_trial_steps_from_the_same_weights_as_real_trainers(tmp_path, monkeypatch):
    seen, scatter, move = [], DitheredWeights.scatter, SeededSteps.move

    def noted(steps):
        seen.append((steps._name, steps.taken, sync.digest(steps.weights)))
        return move(steps)

    monkeypatch.setattr(SeededSteps, "move", noted)
    monkeypatch.setattr(DitheredWeights, "scatter", lambda self, settings, seed: scatter(self, settings, 0))
    monkeypatch.setattr(Outbox, "can_step_ahead", property(lambda self: self.offer and self.fresh < H // 2))
    async with DitheredSwarm(tmp_path, rounds=ROUNDS) as swarm:
        peers = [swarm.add(name) for name in NAMES]
        for round in range(1, ROUNDS + 1):
            due = min(H * round + H // 2, H * ROUNDS)
            await swarm.until(lambda due=due: all(peer.steps.taken == due for peer in peers))
            await swarm.round(*peers)
        await asyncio.gather(*(peer.task for peer in peers))
    shipped, seen[:] = sorted(seen), []

    def learner(lr, prompts, samples, seed):
        steps = SeededSteps(NAMES[seed % 100], Signal())
        return SimpleNamespace(weights=steps.weights, step=steps.move)

    model = SimpleNamespace(learner=learner, scores=lambda weights: {"digest": sync.digest(weights)})
    members = (trial.Member(steps=H),) * len(NAMES)
    rows = trial.run(trial.Trial("dither", members, 0.5, H, ROUNDS, LR, score_every=ROUNDS), model)
    assert sorted(seen) == shipped and len(seen) == len(NAMES) * H * ROUNDS
    assert rows[-1]["digest"] == peers[0].exchange.digest != rows[0]["digest"]
