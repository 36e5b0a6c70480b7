import json
import math
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM

from pulse_swarm.rl.metrics.advice import likely_cause, no_signal
from pulse_swarm.rl.metrics.learning import Learning, StepStats
from pulse_swarm.rl.metrics.samples import ScoredCompletion, ScoredGroup, append_samples
from pulse_swarm.tasks.task import Example
from tests.rl.architectures import save_architecture
from tests.rl.test_grpo import MixedTask, record_rollouts, trainer_for

EXAMPLE = Example([{"role": "user", "content": "2+2 \ud83d, سلام"}], "4", "Answer: ")


def group_of(*rewards, cut_off=False):
    samples = [ScoredCompletion("4\n", 3, cut_off, r + 0.5, {"exact": r, "format": 1.0}) for r in rewards]
    return ScoredGroup(EXAMPLE, samples)


def stock_logprobs(folder, weights, rollouts):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.load_state_dict({name: w.bfloat16().float() for name, w in weights.items()}, strict=False)
    found = []
    for rollout in rollouts:
        logits = model(torch.tensor([[*rollout.prompt, *rollout.tokens]])).logits[
            0, len(rollout.prompt) - 1 :
        ]
        found += logits.log_softmax(-1)[range(len(rollout.tokens)), rollout.tokens].tolist()
    return found


@pytest.mark.parametrize("kl_coefficient", [0, 0.1])
def test_a_steps_figures_equal_a_stock_models(kl_coefficient, tmp_path, monkeypatch):
    folder, task, rollouts = save_architecture("llama", tmp_path), MixedTask(), record_rollouts(monkeypatch)
    settings = {"prompts_per_step": 3, "group_size": 6, "max_grad_norm": 1e9}
    trainer = trainer_for(folder, task, kl_coefficient=kl_coefficient, **settings)
    trainer.tokenizer.end_tokens = frozenset(range(0, 300, 3))
    base = {name: weight.clone() for name, weight in trainer.weights.items()}
    theta = {name: weight * 1.3 for name, weight in base.items()}
    trainer.load(theta)
    found = Learning.of([trainer.step()])

    now, before = stock_logprobs(folder, theta, rollouts), stock_logprobs(folder, base, rollouts)
    kl = statistics.mean(math.exp(b - n) - (b - n) - 1 for n, b in zip(now, before, strict=True))
    assert found.kl == (pytest.approx(kl, rel=1e-3) if kl_coefficient else None) and kl > 1e-3
    assert found.entropy == pytest.approx(-statistics.mean(now), rel=1e-4)
    assert found.rewards == {"correct": pytest.approx(statistics.mean(task.given))}
    assert found.signal == pytest.approx(2 / 3)  # one of the three prompts always scores the same
    assert found.length == pytest.approx(len(now) / 18)
    assert 0 < found.cut_off == sum(rollout.tokens[-1] % 3 > 0 for rollout in rollouts) / 18 < 1
    norm = math.hypot(*(weight.grad.norm() for weight in trainer.weights.values()))
    assert found.grad_norm == pytest.approx(norm, rel=1e-4)


def test_steps_sum_into_a_round():
    first = StepStats(1.0, 0, [group_of(0, 1), group_of(1, 1)], entropy=2.0, grad_norm=3.0)
    second = StepStats(0.5, 0, [group_of(0, 0, cut_off=True), group_of(0, 0)], entropy=1.0, grad_norm=0.0)
    found = Learning.of([first, second])
    assert found == Learning(0.75, {"exact": 0.375, "format": 1.0}, 0.25, 3, 0.25, 1.5, None, 1.5)
    assert found.describe() == (
        "exact 0.38, format 1.00, signal in 25% of groups, length 3.0, 25% cut off, entropy 1.5, "
        "gradient norm 1.5"
    )
    assert Learning.of([]) == Learning() and Learning().describe() == ""


def test_the_samples_file_has_a_line_for_each_completion(tmp_path):
    for round in (1, 2):
        append_samples(tmp_path / "samples", [group_of(0), group_of(1, 0)], round=round)
    text = (tmp_path / "samples").read_text(encoding="utf-8")
    lines = list(map(json.loads, text.splitlines()))
    assert [(line["round"], line["group"]) for line in lines] == [(r, g) for r in (1, 2) for g in (0, 1, 1)]
    assert "سلام" in text and lines[1] == {
        "version": 1,
        "round": 1,
        "group": 1,
        "prompt": EXAMPLE.messages,
        "prefill": "Answer: ",
        "answer": "4",
        "completion": "4\n",
        "reward": 1.5,
        "rewards": {"exact": 1, "format": 1.0},
        "length": 3,
        "cut_off": False,
    }


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"reward": 1.0, "cut_off": 1.0, "length": 8, "entropy": 0.0}, "full reward"),
        ({"reward": 1.0, "rewards": {"exact": 0.0, "format": 1.0}}, "No completion earns"),
        ({"reward": 0.0, "cut_off": 0.9, "length": 250, "entropy": 1.0}, "cut off at max_new_tokens"),
        ({"reward": 0.5, "cut_off": 1.0, "length": 2, "entropy": 0.001}, "same completion"),
        ({"reward": 0.0, "cut_off": 0.1, "length": 40, "entropy": 1.0}, "No completion earns"),
        ({"reward": 0.5, "entropy": 1.0}, "score the same"),
    ],
)
def test_the_likely_cause_of_no_signal(figures, cause):
    assert cause in likely_cause(Learning(signal=0.0, **figures))


def test_three_quiet_rounds_in_a_row_are_a_warning():
    quiet, live, idle = Learning(0.0, signal=0.0), Learning(0.1, signal=0.1), Learning()
    assert "next to no gradient" in no_signal([quiet, Learning(0.0, signal=0.02), quiet])  # one lucky group
    assert "No completion earns" in no_signal([live, quiet, idle, quiet, quiet])
    for rounds in ([], [quiet] * 2, [quiet, idle, quiet], [quiet, quiet, live, quiet], [*[quiet] * 3, live]):
        assert no_signal(rounds) is None
