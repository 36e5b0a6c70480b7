"""Faster linear layers for the CPU. They compute the same products as torch's, in another order."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

# With AVX-512, oneDNN's FP32 product takes as little as half of MKL's time, which torch would use.
_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and hasattr(
    torch.ops.mkldnn, "_linear_pointwise"
)
# Otherwise MKL multiplies a few rows far faster with the weight on the left. For all layers of a 135M model, 8 rows
# took 95 ms against 261 ms on two threads; at one row, and from 32, the order makes little difference.
_FEW_ROWS = range(2, 25)


def speed_up_decoding(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.is_cpu:
            module.forward = partial(_decoding, module.weight, module.bias)  # type: ignore[method-assign]


def accumulate_in_place(model: nn.Module, totals: Mapping[Tensor, Tensor]) -> None:
    """Have the largest parameters' gradients reach `totals` with no temporary of their own size."""
    for module in model.modules():
        if type(module) is nn.Linear:
            forward = partial(_accumulating, module.weight, module.bias, totals[module.weight])
            module.forward = forward  # type: ignore[method-assign]
        elif type(module) is nn.Embedding:
            module.sparse = True


def _decoding(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, weight.shape[1])
    if _ONEDNN and len(rows) and weight.dtype == torch.float32 and not torch.is_grad_enabled():
        product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return product.view(*inputs.shape[:-1], -1)
    if len(rows) not in _FEW_ROWS:
        return nn.functional.linear(inputs, weight, bias)
    outputs = (weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias


def _accumulating(weight: Tensor, bias: Tensor | None, total: Tensor, inputs: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return _decoding(weight, bias, inputs)
    outputs: Tensor = _AccumulatingLinear.apply(inputs, weight, total)  # type: ignore[no-untyped-call]
    return outputs if bias is None else outputs + bias


class _AccumulatingLinear(torch.autograd.Function):
    """A linear layer whose backward pass adds into `total` and skips tokens that the loss does not reach.

    Those are the tokens of groups with no advantage, and in the last layer all that predict nothing.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.total = total
        # Autograd forbids in-place changes to a view made in here, and some models make them.
        outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
        torch.mm(inputs.reshape(-1, weight.shape[1]), weight.T, out=outputs.view(-1, len(weight)))
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight = ctx.saved_tensors
        rows, gradient = inputs.reshape(-1, weight.shape[1]), gradients[0].reshape(-1, len(weight))
        reached = (gradient.abs().amax(1) != 0).nonzero()[:, 0]
        if len(reached) == len(rows):
            ctx.total.addmm_(gradient.T, rows)
            return (gradient @ weight).view(inputs.shape), None, None
        gradient = gradient[reached]
        ctx.total.addmm_(gradient.T, rows[reached])
        return (
            rows.new_zeros(rows.shape).index_copy_(0, reached, gradient @ weight).view(inputs.shape),
            None,
            None,
        )
