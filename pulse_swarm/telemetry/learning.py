"""A hub's record of how each round's learning went, and the last few completions."""

from collections import deque
from collections.abc import Collection
from pathlib import Path
from statistics import fmean, median, mode

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.reports import (
    LEARNING_FIGURES,
    MAX_EXCERPTS,
    MAX_LEARNING_PAGE,
    Excerpts,
    GetLearning,
    HeardExcerpt,
    LearningPage,
    RoundLearning,
    TellLearning,
)
from pulse_swarm.telemetry.rounds import KEPT_ROUNDS, OPEN_ROUNDS, median_of_known
from pulse_swarm.telemetry.table import Table


class LearningBook:
    def __init__(self, path: Path, chain: Chain) -> None:
        self._table, self._chain = Table(path, "learning", RoundLearning), chain
        self._claims: dict[int, dict[bytes, RoundLearning]] = {}
        self._unwritten: set[int] = set()
        self._excerpts: deque[HeardExcerpt] = deque(maxlen=MAX_EXCERPTS)

    def hear(self, peer: bytes, told: TellLearning) -> None:
        """A trainer's first claim about a round is the one that counts."""
        round = told.learning.round
        if abs(round - self._chain.round) <= OPEN_ROUNDS and peer not in self._claims.get(round, ()):
            self._claims.setdefault(round, {})[peer] = told.learning
            self._unwritten.add(round)
            self._excerpts.extend(HeardExcerpt(round=round, peer=peer, excerpt=e) for e in told.excerpts)

    def write(self) -> None:
        newest = self._chain.round
        for round in sorted(round for round in self._unwritten if round <= newest):
            self._unwritten.remove(round)
            claims, stored = self._claims[round].values(), self._table.get(round)
            if not stored or len(claims) > stored.trainers:  # after a restart the file may know of more
                self._table.put({round: _summary(round, claims)})
            self._table.drop_up_to(newest - KEPT_ROUNDS)
        for round in [round for round in self._claims if round < newest - OPEN_ROUNDS]:
            del self._claims[round]

    def page(self, request: GetLearning) -> LearningPage:
        self.write()
        rounds = self._table.after(request.after, MAX_LEARNING_PAGE + 1)
        return LearningPage(rounds=tuple(rounds[:MAX_LEARNING_PAGE]), more=len(rounds) > MAX_LEARNING_PAGE)

    def excerpts(self) -> Excerpts:
        return Excerpts(recent=tuple(self._excerpts))


def _summary(round: int, claims: Collection[RoundLearning]) -> RoundLearning:
    """Medians, so that one false claim sets nothing. But one trainer's signal is the run's, so that is a mean."""
    figures = {key: median_of_known(getattr(claim, key) for claim in claims) for key in LEARNING_FIGURES}
    if signals := [claim.signal for claim in claims if claim.signal is not None]:
        figures["signal"] = fmean(signals)
    rewards = [dict(claim.rewards) for claim in claims]
    names = mode(map(tuple, rewards))
    named = tuple((name, median(each[name] for each in rewards if name in each)) for name in names)
    return RoundLearning(round=round, trainers=len(claims), rewards=named, **figures)
