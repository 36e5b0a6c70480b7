"""Compiles every Triton kernel to machine code, which needs no GPU, and checks what came out."""

import re
from itertools import product

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from pulse_kernels import triton_bits, triton_gate, triton_launch, triton_outer, triton_quantize

CAPABILITIES = [80, 86, 89, 90, 120]
FLOATS = "*fp32 *fp32 *fp32"
GATE = f"{FLOATS} *i64 *i32 *fp32 i32 fp32 fp32"
# Each kernel, with the types of its arguments and the values of its compile-time ones.
KERNELS = [
    (triton_bits.count_changes, "*i16 *i16 *i32 i64", []),
    (triton_bits.write_changes, "*i16 *i16 *i64 *i64 *i16 i64", []),
    (triton_bits.scatter_entries, "*i16 *i64 *i16 i32", [False]),
    (triton_bits.scatter_entries, "*fp32 *i32 *fp32 i32", [True]),
    (triton_gate.find_unfinite, "*fp32 *i32 i32", []),
    (triton_gate.absorb_entries, f"{FLOATS} i32", []),
    *((triton_gate.gate_entries, GATE, [True, True, True, stage]) for stage in range(3)),
    *(
        (triton_quantize.quantize_entries, "*i16 *fp32 *i64 *i32 *i32 i32 i32", [write])
        for write in (False, True)
    ),
    (triton_outer.step_entries, f"{FLOATS} *i16 *i16 i32 fp32 fp32 fp32", []),
    (triton_outer.sum_entries, "*fp32 *fp32 *i64 i32", []),
]
# Fused, flushing or atomic instructions, and float ones with no rounding mode, which ptxas may fuse.
FORBIDDEN = re.compile(r"\bfma\.|\.ftz\b|\batom\.global|\bred\.global|\b(?:mul|add|sub)\.f32")


def build(kernel, types, constants, capability, options, whole=False):
    names, types = kernel.arg_names, types.split()
    signature = dict(zip(names, types + ["constexpr"] * len(constants), strict=True))
    values = dict(zip(names[len(types) :], constants, strict=True))
    # A launch tells the compiler what is a multiple of 16. Pointers are, and so is a `whole` length.
    lengths = ["length"] if whole else []
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, kind in enumerate(types) if "*" in kind or names[i] in lengths
    }
    source = ASTSource(kernel, signature, values, aligned)
    return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options).asm


if __name__ == "__main__":
    step = next(entry for entry in KERNELS if entry[0] is triton_outer.step_entries)
    assert FORBIDDEN.search(build(*step, 80, {"enable_fp_fusion": True})["ptx"]), (
        "with fusion left on, the check must object"
    )
    for capability in CAPABILITIES:
        size = 0
        for (kernel, types, constants), whole in product(KERNELS, (False, True)):
            code = build(kernel, types, constants, capability, triton_launch.OPTIONS, whole)
            assert code["cubin"].startswith(b"\x7fELF") and f".target sm_{capability}" in code["ptx"]
            assert not (found := FORBIDDEN.search(code["ptx"])), f"{kernel.__name__} has {found[0]}"
            assert re.search(r"arith\.extsi %\S+ : i32 to i64", code["ttir"]), "offsets must be 64-bit"
            size += len(code["cubin"])
        print(f"sm_{capability} {len(KERNELS)} kernels, {size} bytes", flush=True)
