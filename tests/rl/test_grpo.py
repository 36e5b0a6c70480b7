import io
import math
import statistics
from itertools import cycle

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaForCausalLM

from pulse_swarm.errors import PulseError
from pulse_swarm.models.devices import is_out_of_memory
from pulse_swarm.rl import grpo, logprobs
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings, StepFailed
from pulse_swarm.rl.loss import Objective, group_advantages
from pulse_swarm.rl.precision import master_weights
from pulse_swarm.rl.rollouts import Rollout
from pulse_swarm.tasks.task import Example, Task, load_task
from tests.rl.architectures import ARCHITECTURES, save_architecture
from tests.tiny import TINY_LR


class MixedTask(Task):
    """Prompts of different lengths, with a reward that varies for any model, except in one group."""

    name, max_new_tokens = "mixed", 4

    def __init__(self):
        self.given = []

    def examples(self, seed):
        return cycle(
            Example([{"role": "user", "content": text}], text) for text in ("ab", "abcdefghijklmnop", "flat")
        )

    def reward(self, example, text):
        self.given.append(0.1 if example.answer == "flat" else float(sum(text.encode()) % 5))
        return self.given[-1]


def trainer_for(folder, task=None, seed=0, **settings):
    settings = GrpoSettings(**{"lr": TINY_LR} | settings)
    return GrpoLearner(folder, task or load_task("smaller-number"), settings, "cpu", seed)


def state_of(trainer):
    file = io.BytesIO()
    trainer.save_optimizer(file)
    return b"".join(weight.numpy().tobytes() for weight in trainer.weights.values()), file.getvalue()


def record_rollouts(monkeypatch):
    rollouts, sample = [], grpo.sample

    def recording(decoder, prompts, limit, _, *arguments):
        # A third of the vocabulary ends a completion, which mixes their lengths.
        result = sample(decoder, prompts, limit, range(0, 300, 3), *arguments)
        rollouts.extend(result[0])
        return result

    monkeypatch.setattr(grpo, "sample", recording)
    monkeypatch.setattr("pulse_swarm.rl.rollouts.sample", recording)
    return rollouts


