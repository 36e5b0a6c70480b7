"""Which trainers keep pushing against the rest. The rule is in integers, and its memory is part of the state."""

import struct
from collections.abc import Mapping, Sequence
from statistics import median_low

from blake3 import blake3

from pulse_swarm.loco.agreement import PARTS

REASON = "it keeps pushing against the other trainers"
# Honest trainers agree by several times this while they learn, and by chance they seldom disagree by as much.
CLEAR = PARTS // 100
LIMIT = 6
# Two that disagree cannot be told apart.
QUORUM = 3
# As many as a commit can list. The longest unseen are forgotten first.
REMEMBERED = 1024
_RECORD = struct.Struct("<16sB?")  # a hash of the peer's id, its strikes, and whether it is barred


def _key(peer: bytes) -> bytes:
    return blake3(peer).digest(16)


class Strikes:
    """A trainer gets a strike when it clearly disagrees with the rest, and more than most do.

    At `LIMIT` strikes it is barred. Its agreement is still measured, and it returns when it has worked them off.
    """

    def __init__(self, data: bytes = b"") -> None:
        if len(data) % _RECORD.size:
            raise ValueError("its record of strikes is damaged")
        self._records = {key: (strikes, barred) for key, strikes, barred in _RECORD.iter_unpack(data)}

    def pack(self) -> bytes:
        return b"".join(_RECORD.pack(key, *record) for key, record in self._records.items())

    def barred(self, peers: Sequence[bytes]) -> set[bytes]:
        """Those of a round's senders that are left out. They are always a minority."""
        found = {peer for peer in peers if self._records.get(_key(peer), (0, False))[1]}
        return found if 2 * len(found) < len(peers) else set()

    def note(self, agreement: Mapping[bytes, int]) -> None:
        if len(agreement) < QUORUM:
            return
        threshold = min(-CLEAR, 2 * median_low(agreement.values()))
        for peer, parts in sorted(agreement.items()):
            strikes, barred = self._records.pop(_key(peer), (0, False))
            if parts < threshold:
                strikes = min(strikes + 1, LIMIT)
            elif not barred:
                strikes -= 2
            elif parts >= 0:
                strikes -= 1
            if strikes > 0:
                self._records[_key(peer)] = strikes, barred or strikes == LIMIT
        self._records = dict(list(self._records.items())[-REMEMBERED:])
