"""The two steps by which voters seal a version, and one voter's count of them.

A seal is a majority of the voters' signatures on a round's version. Attesters may tell different voters
different things, so a voter does not sign what it is told at once. It first *witnesses* one version, by
announcing it to the other voters, and then signs only a version that a majority has witnessed. Since each voter
witnesses one version a round, at most one version of a round is ever signed by anyone.
"""

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import is_signed
from pulse_swarm.protocol.records import Seal, Version
from pulse_swarm.protocol.wire import Message, Signature


class Witness(Message):
    version: Version


class SealVote(Message):
    version: Version
    signature: Signature


class SealVotes:
    """Counts the witnesses and signatures for the chain's newest round, and makes the seal when there are enough."""

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._witnessed: dict[bytes, Version] = {}
        self._signatures: dict[bytes, bytes] = {}
        self.agreed: Version | None = None  # the only version that any voter may sign

    @property
    def reported(self) -> list[Version]:
        """The versions that voters have witnessed, in the order in which we heard of them."""
        return list(self._witnessed.values())

    @property
    def is_split(self) -> bool:
        return not self.agreed and len(set(self._witnessed.values())) > 1

    def count(self, voter: bytes, message: Witness | SealVote) -> Seal | None:
        chain, version = self._chain, message.version
        if chain.seal or version.round != chain.round:
            return None
        if isinstance(message, Witness):
            self._witnessed[voter] = version
            if not self.agreed and list(self._witnessed.values()).count(version) >= chain.majority:
                self.agreed = version
        elif is_signed(voter, chain.run.id, chain.sealing(version), message.signature):
            self.agreed = self.agreed or version
            if version == self.agreed:
                self._signatures[voter] = message.signature
            if len(self._signatures) >= chain.majority:
                return Seal(version=self.agreed, signatures=tuple(self._signatures.items()))
        return None
