"""Sparse, bit-exact weight exchange for distributed RL.

The names in `__all__` are the public API. They load on first use, so that importing any part of the
package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING

from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_swarm.integrations.callback import SwarmCallback
    from pulse_swarm.integrations.optimizer import SwarmOptimizer
    from pulse_swarm.integrations.publisher import Publisher
    from pulse_swarm.sync import (
        Patch,
        PatchError,
        PatchInfo,
        PreparedPatch,
        apply,
        diff,
        digest,
        inspect,
        prepare,
    )

__all__ = [
    "Patch",
    "PatchError",
    "PatchInfo",
    "PreparedPatch",
    "Publisher",
    "PulseError",
    "SwarmCallback",
    "SwarmOptimizer",
    "apply",
    "diff",
    "digest",
    "inspect",
    "prepare",
]
_MODULES = {
    "Publisher": "pulse_swarm.integrations.publisher",
    "SwarmOptimizer": "pulse_swarm.integrations.optimizer",
    "SwarmCallback": "pulse_swarm.integrations.callback",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES.get(name, "pulse_swarm.sync")), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
