"""Which trainers keep pushing against the rest. The rules are in integers, and their memory is part of the state."""

from collections.abc import Collection, Mapping, Sequence
from statistics import median_low

from blake3 import blake3

from pulse_swarm.loco.agreement import PARTS
from pulse_swarm.protocol.memory import REMEMBERED, STRIKE

REASON = "it keeps pushing against the other trainers"
# Honest trainers agree by several times this while they learn, and by chance they seldom disagree by as much.
CLEAR = PARTS // 100
LIMIT = 6
# Two that disagree cannot be told apart.
QUORUM = 3

# `note_shortfalls` counts in sixteenths of the standard deviation of honest agreement.
SIGMA = 16
# From this sum of shortfalls on a trainer is suspect. Its weight is halved, and halved again for each SIGMA more.
# That costs little when it hits an honest trainer by chance, so it can come early, and barring can come late.
SUSPECT, BARRING, HIGHEST = 5 * SIGMA // 2, 13 * SIGMA, 15 * SIGMA
# So much of each round's shortfall is forgiven.
FORGIVEN = 3 * SIGMA // 4
# The most that one round adds, as does one that shows no work.
WORST_ROUND = 4 * SIGMA


def _key(peer: bytes) -> bytes:
    return blake3(peer).digest(16)


class Strikes:
    """A trainer gathers strikes when it clearly disagrees with the rest, and with enough of them it is barred.

    Its agreement is still measured then, and it returns when it has worked them off. A run whose rate follows the
    crowd counts them by `note_shortfalls`, and one whose rate is fixed by `note`.
    """

    def __init__(self, data: bytes = b"") -> None:
        if len(data) % STRIKE.size:
            raise ValueError("its record of strikes is damaged")
        self._records = {key: (strikes, barred) for key, strikes, barred in STRIKE.iter_unpack(data)}

    def pack(self) -> bytes:
        return b"".join(STRIKE.pack(key, *record) for key, record in self._records.items())

    def barred(self, peers: Sequence[bytes]) -> set[bytes]:
        """Those of a round's senders that are left out. They are always a minority."""
        found = {peer for peer in peers if self._records.get(_key(peer), (0, False))[1]}
        return found if 2 * len(found) < len(peers) else set()

    def note(self, agreement: Mapping[bytes, int]) -> None:
        """A strike for each trainer that disagrees clearly and more than most do. `LIMIT` of them bar it."""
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

    def suspects(self, peers: Sequence[bytes]) -> set[bytes]:
        """The barred, and those that are well on the way to it. They too are always a minority."""
        found = {peer for peer in peers if self._records.get(_key(peer), (0, False)) >= (SUSPECT, False)}
        found |= (barred := self.barred(peers))
        return found if 2 * len(found) < len(peers) else barred

    def halvings(self, peer: bytes) -> int:
        """Of a suspect's weight."""
        return 1 + max(0, self._records[_key(peer)][0] - SUSPECT) // SIGMA

    def note_shortfalls(self, shortfalls: Mapping[bytes, int], failed: Collection[bytes]) -> None:
        """Add up how far each trainer's agreement falls short of the others', less an allowance (a CUSUM test).

        `failed` are those whose contributions showed no work at all.
        """
        for peer in sorted({*shortfalls, *failed}):
            strikes, barred = self._records.pop(_key(peer), (0, False))
            added = WORST_ROUND if peer in failed else shortfalls[peer] - FORGIVEN
            if (strikes := min(strikes + min(added, WORST_ROUND), HIGHEST)) > 0:
                self._records[_key(peer)] = strikes, barred or strikes >= BARRING
        self._records = dict(list(self._records.items())[-REMEMBERED:])
