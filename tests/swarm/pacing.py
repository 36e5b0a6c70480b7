"""Slows the steps that a dithered trainer takes beyond the H that a round asks for.

It fills every wait with such steps. A real model's take seconds, but the tiny model's take milliseconds, so each
trainer would use a whole core for work that no test waits for.
"""

import asyncio
import time

from pulse_swarm.trainer.trainer import Trainer

PAUSE_SECONDS = 0.25
_step = Trainer._step


async def _paced_step(self, give_up):
    if not self.outbox.wants_steps:
        end = time.monotonic() + PAUSE_SECONDS
        while time.monotonic() < end:
            if give_up():
                return False
            await asyncio.sleep(0.02)
    return await _step(self, give_up)


def pace_extra_steps():
    Trainer._step = _paced_step


def at_full_speed():
    """For a trainer's `prepare`, where the extra steps are part of what is tested."""
    Trainer._step = _step
