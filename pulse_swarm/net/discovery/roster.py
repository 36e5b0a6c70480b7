"""Who is in the run, as each peer's own signed presence tells it."""

import time
from collections.abc import Callable

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import Presence, SignedPresence
from pulse_swarm.protocol.requests import MAX_ROSTER

FRESH_SECONDS = 30.0
REMEMBER_SECONDS = 300.0  # so that a copy of an old presence cannot bring a dead peer back


class Members:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._entries: dict[bytes, tuple[SignedPresence, float]] = {}
        self.listeners: list[Callable[[bytes, Presence], None]] = []  # each gets all news

    def refusal(self, signed: SignedPresence) -> str | None:
        if not signed.holds(self._chain.run.id):
            return "the signature is wrong"
        return self._chain.refusal(signed.signer, signed.body.shown, signed.body.need)

    def add(self, signed: SignedPresence, firsthand: bool = False) -> bool:
        """Whether it was news. A peer's own word counts even if its clock has been set back."""
        now = time.monotonic()
        known, at = self._entries.get(signed.signer, (None, 0.0))
        if known and signed.body.sequence <= known.body.sequence and not (firsthand and now - at > 5):
            return False
        if self.refusal(signed):
            return False
        if not known and len(self._entries) >= MAX_ROSTER:
            self._entries = {
                peer: entry for peer, entry in self._entries.items() if now - entry[1] < FRESH_SECONDS
            }
            if len(self._entries) >= MAX_ROSTER and not self._chain.is_member(signed.signer, "trainer"):
                return False
        self._entries[signed.signer] = (signed, now)
        for listener in self.listeners:
            listener(signed.signer, signed.body)
        return True

    def get(self, peer: bytes) -> Presence | None:
        entry = self._entries.get(peer)
        return entry[0].body if entry else None

    def present(self) -> list[SignedPresence]:
        now = time.monotonic()
        self._entries = {
            peer: entry for peer, entry in self._entries.items() if now - entry[1] < REMEMBER_SECONDS
        }
        return [
            signed
            for signed, at in self._entries.values()
            if now - at < FRESH_SECONDS
            and signed.body.state != "leaving"
            and signed.signer not in self._chain.revoked
        ][:MAX_ROSTER]
