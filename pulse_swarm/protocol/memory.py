"""What screening and the crowd's rule remember from round to round. Each sealed version records it."""

import struct
from collections.abc import Sequence
from statistics import median_low
from typing import Annotated

from pydantic import AfterValidator, Field

from pulse_swarm.protocol.wire import Message

REMEMBERED = 1024  # trainers with strikes, which is as many as a commit can list
STRIKE = struct.Struct("<16sB?")  # a hash of the peer's id, its strikes, and whether it is barred

Level = Annotated[float, Field(ge=-1e12, le=1e12)]


class Rewards(Message):
    """What the guard remembers of the rewards that trainers have reported since the task last changed."""

    level: Level  # the rounds' means, smoothed
    best: Level  # the highest level since the guard last acted
    deviation: Annotated[Level, Field(ge=0)]  # of the trainers' rewards within a round, smoothed


def _check_strikes(data: bytes) -> bytes:
    if len(data) % STRIKE.size:
        raise ValueError("the record of strikes is damaged")
    return data


class Memory(Message):
    lr: Annotated[float, Field(ge=0)] = 0.0  # the run's, in the last round that moved the weights
    spread: Annotated[int, Field(ge=0, lt=2**62)] = 0  # of honest agreement, smoothed
    rewards: Rewards | None = None
    strikes: Annotated[bytes, Field(max_length=REMEMBERED * STRIKE.size), AfterValidator(_check_strikes)] = (
        b""
    )


def merged(memories: Sequence[Memory]) -> Memory:
    """One memory from those of several slices. Each value is their median, so no minority of slices sets any."""
    tables = [
        {key: (count, barred) for key, count, barred in STRIKE.iter_unpack(m.strikes)} for m in memories
    ]
    strikes = {
        key: median_low(table.get(key, (0, False)) for table in tables)
        for key in {key for table in tables for key in table}
    }
    worst = sorted((key for key in strikes if strikes[key][0]), key=lambda key: (strikes[key], key))
    by_best = sorted(
        (m.rewards for m in memories), key=lambda known: (known is not None, known and known.best)
    )
    return Memory(
        lr=median_low(m.lr for m in memories),
        spread=median_low(m.spread for m in memories),
        rewards=by_best[len(by_best) // 2],
        strikes=b"".join(STRIKE.pack(key, *strikes[key]) for key in worst[-REMEMBERED:]),
    )
