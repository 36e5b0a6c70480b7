"""A server's log and telemetry with no network, for runs whose every metric a test makes up."""

from pulse_swarm.protocol.reports import GetCredits, GetMetrics, RoundMetrics, Score, Verdict, VerdictReport
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.credit import CreditBook
from pulse_swarm.telemetry.rounds import FILE, RoundBook
from tests.protocol import parts
from tests.protocol.parts import digest, key


class Server:
    def __init__(self, folder, run):
        self.path, self.history = folder / FILE, History(folder / "log.sqlite", run)
        self.history.hurry()
        self.chain = self.history.chain
        self.restart()

    def restart(self):
        self.book, self.credit = RoundBook(self.path, self.history), CreditBook(self.path, self.history)

    def close_round(self, trainers="t", size=1000):
        chain = self.chain
        commit = parts.next_commit(chain, trainers, size, sealed=chain.seal and chain.sealed)
        self.history.add(parts.certify(chain, commit, "A"))
        self.history.add(parts.seal(chain, parts.version(chain.round, chain.round - 1), "A"))

    def hear(self, trainer, round, **metrics):
        self.book.hear(key(trainer).id, RoundMetrics(round=round, **metrics))

    def hear_score(self, scorer, round, weights, accuracy):
        self.book.hear_score(key(scorer).id, Score(round=round, digest=digest(weights), accuracy=accuracy))

    def hear_verdicts(self, attesters, round, **verdicts):
        told = tuple(Verdict(peer=key(name).id, **fields) for name, fields in verdicts.items())
        for attester in attesters:
            self.credit.hear_verdicts(key(attester).id, VerdictReport(round=round, verdicts=told))

    def write(self):
        self.book.write()
        self.credit.write()

    def rounds(self, after=-1):
        return self.book.page(GetMetrics(after=after)).rounds

    def credits(self, names):
        found = {record.credit.peer: record.credit for record in self.credit.page(GetCredits()).records}
        assert found.keys() == set(parts.ids(names))
        return [found[peer] for peer in parts.ids(names)]
