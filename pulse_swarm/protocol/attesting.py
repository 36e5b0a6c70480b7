"""Counting the versions that trainers or verifiers attest."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import TypeVar

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.exchanges import PATCH_BYTES_PER_PARAMETER
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.round_deadline import Heard

T = TypeVar("T")


def agreed(claims: Mapping[bytes, T], attesters: Collection[bytes]) -> T | None:
    """The claim of more than half of the attesters."""
    if 2 * len(claims) <= len(attesters):
        return None
    counts = Counter(claim for peer, claim in claims.items() if peer in attesters)
    return next((claim for claim, count in counts.items() if 2 * count > len(attesters)), None)


class Attestations:
    """Remembers the first result that each attester announces, which still counts after the attester has left."""

    def __init__(self, chain: Chain, heard: Mapping[bytes, Heard]) -> None:
        self._chain, self._heard = chain, heard
        self._versions: dict[bytes, Version] = {}
        self._round = chain.round
        self._version: Version | None = None

    def version(self) -> Version | None:
        """The newest round's version, once more than half of its attesters name the same one."""
        chain = self._chain
        if self._round != chain.round:
            self._round, self._versions, self._version = chain.round, {}, None
        if self._version:
            return self._version
        base = chain.base.round if chain.base else 0
        for peer in chain.attesters.difference(self._versions) & self._heard.keys():
            claim = self._heard[peer].presence.version
            if (
                claim
                and (claim.round, claim.base) == (chain.round, base)
                and claim.patch.size <= chain.run.spec.max_size(PATCH_BYTES_PER_PARAMETER)
            ):
                self._versions[peer] = claim
        self._version = agreed(self._versions, chain.attesters)
        return self._version

    @property
    def disagree(self) -> bool:
        return not self._version and len(set(self._versions.values())) > 1
