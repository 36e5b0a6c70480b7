"""How far the DHT nodes' clocks are ahead of ours. Only the expiry of DHT records depends on it."""

import logging
import math
import time

from pulse_swarm.net.transport.rpc import Client
from pulse_swarm.protocol.requests import Welcome

log = logging.getLogger(__name__)

MAX_SKEW_SECONDS = 3.0
GOOD_TRIP_SECONDS = 1.0  # an offset is uncertain by half the round trip that measured it


class Clock:
    def __init__(self, client: Client) -> None:
        self._client = client
        self.offset = 0.0
        self._trip = math.inf
        # Our clock less the monotonic one, which shifts when it is set or the machine sleeps.
        self._epoch = 0.0

    async def compare(self, peer: bytes) -> None:
        """Measure the offset against a peer, unless a good measurement still holds."""
        wall, started = time.time(), time.monotonic()
        if abs(wall - started - self._epoch) > MAX_SKEW_SECONDS:
            self._trip, self._epoch = math.inf, wall - started
        if self._trip < GOOD_TRIP_SECONDS:
            return
        welcome = await self._client.attempt(peer, self._client.hello, Welcome)
        trip = time.monotonic() - started
        if welcome and trip < self._trip:
            self.offset, self._trip = welcome.clock - wall - trip / 2, trip
            if abs(self.offset) > MAX_SKEW_SECONDS + trip:
                log.warning(
                    "this clock is %.0f s %s the bootstrap's; the run works regardless, and NTP would fix it",
                    abs(self.offset),
                    "behind" if self.offset > 0 else "ahead of",
                )
