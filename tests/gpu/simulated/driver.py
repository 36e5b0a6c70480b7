"""Simulated CUDA devices on a CPU build of torch: real values and gradients, under CUDA's rules about devices.

They show nothing of real kernels, streams, fragmentation or speed.
"""

from functools import partial
from types import SimpleNamespace

from tests.gpu.simulated import shim  # noqa: F401

# isort: split
import torch

from tests.gpu.simulated.card import card
from tests.gpu.simulated.tensor import on_host, run

DEVICES = 2
_FACTORIES = (
    "empty.memory_format empty_strided zeros ones full arange arange.start arange.start_step eye eye.m "
    "linspace scalar_tensor rand randn rand.generator randn.generator copy_"
)
_library = torch.library.Library("aten", "IMPL")


def install(total=None):
    """From now on this process has two GPUs, which share `total` bytes."""
    # These choose their backends at import, and must see no GPU then.
    import torch._dynamo

    from pulse_swarm.rl.eight_bit import bitsandbytes

    bitsandbytes()
    card.total = total or card.total
    torch.__future__.set_swap_module_params_on_conversion(True)  # or Module.to unties weights
    for name, function in _cuda_functions().items():
        setattr(torch.cuda, name, function)
    torch.accelerator.synchronize = torch.cuda.synchronize
    _register_operators()
    _fuse_attention()
    _interpret_triton()
    _keep_backward_on_this_thread()


def skip_triton():
    """Have the torch reference serve the GPUs, since Triton's interpreter takes seconds for a tiny model."""
    from pulse_kernels import backend

    backend.preferred = lambda device: "torch" if device.type == "cuda" else "numba"


def _cuda_functions():
    def free_and_total(device=None):
        card.opened.add(card.current if device is None else torch.cuda._utils._get_device_index(device, True))
        return card.total - card.used, card.total

    def synchronize(device=None):
        card.counts["syncs"] += 1
        free_and_total(device)

    def properties(device=None):
        rates = {"multi_processor_count": 128, "memory_clock_rate": 10_501_000, "memory_bus_width": 384}
        return SimpleNamespace(name="Simulated GPU", major=8, minor=9, total_memory=card.total, **rates)

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: DEVICES,
        "current_device": lambda: card.current,
        "_exchange_device": card.select,
        "_maybe_exchange_device": card.select,
        "synchronize": synchronize,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: None,
        "is_bf16_supported": lambda *_, **__: True,
        "get_device_properties": properties,
        "get_device_capability": lambda device=None: (8, 9),
        "mem_get_info": free_and_total,
        "memory_allocated": lambda device=None: card.used,
        "memory_reserved": lambda device=None: card.used,
        "max_memory_allocated": lambda device=None: card.peak,
        "reset_peak_memory_stats": lambda device=None: setattr(card, "peak", card.used),
        "get_per_process_memory_fraction": lambda device=None: card.fraction,
        "set_per_process_memory_fraction": lambda fraction, device=None: setattr(card, "fraction", fraction),
    }


def _register_operators():
    """Those that may be given no CudaTensor, and so never reach its dispatch."""
    for name in _FACTORIES.split():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        _library.impl(operator, partial(run, operator), "CUDA")

    def histc(values, *args, **kwargs):  # the CPU's takes no integers
        return torch.histc(values.cpu().float(), *args, **kwargs).to(values)

    _library.impl("histc", histc, "AutogradCUDA")


def _fuse_attention():
    """A GPU never holds the matrix of attention weights, which torch would build for a device that it can't ask."""
    plain = torch.nn.functional.scaled_dot_product_attention

    def attention(
        query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, **options
    ):
        if not query.is_cuda or query.ndim != 4 or query.shape[-1] != value.shape[-1]:
            return plain(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, **options)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
        if attn_mask is not None and any(stride % 8 for stride in attn_mask.stride()[:-1]):
            length = attn_mask.shape[-1]  # CUDA's kernel takes an aligned copy
            attn_mask = torch.nn.functional.pad(attn_mask, (0, 8 - length % 8))[..., :length]
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale)[0]

    torch.nn.functional.scaled_dot_product_attention = attention


def _interpret_triton():
    from triton.runtime.interpreter import GridExecutor

    interpret = GridExecutor.__call__

    def launch(self, *args, **kwargs):
        for tensor in (arg for arg in args if isinstance(arg, torch.Tensor)):
            if tensor.device != torch.device("cuda", card.current):
                raise ValueError(f"Pointer argument cannot be accessed from Triton ({tensor.device})")
        card.counts["launches"] += 1
        return interpret(self, *map(on_host, args), **kwargs)

    GridExecutor.__call__ = launch


def _keep_backward_on_this_thread():
    """Autograd has no worker thread for these devices."""
    backward = torch.autograd._engine_run_backward

    def on_this_thread(*args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            return backward(*args, **kwargs)

    torch.autograd._engine_run_backward = on_this_thread
