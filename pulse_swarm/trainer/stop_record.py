"""The record that a clean stop leaves in a trainer's home. After a crash there is none, and unsent work is lost."""

from typing import cast

from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.records import Snapshot
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.wire import Count, Message
from pulse_swarm.storage.home import Home

RECORD = "parked"


class Parked(Message):
    """What a trainer of a gated run saves."""

    round: Count
    state: Ref
    sealed_round: Count
    sealed: Ref
    error: Ref
    optimizer: Ref
    carried: Count
    offer: Offer | None
    snapshot: Snapshot | None = None  # only in a home of codec 1 or 2, and not read

    @property
    def fresh_steps(self) -> int:
        return 0

    def payloads(self) -> list[Ref]:
        offered = [self.offer.payload] if self.offer else []
        return [self.state, self.sealed, self.error, self.optimizer, *offered]


class ParkedDithered(Message):
    round: Count
    state: Ref  # the base, the live weights, and what is in flight
    optimizer: Ref
    carried: Count
    fresh_steps: Count
    offer: Offer | None

    def payloads(self) -> list[Ref]:
        return [self.state, self.optimizer, *([self.offer.payload] if self.offer else [])]


StopRecord = Parked | ParkedDithered


def load_stop_record(home: Home) -> StopRecord | None:
    return cast(StopRecord | None, home.load(RECORD, Parked, ParkedDithered))


def parked_payloads(home: Home) -> list[Ref]:
    record = load_stop_record(home)
    return record.payloads() if record else []