def plain_gradients(folder, weights, rollouts, rewards, size, temperature):
    """GRPO's on-policy gradient, one whole sequence at a time, on a stock model with rounded weights."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)
    for name, parameter in model.named_parameters():
        parameter.data = weights[name].bfloat16().float()
    for i, rollout in enumerate(rollouts):
        group = rewards[i // size * size :][:size]
        advantage = (rewards[i] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
        prefixes = [[*rollout.prompt, *rollout.tokens[:n]] for n in range(len(rollout.tokens))]
        if model.config.model_type == "phi3":  # whose logits depend on the length of what follows
            logits = torch.stack([model(torch.tensor([p]), use_cache=False).logits[0, -1] for p in prefixes])
        else:
            logits = model(torch.tensor(prefixes[-1:]), use_cache=False).logits[0, -len(prefixes) :]
        logprobs = (logits / temperature).log_softmax(-1)
        chosen = logprobs[range(len(rollout.tokens)), rollout.tokens]
        (-advantage * chosen.sum() / sum(len(r.tokens) for r in rollouts)).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("micro_batch_tokens", [512, 16])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_gradients_equal_a_plain_restatement(kind, micro_batch_tokens, tmp_path, monkeypatch):
    folder, task, rollouts = save_architecture(kind, tmp_path), MixedTask(), record_rollouts(monkeypatch)
    trainer = trainer_for(folder, task, prompts_per_step=3, group_size=3, temperature=0.8, max_grad_norm=1e9)
    # At 16 tokens the long prompt is checkpointed, and the short one's tree takes several chunks.
    trainer._reader.micro_batch_tokens = micro_batch_tokens
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 3 * trainer.vocabulary)
    # Off the BF16 grid, so that a forward pass on unrounded weights would show.
    theta = {name: weight * 1.003 for name, weight in trainer.weights.items()}
    trainer.load(theta)
    stats = trainer.step()
    assert len({len(rollout.tokens) for rollout in rollouts}) > 1
    assert trainer._reader._is_separable == (kind != "cohere")
    assert stats.reward == pytest.approx(statistics.mean(task.given))
    expected = plain_gradients(folder, theta, rollouts, task.given, 3, 0.8)
    assert max(gradient.abs().max() for gradient in expected.values()) > 0.01
    torch.testing.assert_close(
        {k: w.grad for k, w in trainer.weights.items()}, expected, atol=2e-5, rtol=1e-3
    )


@pytest.mark.parametrize("micro_batch_tokens", [512, 16])
def test_a_group_with_no_signal_is_replaced_in_the_gradient(micro_batch_tokens, tmp_path, monkeypatch):
    folder, task, rollouts = save_architecture("llama", tmp_path), MixedTask(), record_rollouts(monkeypatch)
    # Completions of one length, since a batch that is sampled in one pass takes the mean over its own tokens.
    task.max_new_tokens = 1
    trainer = trainer_for(
        folder, task, prompts_per_step=3, group_size=8, max_grad_norm=1e9, choose_prompts=True
    )
    trainer._reader.micro_batch_tokens = micro_batch_tokens
    theta = {name: weight.clone() for name, weight in trainer.weights.items()}
    assert [group.has_signal for group in trainer.step().groups] == [True, True, False, True]
    del rollouts[16:24], task.given[16:24]
    expected = plain_gradients(folder, theta, rollouts, task.given, 8, 1.0)
    torch.testing.assert_close(
        {k: w.grad for k, w in trainer.weights.items()}, expected, atol=2e-5, rtol=1e-3
    )


def test_the_gpus_bf16_mirror_gives_nearly_the_same_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "compute_dtype", lambda _: torch.bfloat16)
    folder, task, rollouts = save_architecture("llama", tmp_path), MixedTask(), record_rollouts(monkeypatch)
    trainer = trainer_for(folder, task, prompts_per_step=3, group_size=3)
    theta = {name: weight * 1.3 for name, weight in trainer.weights.items()}
    trainer.load(theta)
    trainer.step()
    for name, gradient in plain_gradients(folder, theta, rollouts, task.given, 3, 1).items():
        assert torch.cosine_similarity(trainer.weights[name].grad.flatten(), gradient.flatten(), 0) > 0.98


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_weights_are_read_and_leave_no_trace(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(grpo, "compute_dtype", lambda _: dtype)
    folder = save_architecture("llama", tmp_path)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    base = {name: weight.detach().bfloat16() for name, weight in stock.named_parameters()}
    trainer, twin = (trainer_for(folder, MixedTask(), prompts_per_step=2) for _ in range(2))
    for each in (trainer, twin):
        each.load({name: weight.float() * 1.303 for name, weight in base.items()})
    expected = stock(torch.tensor([[5, 6, 7]])).logits[0].float().log_softmax(-1)[[1, 2], [7, 8]]
    found = trainer.logprobs_under(base, [Rollout([5, 6], [7, 8])])
    torch.testing.assert_close(found, expected, atol=1e-5 if dtype == torch.float32 else 0.05, rtol=0)
    assert trainer.step() == twin.step() and state_of(trainer) == state_of(twin)


def test_long_completions_are_sampled_and_read_in_bounded_memory(tmp_path, monkeypatch):
    task, sizes, saved = MixedTask(), [], {}
    task.max_new_tokens = 60
    trainer = trainer_for(save_architecture("llama", tmp_path), task, prompts_per_step=2, group_size=4)
    monkeypatch.setattr("pulse_swarm.rl.rollouts.CPU_SAMPLING_BYTES", 200_000)
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 10 * trainer.vocabulary)
    trainer._model.lm_head.register_forward_hook(lambda _, __, out: sizes.append(out.shape))
    for checkpointing in (False, True):
        trainer._reader.checkpointing, tensors = checkpointing, []
        trainer._reader.micro_batch_tokens = 400

        def keep(tensor, tensors=tensors):
            tensors.append(tensor.numel() * (tensor.shape[-1:] != (trainer.vocabulary,) and tensor.ndim > 2))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            trainer.step()
        saved[checkpointing] = sum(tensors)
    logits = [shape for shape in sizes if shape[-1] == trainer.vocabulary]
    assert 1 < max(shape[0] for shape in logits if len(shape) == 3) < 8  # rows sampled at once, of 8
    assert max(shape[:-1].numel() for shape in logits) == 10
    assert saved[True] < saved[False] / 3


def test_steps_are_clipped_adamw_with_warmup(primed_model):
    trainer = trainer_for(primed_model, warmup_steps=2, max_grad_norm=0.01)
    expected = {name: weight.clone() for name, weight in trainer.weights.items()}
    optimizer = torch.optim.AdamW(expected.values(), betas=(0.9, 0.95), weight_decay=0)
    for given, used in [(1e-3, 5e-4), (1e-3, 1e-3), (2e-4, 2e-4)]:
        trainer.set_lr(given)
        trainer.step()
        for name, weight in expected.items():
            weight.grad = trainer.weights[name].grad.clone()
        assert math.hypot(*(w.grad.norm() for w in expected.values())) == pytest.approx(0.01, rel=1e-3)
        optimizer.param_groups[0]["lr"] = used
        optimizer.step()
        torch.testing.assert_close(trainer.weights, expected, atol=1e-6, rtol=0)


def test_rounding_in_place_is_exact_and_reversible():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    values = (high[:, None] | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).view(
        torch.float32
    )
    model = torch.nn.Linear(6, len(values), bias=False)
    master = master_weights(model, torch.float32)
    master.weights["weight"].copy_(values)
    with pytest.raises(KeyboardInterrupt), master.rounded():
        finite = values.isfinite()
        assert torch.equal(
            model.weight[finite].view(torch.int32), values.bfloat16().float()[finite].view(torch.int32)
        )
        raise KeyboardInterrupt
    assert torch.equal(master.weights["weight"].view(torch.int32), values.view(torch.int32))


def test_the_clip_is_asymmetric_and_stale_rollouts_stay_finite():
    logprobs = torch.tensor([1.27, 1.29, 0.81, 0.79, 1.5, 0.5]).log().requires_grad_()
    losses = Objective().losses(logprobs, torch.zeros(6), torch.tensor([1.0, 1, -1, -1, -1, 1]))
    losses.sum().backward()
    assert losses.tolist() == pytest.approx([-1.27, -1.28, 0.81, 0.8, 1.5, -0.5])
    assert logprobs.grad.tolist() == pytest.approx([-1.27, 0, 0.81, 0, 1.5, -0.5])

    stale = torch.tensor([100.0, 100, -100, -100], requires_grad=True)
    loss = (
        Objective(kl_coefficient=1)
        .losses(stale, torch.zeros(4), torch.tensor([1.0, -1, 1, -1]), torch.zeros(4))
        .sum()
    )
    loss.backward()
    assert loss.isfinite() and stale.grad.isfinite().all()


def test_a_unanimous_group_has_no_advantage():
    nan = float("nan")
    assert group_advantages([nan, -1, -3, nan, nan, 5, nan, nan, nan], 3) == [
        0,
        *group_advantages([-1, -3], 2),
        *[0] * 6,
    ]
    assert group_advantages([0.1, 0.1, 0.1, 0, 1, 2], 3) == [
        0,
        0,
        0,
        pytest.approx(-1, 1e-3),
        0,
        pytest.approx(1, 1e-3),
    ]


def test_8_bit_adamw_follows_the_fused_one(primed_model):
    moves = []
    for optimizer in ("adamw", "adamw8bit"):
        # Too small to change the samples, so both optimizers see the same gradients.
        trainer = trainer_for(primed_model, optimizer=optimizer, lr=1e-6)
        start = torch.cat([weight.flatten() for weight in trainer.weights.values()])
        for _ in range(3):
            trainer.step()
        moves.append(torch.cat([weight.flatten() for weight in trainer.weights.values()]) - start)
    assert 0 < (moves[0] - moves[1]).norm() < 0.25 * moves[0].norm()


def test_the_tiny_model_learns(primed_model):
    trainer = trainer_for(primed_model, prompts_per_step=16)
    rewards = [trainer.step().reward for _ in range(30)]
    assert statistics.mean(rewards[-10:]) > statistics.mean(rewards[:4]) + 0.12


@pytest.mark.parametrize("optimizer", ["adamw", "adamw8bit"])
def test_a_restored_optimizer_continues_exactly(primed_model, optimizer, tmp_path):
    original, restored = (trainer_for(primed_model, optimizer=optimizer, warmup_steps=9) for _ in range(2))
    fresh = state_of(restored)[1]
    for trainer in (original, restored):
        trainer.step()
    for state in (fresh, state_of(original)[1]):
        (tmp_path / "state").write_bytes(state)
        restored.load_optimizer(tmp_path / "state")
        assert state_of(restored)[1] == state
    assert original.step() == restored.step()
    assert state_of(original) == state_of(restored)


def test_unusable_optimizer_state_changes_nothing(primed_model, tmp_path):
    trainer = trainer_for(primed_model)
    fresh = state_of(trainer)[1]
    trainer.step()
    before = state_of(trainer)
    for content, message in [
        (fresh[:-1], "Delete it"),
        (fresh[:-4] + b"\xff" * 4, "not finite"),
        (fresh.replace(b'"version":"1"', b'"version":"2"'), "Upgrade"),
        (state_of(trainer_for(primed_model, optimizer="adamw8bit"))[1], "adamw8bit"),
        (state_of(trainer_for(save_architecture("llama", tmp_path)))[1], "another model"),
    ]:
        (tmp_path / "state").write_bytes(content)
        with pytest.raises(PulseError, match=message):
            trainer.load_optimizer(tmp_path / "state")
        assert state_of(trainer) == before


@pytest.mark.parametrize("fault", ["logits", "gradient", "reward", "memory"])
def test_a_failed_step_changes_nothing_and_the_next_one_works(primed_model, fault, monkeypatch):
    task, forward = load_task("smaller-number"), LlamaForCausalLM.forward
    trainer = trainer_for(primed_model, task)
    trainer.step()
    before = state_of(trainer)

    def faulty(self, position_ids=None, **inputs):
        if fault == "memory":
            raise torch.OutOfMemoryError
        output = forward(self, position_ids=position_ids, **inputs)
        if fault == "logits":
            output.logits = output.logits * math.nan
        if fault == "gradient":
            output.logits.register_hook(lambda gradient: gradient * math.inf)
        return output

    with monkeypatch.context() as patch, pytest.raises(StepFailed, match=fault):
        patch.setattr(LlamaForCausalLM, "forward", faulty)
        if fault == "reward":
            patch.setattr(task, "reward", lambda *_: math.nan)
        trainer.step()
    assert state_of(trainer) == before
    trainer.step()
    assert state_of(trainer) != before
    assert all(weight.isfinite().all() for weight in trainer.weights.values())


@pytest.mark.parametrize("fits_one_pass", [True, False])
@pytest.mark.parametrize(
    "complaint",
    [
        "DefaultCPUAllocator: can't allocate memory",
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    ],
)
def test_batches_shrink_when_memory_runs_out(fits_one_pass, complaint, tmp_path, monkeypatch):
    folder, task, rollouts = save_architecture("llama", tmp_path), MixedTask(), record_rollouts(monkeypatch)
    trainer = trainer_for(folder, task, prompts_per_step=3, group_size=4, max_grad_norm=1e9)
    theta = {name: weight.clone() for name, weight in trainer.weights.items()}
    trainer._reader.micro_batch_tokens = 512 if fits_one_pass else 20
    forward, refused, passes = LlamaForCausalLM.forward, [], []

    def small_memory(self, input_ids, position_ids=None, **inputs):
        training = torch.is_grad_enabled()
        passes.append(training)
        # The second pass that trains follows one whose gradient or samples must not count twice.
        if len(input_ids) > 4 or (training and sum(passes) == 2):
            refused.append(training)
            raise RuntimeError(complaint)
        return forward(self, input_ids, position_ids=position_ids, **inputs)

    with monkeypatch.context() as patch:
        patch.setattr(LlamaForCausalLM, "forward", small_memory)
        trainer.step()
    assert refused.count(True) == 1 and False in refused
    expected = plain_gradients(folder, theta, rollouts, task.given, 4, 1)
    torch.testing.assert_close(
        {k: w.grad for k, w in trainer.weights.items()}, expected, atol=2e-5, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("error", "is_shortage"),
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), True),
        (RuntimeError("cuMemCreate failed: CUDA_ERROR_OUT_OF_MEMORY"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("std::bad_alloc"), True),
        (OSError(12, "Cannot allocate memory"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
        (ValueError("the reward's prompt says: out of memory"), False),
    ],
)
def test_a_shortage_is_known_in_any_librarys_words(error, is_shortage):
    assert is_out_of_memory(error) == is_shortage


def test_batches_grow_back_and_ever_later_where_the_shortage_lasts(tmp_path, monkeypatch, caplog):
    trainer = trainer_for(save_architecture("llama", tmp_path), MixedTask(), prompts_per_step=3, group_size=2)
    reader, backward, most, tries = trainer._reader, Objective.backward, [32], []
    reader.micro_batch_tokens = 128
    monkeypatch.setattr(trainer, "_in_one_pass", lambda *_: None)

    def small_memory(*arguments):
        tries.append(reader.micro_batch_tokens)
        if reader.micro_batch_tokens > most[0]:
            raise torch.OutOfMemoryError
        return backward(*arguments)

    monkeypatch.setattr(Objective, "backward", small_memory)
    for _ in range(14):
        trainer.step()
    assert tries == [128, 128, 64, *[32] * 5, 64, *[32] * 9]
    assert "memory ran out; going on with 6 samples at once and micro-batches of 32 tokens" in caplog.text
    most[0] = 128
    for _ in range(2):
        trainer.step()
    assert (reader.micro_batch_tokens, reader.checkpointing) == (128, False)


@pytest.mark.parametrize(
    "bad", [{"lr": math.nan}, {"group_size": 1}, {"temperature": 0}, {"optimizer": "sgd"}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(PulseError, match=next(iter(bad))):
        GrpoSettings(**{"lr": 1e-6} | bad)
