"""This peer's own presence, which its parts fill in and the heartbeats carry to the voters."""

from typing import TypedDict, Unpack

from pulse_swarm.concurrency import Signal
from pulse_swarm.protocol.presence import Offer, Presence, Role, State
from pulse_swarm.protocol.records import Version


class PresenceChanges(TypedDict, total=False):
    """The fields of `Presence` that a peer's parts may set. The rest are filled in when it is signed."""

    state: State
    round: int
    digest: bytes
    holds_up_to: int | None
    inherited: int
    offer: Offer
    version: Version
    restart: int
    room: int
    trouble: str
    name: str
    reachable: bool
    rollouts: bool


class OwnPresence:
    def __init__(self, role: Role) -> None:
        self.current = Presence(sequence=0, role=role)
        self.changed = Signal()

    def update(self, **changes: Unpack[PresenceChanges]) -> None:
        """Once the peer has said that it is leaving, nothing changes any more."""
        updated = self.current.model_copy(update=changes)
        if updated != self.current and self.current.state != "leaving":
            self.current = updated
            self.changed.fire()
