"""The settings that go with a rate that follows the crowd, for new runs and for amending older ones."""

import logging
from typing import Any

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.records import RuleChange
from pulse_swarm.protocol.spec import EXTERNAL, Settings

log = logging.getLogger(__name__)

MAX_CROWD = 64  # the largest that has been measured
LR = 3e-6
# A crowd's longer steps need quicker corrections, so there is less momentum, outer and inner.
RULE: dict[str, Any] = {"outer_lr": 1.0, "outer_momentum": 0.5, "adam_beta1": 0.5, "choose_prompts": True}


def defaults(settings: Settings, given: set[str]) -> dict[str, Any]:
    """What a new run has where its organiser has given nothing."""
    can_follow = settings.exchange_rules.can_follow_crowd
    if settings.max_crowd and not can_follow:
        raise PulseError("only a dithered run's rate can follow the crowd; remove max_crowd, or exchange")
    if "max_crowd" in given:
        follows = settings.max_crowd > 0
    else:
        # Outer settings that were chosen by hand, and an own loop's rate, were tuned for a fixed rate.
        follows = (
            can_follow and settings.task != EXTERNAL and given.isdisjoint({"outer_lr", "outer_momentum"})
        )
    values = {"max_crowd": MAX_CROWD, "lr": LR, **RULE} if follows else {}
    return {key: value for key, value in values.items() if key not in given}


def amendment(chain: Chain, max_crowd: int, lr: float | None) -> dict[str, Any]:
    """The fields of an amendment that sets `max_crowd`, and moves a run whose rate is fixed to the crowd's rule."""
    now = chain.settings(chain.round + 1)
    if not now.exchange_rules.can_follow_crowd:
        raise PulseError(
            f"only a dithered run's rate can follow the crowd, and this one's exchange is {now.exchange}"
        )
    if now.max_crowd:
        return {"rule": RuleChange(max_crowd=max_crowd)}
    ratio = now.outer_lr / (1 - now.outer_momentum) / (RULE["outer_lr"] / (1 - RULE["outer_momentum"]))
    if now.task == EXTERNAL:
        log.warning("to keep a lone trainer's speed, multiply the loops' own learning rate by %.2g", ratio)
    if lr is None:
        lr = min(1.0, float(f"{now.lr * ratio:.2g}"))
        log.info(
            "lr goes from %g to %g, which keeps a lone trainer's speed under the new momentum", now.lr, lr
        )
    return {"rule": RuleChange(max_crowd=max_crowd, **RULE), "lr": lr}
