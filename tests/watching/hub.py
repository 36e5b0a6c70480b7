"""A hub's log and books with no network, for runs whose every figure a test makes up."""

from pulse_swarm.protocol.reports import (
    GetCredits,
    GetLearning,
    RoundLearning,
    TellLearning,
    TellVerdicts,
    Verdict,
)
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.credit import CreditBook
from pulse_swarm.telemetry.learning import LearningBook
from pulse_swarm.telemetry.rounds import FILE, RoundMetricsBook
from tests.protocol import parts
from tests.protocol.parts import key


class Hub:
    def __init__(self, folder, run):
        self.path, self.history = folder / FILE, History(folder / "log.sqlite", run)
        self.history._db.execute("PRAGMA synchronous = OFF")
        self.chain = self.history.chain
        self.restart()

    def restart(self):
        self.figures = RoundMetricsBook(self.path, self.history, lambda: True)
        self.learning, self.credit = LearningBook(self.path, self.chain), CreditBook(self.path, self.history)

    def close_round(self, trainers, size=1000):
        chain = self.chain
        commit = parts.next_commit(chain, trainers, size, sealed=chain.seal and chain.sealed)
        self.history.add(parts.certify(chain, commit, "A"))
        self.history.add(parts.seal(chain, parts.version(chain.round, chain.round - 1), "A"))

    def hear_learning(self, trainer, round, excerpts=(), **figures):
        told = TellLearning(learning=RoundLearning(round=round, **figures), steps=1, excerpts=excerpts)
        self.learning.hear(key(trainer).id, told)

    def hear_verdicts(self, attesters, round, **verdicts):
        told = tuple(Verdict(peer=key(name).id, **fields) for name, fields in verdicts.items())
        for attester in attesters:
            self.credit.hear_verdicts(key(attester).id, TellVerdicts(round=round, verdicts=told))

    def rounds(self):
        return self.learning.page(GetLearning(after=0)).rounds

    def credits(self, names):
        found = {credit.peer: credit for credit in self.credit.page(GetCredits()).credits}
        assert found.keys() == set(parts.ids(names))
        return [found[peer] for peer in parts.ids(names)]
