"""The record that a clean stop leaves in a trainer's home."""

from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.records import Snapshot
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.wire import Count, Message
from pulse_swarm.storage.home import Home

RECORD = "parked"


class Parked(Message):
    round: Count
    state: Ref
    sealed_round: Count
    sealed: Ref
    error: Ref
    optimizer: Ref
    carried: Count
    offer: Offer | None
    snapshot: Snapshot | None = None  # one that the voters may still be fetching

    def payloads(self) -> list[Ref]:
        return [
            self.state,
            self.sealed,
            self.error,
            self.optimizer,
            *([self.offer.payload] if self.offer else []),
        ]


def parked_payloads(home: Home) -> list[Ref]:
    parked = home.load(RECORD, Parked)
    if parked is None:
        return []
    return parked.payloads() + ([parked.snapshot.state, parked.snapshot.anchor] if parked.snapshot else [])
