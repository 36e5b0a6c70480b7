import copy
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from pulse_swarm import PulseError, digest
from pulse_swarm.integrations.binding import CurrentWeights, _bf16_digest, _first_difference, bind
from pulse_swarm.integrations.callback import AfterEachStep
from pulse_swarm.integrations.masters import Masters
from pulse_swarm.integrations.patch_rounds import Publishing
from pulse_swarm.integrations.ranks import Ranks
from pulse_swarm.telemetry.metrics import Metrics
from tests.adapters import peft
from tests.rl.architectures import save_architecture


def tied():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, bias=False), "norm": nn.BatchNorm1d(3)}
    )
    model.head.weight = model.embed.weight
    return model


def test_wrappers_and_ties_bind_each_tensor_once():
    model = tied()
    run = {"head.weight": torch.zeros(5, 3), "norm.weight": torch.zeros(3), "norm.bias": torch.zeros(3)}
    for wrapped in (model, nn.ModuleDict({"module": nn.ModuleDict({"_orig_mod": model})})):
        bound = bind(wrapped, run)
        assert [*map(id, bound.values())] == [*map(id, model.parameters())]
    model.norm.requires_grad_(False)
    assert list(bind(model, {"embed.weight": torch.zeros(5, 3)})) == ["embed.weight"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head.weight": torch.zeros(5, 3)}, "tied here"),
        ({"norm.running_mean": torch.zeros(3)}, "is a buffer"),
        ({"other": torch.zeros(1)}, "'other' is no parameter"),
        ({"norm.bias": torch.zeros(4)}, r"shape \[3\] here and \[4\]"),
        ({"norm.bias": None}, "no tensor for the parameter 'norm.bias'"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(change, cause):
    run = dict(tied().named_parameters()) | change
    with pytest.raises(PulseError, match=cause):
        bind(tied(), {name: tensor for name, tensor in run.items() if tensor is not None})


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Adagrad])
def test_updates_too_small_for_bf16_add_up_in_the_masters(kind):
    weight, reference = nn.Parameter(torch.ones(4).bfloat16()), nn.Parameter(torch.ones(4))
    optimizer, plain = kind([weight], lr=1e-3), kind([reference], lr=1e-3)
    masters = Masters({"w": weight}, optimizer, Ranks("test"))
    masters.take_over()
    for _ in range(20):
        weight.grad, reference.grad = torch.ones_like(weight), torch.ones(4)
        masters.read_gradients()
        optimizer.step()
        plain.step()
        masters.write_back()
    assert torch.equal(masters.weights["w"], reference) and torch.equal(weight, reference.bfloat16())
    assert weight.max() < 1
    with pytest.raises(PulseError, match="not the module's"):
        Masters({"w": weight}, plain, Ranks("test"))


def test_a_step_that_is_not_finite_spoils_no_later_round():
    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.AdamW([weight], lr=0.1)
    masters = Masters({"w": weight}, optimizer, Ranks("test"))
    for gradient in (float("nan"), 1.0):
        masters.load({"w": torch.ones(4)})
        weight.grad = torch.full((4,), gradient)
        optimizer.step()
    assert weight.isfinite().all() and weight.max() < 1


def adapted(model, config):
    """With adapters that change the output."""
    wrapped = peft.get_peft_model(model, config)
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter))
    return wrapped


def language_model(kind, folder):
    model = AutoModelForCausalLM.from_pretrained(save_architecture(kind, folder), dtype=torch.float32)
    return model, {name: parameter.detach().bfloat16() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": "all-linear", "use_rslora": True, "modules_to_save": ["lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True, "lora_alpha": 3}),
    ],
)
def test_a_peft_models_weights_are_those_that_peft_merges(kind, settings, tmp_path):
    model, run = language_model(kind, tmp_path)
    wrapped = adapted(model, peft.LoraConfig(r=2, **settings))
    wrapped.add_adapter("reference", peft.LoraConfig(r=2, **settings))  # inactive, as TRL's is
    wrapped.set_adapter("default")
    expected = {
        n: p.detach().bfloat16() for n, p in copy.deepcopy(wrapped).merge_and_unload().named_parameters()
    }
    for module in (model, wrapped):  # the first is what a Publisher has if PEFT wraps it later
        torch.testing.assert_close(dict(CurrentWeights(module, run)), expected, rtol=0, atol=0)
    with pytest.raises(PulseError, match="found one on the adapter's folder"):
        CurrentWeights(wrapped, run, merging=False)
    wrapped.merge_adapter()
    torch.testing.assert_close(dict(CurrentWeights(wrapped, run)), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.IA3Config(), "other methods"),
        (peft.LoraConfig(target_modules=["lm_head"]), "tied to"),
        (peft.LoraConfig(modules_to_save=["embed_tokens"]), "tied to"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "no parameter|no tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_merged_is_refused(config, cause, tmp_path):
    model, run = language_model("qwen2", tmp_path)
    with pytest.raises(PulseError, match=cause):
        CurrentWeights(adapted(model, config), run)


@pytest.mark.parametrize(("mark", "name"), [("ds_id", "ZeRO-3"), ("_fsdp_flattened", "FSDP1")])
def test_other_ways_of_sharding_are_refused_by_name(mark, name):
    model = tied()
    run = dict(tied().named_parameters())
    model.norm.weight.data = torch.empty(0)  # which is all that they leave, besides their mark
    setattr(model.norm.weight, mark, 1)
    with pytest.raises(PulseError, match=name):
        bind(model, run)


def test_a_callback_refuses_a_trainer_whose_parameters_lie_outside_the_published_module(tmp_path):
    model, _ = language_model("qwen2", tmp_path)
    callback = AfterEachStep(model, print, print)
    callback.on_train_begin(model=model)
    tuned = adapted(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(PulseError, match="another model"):
        callback.on_train_begin(model=tuned)


def test_a_failed_publish_neither_goes_out_nor_costs_the_next_one():
    weights = {"a": torch.ones(4).bfloat16(), "b": torch.ones(4).bfloat16()}
    swarm = mock.Mock(**{"run.spec.model.digest": digest(weights), "store.add.return_value": ("ref", None)})
    swarm.store.in_use, swarm.store.preferred = [], []
    publishing = Publishing(swarm, mock.Mock(weights=lambda: weights), Metrics(), print)
    publishing.stage(weights)
    in_flight, *_ = publishing._make_patch()
    with pytest.raises(KeyError):
        publishing.stage({"a": 2 * weights["a"]})
    assert publishing._make_patch() is None
    publishing.published = in_flight
    publishing.stage(newest := {name: 3 * tensor for name, tensor in weights.items()})
    assert publishing._make_patch()[2] == digest(newest)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_frozen_weights_are_compared_by_content_in_any_precision(dtype):
    original = torch.randn(999, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 1, 999)
    runs = {"a": original.bfloat16(), "quantised": original.bfloat16()}
    ours = {"a": nn.Parameter(original.to(dtype)), "quantised": torch.zeros(5, dtype=torch.uint8)}
    assert _first_difference(ours, runs) is None
    assert (_bf16_digest({"a": ours["a"]}) == digest({"a": runs["a"]})) == (dtype != torch.float16)
    ours["a"].data[-1] *= 1.03
    assert _first_difference(ours, runs) == _first_difference({"a": nn.Parameter(original[1:])}, runs) == "a"
