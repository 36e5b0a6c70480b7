"""Peers of another release that this one has failed to understand, or to be understood by."""

import logging
from collections.abc import Iterable

from pulse_swarm.net.limits import MAX_TRACKED_PEERS
from pulse_swarm.protocol.identity import short_name

log = logging.getLogger(__name__)

NEWER = "that peer runs a newer pulse-swarm; upgrade this one"
OLDER = (
    "that peer runs an older pulse-swarm; ask the organiser to upgrade it"  # the first release sends this too
)


class Mismatches:
    """Each is logged once. It lasts until the same kind of request succeeds, since others may all along."""

    def __init__(self) -> None:
        self._known: dict[bytes, tuple[str, object]] = {}

    def note(self, peer: bytes, text: str, kind: object = None) -> None:
        if peer not in self._known and len(self._known) < MAX_TRACKED_PEERS:
            self._known[peer] = (text, kind)
            log.warning("peer %s: %s", short_name(peer), text)

    def clear(self, peer: bytes, kind: object) -> None:
        if peer in self._known and self._known[peer][1] is kind:
            del self._known[peer]

    def of(self, peer: bytes) -> str | None:
        return self._known[peer][0] if peer in self._known else None

    def among(self, peers: Iterable[bytes], title: str = "voter") -> str | None:
        return next((f"{title} {short_name(peer)}: {self.of(peer)}" for peer in peers if self.of(peer)), None)
