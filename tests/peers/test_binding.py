import pytest
import torch
from torch import nn

from pulse_swarm import PulseError
from pulse_swarm.own_loop.binding import bind
from pulse_swarm.own_loop.masters import Masters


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
    masters = Masters({"w": weight}, optimizer)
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
        Masters({"w": weight}, plain)


def test_a_step_that_is_not_finite_spoils_no_later_round():
    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.AdamW([weight], lr=0.1)
    masters = Masters({"w": weight}, optimizer)
    for gradient in (float("nan"), 1.0):
        masters.load({"w": torch.ones(4)})
        weight.grad = torch.full((4,), gradient)
        optimizer.step()
    assert weight.isfinite().all() and weight.max() < 1
