"""Which kernels serve a device, once they have matched the reference there."""

import functools
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pulse_kernels import backend_bits, gate, outer, quantize
from pulse_kernels.backend_bits import Difference
from pulse_kernels.gate import GateRule, Selection, Sparse
from pulse_kernels.outer import OuterRule
from pulse_kernels.quantize import Quantized

logger = logging.getLogger(__name__)

# Both are longer than one tile or chunk of any backend. Triton compiles other code for a multiple of 16,
# as most blocks are, than for an odd length.
PROBE_LENGTHS = (2243, 2256)


@dataclass(frozen=True)
class Backend:
    """One implementation of each kernel. `gate`, `quantize`, `outer` and `backend_bits` say what they compute."""

    name: str
    finite: Callable[[Tensor], bool]
    absorb: Callable[[Tensor, Tensor, Tensor], None]
    select: Callable[[Tensor, Tensor, Tensor | None, GateRule], Selection]
    settle: Callable[[Tensor, Tensor, Tensor | None, GateRule], None]
    quantize: Callable[[Tensor, Tensor, int], Quantized]
    add: Callable[[Tensor, Sparse], None]
    step: Callable[[Tensor, Tensor, Tensor, Iterable[Sparse], OuterRule], None]
    checksum: Callable[[Tensor, Tensor], int]
    diff: Callable[[Tensor, Tensor], Difference]
    scatter: Callable[[Tensor, NDArray[Any], NDArray[Any]], None]


def _assemble(
    name: str, gating: ModuleType, quantizing: ModuleType, stepping: ModuleType, bits: ModuleType
) -> Backend:
    gates = gating.finite, gating.absorb, gating.select, gating.settle, quantizing.quantize
    return Backend(name, *gates, stepping.add, stepping.step, stepping.checksum, bits.diff, bits.scatter)


REFERENCE = _assemble("torch", gate, quantize, outer, backend_bits)


def load(name: str) -> Backend:
    """The backend called "numba", "triton" or "torch", unchecked."""
    if name == "numba":
        from pulse_kernels import gate_numba, outer_numba, quantize_numba

        # On the CPU the patch codec has its own diff and scatter, fused with its coder.
        return _assemble(name, gate_numba, quantize_numba, outer_numba, backend_bits)
    if name == "triton":
        from pulse_kernels import triton_bits, triton_gate, triton_outer, triton_quantize

        return _assemble(name, triton_gate, triton_quantize, triton_outer, triton_bits)
    return {"torch": REFERENCE}[name]


def preferred(device: torch.device) -> str:
    return {"cpu": "numba", "cuda": "triton"}.get(device.type, "torch")


def check(device: torch.device | str) -> Backend:
    """The backend for `device`. If the fast one fails or differs from the reference, warn and use torch.

    The first call for a device compiles the kernels and runs them on a small input.
    """
    device = torch.device(device)
    return _checked(preferred(device), device)


@functools.cache
def _checked(name: str, device: torch.device) -> Backend:
    expected = {length: _probe(REFERENCE, torch.device("cpu"), length) for length in PROBE_LENGTHS}
    for candidate in dict.fromkeys([name, REFERENCE.name]):
        try:
            backend = load(candidate)
            wrong = dict.fromkeys(
                kernel
                for length, right in expected.items()
                for kernel, result in _probe(backend, device, length).items()
                if result != right[kernel]
            )
            if not wrong:
                return backend
            problem = f"wrong bits from {', '.join(wrong)}"
        except Exception as error:  # A compiler or driver can fail in any way at all.
            problem = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        if candidate == REFERENCE.name:
            remedy = "if this peer's digests differ from the others', use --device cpu"
        else:
            remedy = "falling back to plain torch, which is slower"
        logger.warning("The %s kernels fail their check on %s (%s): %s", candidate, device, problem, remedy)
    return REFERENCE


def _probe(backend: Backend, device: torch.device, length: int) -> dict[str, list[bytes]]:
    """Each kernel's output on a fixed input with ties, zeros, denormals and a wide range of sizes."""
    random = np.random.default_rng(0)

    def draw(low: int, high: int) -> Tensor:
        values = random.standard_normal(length) * 2.0 ** random.integers(low, high, length)
        return torch.from_numpy(values.astype(np.float32))

    def raw(*parts: Any) -> list[bytes]:
        arrays = (backend_bits.words(part).cpu() if isinstance(part, Tensor) else part for part in parts)
        return [np.asarray(array).tobytes() for array in arrays]

    theta, error, momentum = draw(-12, 0), draw(-24, -8), draw(-24, -12)
    theta[:6] = torch.tensor([0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1e-39, -1e-39], device="cpu")
    momentum[:6] = torch.tensor([0.0, 2**-100, 0.0, 0.0, 2**-110, -0.0], device="cpu")
    local, visible = theta + draw(-24, -12), theta.to(torch.bfloat16)
    before = visible.clone()
    theta, error, momentum, local, old = (t.to(device) for t in (theta, error, momentum, local, before))
    rule = GateRule(1.7, 1e-4, gated=True, rounded=True)

    results = {"finite": raw(backend.finite(local), backend.finite(local / 0))}
    chosen = backend.select(theta, error, local, rule)
    results["select"] = raw(*chosen)
    results["quantize"] = raw(*backend.quantize(before, theta, 127))
    backend.settle(theta, error, local, rule)
    results["settle"] = raw(error)
    backend.absorb(theta, error, local)
    results["absorb"] = raw(error)
    terms = [Sparse(chosen.positions, chosen.values), Sparse(None, draw(-24, -12).numpy())]
    terms[1].values[:6] = 0
    backend.step(theta, momentum, visible, terms, OuterRule(1 / 3, 0.9, 0.7))
    results["step"] = raw(theta, momentum, visible)
    changes = backend.diff(old, visible.to(device))
    results["diff"] = raw(*changes)
    backend.scatter(old, changes.positions, changes.words)
    results["scatter"] = raw(old)
    results["checksum"] = raw(np.uint64(backend.checksum(local, old.float())))
    return results
