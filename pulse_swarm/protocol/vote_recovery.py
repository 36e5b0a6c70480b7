"""How a voter that lost its votes finds the first round in which it cannot have voted."""

from pulse_swarm.protocol.chain import Chain


class VoteRecovery:
    """A voter votes in round r only after a majority has accepted round r - 1, and each of those held commit r - 2.

    The damaged voter asks the others how long their logs are. Once so many have answered that every majority
    includes one of them, and no answer is over h, it cannot have voted in any round after h + 2, and may vote
    from there on. The count starts again if the voters change meanwhile. A lone voter has no one to ask.
    """

    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._voters = chain.voters
        self._logs: dict[bytes, int] = {}

    def hear(self, voter: bytes, round: int) -> None:
        """`round` must answer a question asked after the loss; an older report proves nothing."""
        self._follow_voters()
        if round <= self._chain.round:
            self._logs.setdefault(voter, self._chain.round)

    def _follow_voters(self) -> None:
        if self._voters is not self._chain.voters:
            self._voters, self._logs = self._chain.voters, {}

    def is_over(self) -> bool:
        self._follow_voters()
        needed = len(self._voters) - self._chain.majority + 1
        passed = sum(round + 2 <= self._chain.round for round in self._logs.values())
        return passed >= needed
