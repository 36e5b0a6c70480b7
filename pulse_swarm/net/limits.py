"""What one peer may ask of another. docs/design/network.md states the same numbers."""

import time

MAX_REQUEST_BYTES = 256 * 1024
MAX_REPLY_BYTES = 4 * 1024 * 1024
MAX_STREAMS_PER_PEER = 64
MAX_STREAMS = 2048
MAX_STRANGER_STREAMS = 128  # shared by all peers that have not shown an invite
MAX_UPLOAD_BACKLOG_SECONDS = 5.0  # of chunks that wait for an uplink under --max-upload
REQUESTS_PER_SECOND = 2000  # chunks included
STRANGER_REQUESTS_PER_SECOND = 20
GOSSIP_PER_SECOND = 100
MAX_TRACKED_PEERS = 8192
MAX_GROUPS = 32  # of rollouts under way at one peer, which leaves half of its queue to the HTTP API
MAX_GROUPS_PER_TRAINER = 16


class Bucket:
    """A token bucket that holds `burst` seconds' worth, and can go into debt."""

    def __init__(self, rate: float, burst: float = 1.0) -> None:
        self._rate, self._burst = rate, burst
        self._paid_at = time.monotonic() - burst  # when all that is spent will have been earned

    def backlog(self) -> float:
        """Seconds until the debt is paid."""
        return max(0.0, self._paid_at - time.monotonic())

    def spend(self, amount: float) -> None:
        self._paid_at = max(self._paid_at, time.monotonic() - self._burst) + amount / self._rate


class Rates:
    """One bucket for each peer."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._buckets: dict[bytes, Bucket] = {}

    def allow(self, peer: bytes) -> bool:
        bucket = self._buckets.pop(peer) if peer in self._buckets else Bucket(self._rate)
        self._buckets[peer] = bucket  # last in the order, as the most recent
        if len(self._buckets) > MAX_TRACKED_PEERS:
            del self._buckets[next(iter(self._buckets))]
        if bucket.backlog():
            return False
        bucket.spend(1)
        return True
