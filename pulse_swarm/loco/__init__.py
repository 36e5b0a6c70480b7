"""PULSELoCo: contributions, error feedback, screening and the outer optimizer.

Names load on first use, so a peer that only checks lengths imports neither torch nor Numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pulse_swarm.loco.header import UnreadableContribution, max_contribution_size
from pulse_swarm.loco.settings import Exchange, RoundSettings
from pulse_swarm.protocol.exchanges import MAX_STEPS_FACTOR

if TYPE_CHECKING:
    from pulse_swarm.loco.dithered_weights import DitheredWeights
    from pulse_swarm.loco.error_buffer import ContributionReport, ErrorBuffer, NonFiniteError
    from pulse_swarm.loco.replica import Replica
    from pulse_swarm.loco.report import StepReport

__all__ = [
    "MAX_STEPS_FACTOR",
    "ContributionReport",
    "DitheredWeights",
    "ErrorBuffer",
    "Exchange",
    "NonFiniteError",
    "Replica",
    "RoundSettings",
    "StepReport",
    "UnreadableContribution",
    "max_contribution_size",
]

_MODULES = {
    "ContributionReport": "error_buffer",
    "DitheredWeights": "dithered_weights",
    "ErrorBuffer": "error_buffer",
    "NonFiniteError": "error_buffer",
    "Replica": "replica",
    "StepReport": "report",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
