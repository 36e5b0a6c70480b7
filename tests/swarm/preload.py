"""What the harness's fork server does once, so that the hundreds of peers that fork from it need not.

Nothing here may start a thread, since a fork keeps only the thread that called it.
"""

import atexit
import gc
import pkgutil
from importlib import import_module
from pathlib import Path

import torch
from filelock import FileLock

from pulse_swarm.loco import RoundSettings
from pulse_swarm.loco.warm_up import warm_up

# These run a program when they are imported, need an extra that few tests use, or must not meet Hivemind.
LEFT_OUT = ("__main__", ".vllm", ".observer", ".callback")
OTHER_MODULES = [
    "netaddr",
    "pytest",
    "tests.swarm.harness",
    "tests.swarm.inspection",
    "tests.swarm.pacing",
    "tests.swarm.saboteurs",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]


def import_package(name):
    for module in pkgutil.iter_modules(import_module(name).__path__, f"{name}."):
        if not module.name.endswith(LEFT_OUT):
            (import_package if module.ispkg else import_module)(module.name)


def load_kernels():
    """On a new machine, one process compiles them while the others wait to read Numba's cache."""
    with FileLock(Path(__file__).parents[2] / ".pytest_cache" / "kernels.lock"):
        for exchange in ("dither", "pulse"):
            warm_up(RoundSettings(exchange, lr=1e-3), torch.device("cpu"))


gc.disable()
for name in OTHER_MODULES:
    import_module(name)
for package in ("pulse_swarm", "pulse_peers"):
    import_package(package)
load_kernels()
gc.freeze()  # or each peer's collections would walk through, and so copy, all that it inherits
gc.enable()
atexit.register(gc.unfreeze)  # Triton reports what is not freed at exit
