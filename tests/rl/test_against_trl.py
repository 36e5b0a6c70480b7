"""TRL samples and scores a batch. From those tokens alone, our step must reach TRL's loss and gradients."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.rl.rollouts import Group, Rollout
from pulse_swarm.tasks.task import Example, Task
from tests.rl.architectures import save_architecture

PROMPTS = [[{"role": "user", "content": text}] for text in ("a", "a longer prompt", "in between")]
SIZE, TOKENS, TEMPERATURE = 4, 12, 0.8


class Checksum(Task):
    name, max_new_tokens = "checksum", TOKENS

    def examples(self, seed):
        return iter(())

    def reward(self, example, text):
        return float(sum(text.encode()) % 5)


def checksum(completions, **_):
    return [Checksum().reward(None, completion[0]["content"]) for completion in completions]


@pytest.mark.parametrize(("kl", "drift"), [(0.0, 0.0), (0.0, 0.7), (0.3, 0.7)])
def test_loss_and_gradients_equal_trls(kl, drift, tmp_path):
    folder = save_architecture("llama", tmp_path / "model")
    config = GRPOConfig(
        output_dir=str(tmp_path / "out"),
        use_cpu=True,
        bf16=False,
        report_to="none",
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        per_device_train_batch_size=SIZE * len(PROMPTS),
        num_generations=SIZE,
        max_completion_length=TOKENS,
        temperature=TEMPERATURE,
        loss_type="dapo",
        epsilon=0.2,
        epsilon_high=0.28,
        delta=3.0,
        beta=kl,
        use_bias_correction_kl=False,
    )
    rows = [{"prompt": prompt} for prompt in PROMPTS]
    theirs = GRPOTrainer(str(folder), checksum, config, Dataset.from_list(rows))
    model, theirs.current_gradient_accumulation_steps = theirs.model.train(), 1
    for parameter in model.parameters():  # away from the base model, so that there is a KL
        parameter.data = (parameter.data * (1 + 0.1 * torch.randn_like(parameter))).bfloat16().float()
    model.lm_head.weight.data[0] *= 4  # the end token, so that lengths vary
    batch = theirs._generate_and_score_completions([row for row in rows for _ in range(SIZE)])
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], 1)
    mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
    with torch.no_grad():
        now = theirs._get_per_token_logps_and_entropies(model, ids, mask, batch["completion_ids"].shape[1])[0]
    # As if another version had sampled them: ratios fall on both sides of the clip, and past the cap.
    sampled = batch["old_per_token_logps"] = now + drift * torch.randn_like(now)
    loss = theirs.compute_loss(model, batch)
    loss.backward()

    kept = batch["completion_mask"].bool()
    assert len(set(kept.sum(1).tolist())) > 1 and (not drift or (now - sampled)[kept].exp().max() > 3)
    settings = GrpoSettings(0.0, len(PROMPTS), SIZE, TEMPERATURE, max_grad_norm=1e9, kl_coefficient=kl)
    ours = GrpoLearner(folder, Checksum(), settings, "cpu", 0)
    ours.load({name: parameter.detach() for name, parameter in model.named_parameters()})
    groups = []
    for index, example in enumerate(Example(prompt, "") for prompt in PROMPTS):
        prompt, members = ours.tokenizer.encode_example(example), range(index * SIZE, (index + 1) * SIZE)
        made = [
            Rollout(prompt, batch["completion_ids"][i, kept[i]].tolist(), sampled[i, kept[i]].tolist())
            for i in members
        ]
        groups.append(Group(example, made))
    assert ours.step(groups).loss == pytest.approx(loss.item(), abs=1e-5)
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert min(gradient.abs().max() for gradient in expected.values()) > 1e-3
    torch.testing.assert_close({k: w.grad for k, w in ours.weights.items()}, expected, atol=2e-5, rtol=1e-3)
