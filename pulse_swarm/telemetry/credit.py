"""A hub's record of everyone who ever contributed: their names, their steps, and the verdicts on their work."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Any

from pulse_swarm.net.limits import MAX_TRACKED_PEERS
from pulse_swarm.protocol.reports import MAX_CREDITS, Credit, CreditPage, GetCredits, TellVerdicts
from pulse_swarm.protocol.wire import Count, Message
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.marks import WINDOW, Judged, judged, marks_for
from pulse_swarm.telemetry.rounds import OPEN_ROUNDS
from pulse_swarm.telemetry.table import Table

MAX_STEPS = 1 << 20  # in one claim, so that no sum overflows
# Attesters of the first release tell no verdicts, so a majority may never speak. After this many rounds,
# a majority of those who have spoken will do.
PATIENCE_ROUNDS = 4


class CreditRecord(Message):
    credit: Credit
    stepped: Count = 0  # the newest round in its steps
    screened: Count = 0  # and in its verdicts
    compared: Count = 0  # verdicts in the mean agreement
    recent: tuple[Judged, ...] = ()


def attesters(history: History, round: int) -> frozenset[bytes]:
    """Whose word seals a recent round that has contributions."""
    chain = history.chain
    named = chain.verifiers or [entry.peer for entry in history.commit(round).entries]
    return frozenset(named) - chain.revoked


class CreditBook:
    def __init__(self, path: Path, history: History) -> None:
        self._table, self._history = Table(path, "credit", CreditRecord, "peer BLOB"), history
        self._unwritten: dict[bytes, CreditRecord] = {}
        self._steps: dict[int, dict[bytes, int | None]] = {}  # None once counted
        self._told: dict[int, dict[bytes, TellVerdicts]] = {}
        self._settled: set[int] = set()
        self._names: dict[bytes, str] = {}  # not yet in a record
        self._listed = 0  # the newest commit whose contributors have records

    @cached_property
    def _records(self) -> dict[bytes, CreditRecord]:
        return {record.credit.peer: record for record in self._stored}

    @cached_property
    def _stored(self) -> list[CreditRecord]:
        return self._table.after(b"", -1)

    @cached_property
    def _counted_before(self) -> dict[bytes, tuple[int, int]]:
        """Peers repeat themselves, and what was counted before a restart must not count again."""
        return {record.credit.peer: (record.stepped, record.screened) for record in self._stored}

    def _is_open(self, round: int) -> bool:
        return round > 0 and abs(round - self._history.chain.round) <= OPEN_ROUNDS

    def hear_name(self, peer: bytes, name: str) -> None:
        if len(self._names) >= MAX_TRACKED_PEERS:
            self._names.clear()
        self._names[peer] = name

    def hear_steps(self, peer: bytes, round: int, steps: int) -> None:
        if self._is_open(round) and round > self._counted_before.get(peer, (0, 0))[0]:
            self._steps.setdefault(round, {}).setdefault(peer, min(steps, MAX_STEPS))

    def hear_verdicts(self, peer: bytes, told: TellVerdicts) -> None:
        """They may come before their commit, which says whether the peer is to be believed."""
        may_attest = peer in (self._history.chain.verifiers or [peer])
        if may_attest and self._is_open(told.round) and told.round not in self._settled:
            self._told.setdefault(told.round, {}).setdefault(peer, told)

    def of(self, peer: bytes) -> Credit:
        return self._record(peer).credit

    def page(self, request: GetCredits) -> CreditPage:
        self.write()
        peers = sorted(peer for peer in self._records if peer > request.after)
        return CreditPage(credits=tuple(map(self.of, peers[:MAX_CREDITS])), more=len(peers) > MAX_CREDITS)

    def write(self) -> None:
        """Only the log opens a record, so strangers to an open run fill no table."""
        chain = self._history.chain
        for commit in self._history.commits(max(self._listed, chain.round - OPEN_ROUNDS - 1)):
            self._listed = commit.round
            for entry in commit.entries:
                if entry.peer not in self._records:
                    self._change(entry.peer, {})
        for round in sorted(round for round in self._told if round <= chain.round):
            self._settle(round)
        for round in sorted(round for round in self._steps if round <= chain.round):
            self._count_steps(round)
        for peer in self._names.keys() & self._records.keys():
            if (name := self._names.pop(peer)) != self.of(peer).name:
                self._change(peer, {"name": name})
        self._steps = {round: claims for round, claims in self._steps.items() if self._is_open(round)}
        self._told = {round: told for round, told in self._told.items() if self._is_open(round)}
        self._settled = set(filter(self._is_open, self._settled))
        if self._unwritten and self._table.put(self._unwritten):
            self._unwritten.clear()

    def _record(self, peer: bytes) -> CreditRecord:
        return self._records.get(peer) or CreditRecord(credit=Credit(peer=peer))

    def _change(self, peer: bytes, credit: dict[str, Any], **rest: Any) -> None:
        record = self._record(peer)
        changed = record.model_copy(update={"credit": record.credit.model_copy(update=credit), **rest})
        self._records[peer] = self._unwritten[peer] = changed

    def _count_steps(self, round: int) -> None:
        claims = self._steps[round]
        for peer, steps in claims.items():
            if steps is not None and peer in self._records:
                record, claims[peer] = self._record(peer), None
                self._change(peer, {"steps": record.credit.steps + steps}, stepped=max(record.stepped, round))

    def _settle(self, round: int) -> None:
        """Honest attesters all say the same, so the verdicts are those that most of them give."""
        believed = attesters(self._history, round)
        votes = Counter(told for peer, told in self._told[round].items() if peer in believed)
        electorate = votes.total() if round + PATIENCE_ROUNDS <= self._history.chain.round else len(believed)
        for told, count in votes.most_common(1):
            if 2 * count > electorate:
                del self._told[round]
                self._settled.add(round)
                verdicts = {each.verdict.peer: each for each in judged(told.verdicts)}
                for peer in verdicts.keys() & {entry.peer for entry in self._history.commit(round).entries}:
                    if round > self._counted_before.get(peer, (0, 0))[1]:
                        self._judge(round, verdicts[peer])

    def _judge(self, round: int, newest: Judged) -> None:
        verdict, record = newest.verdict, self._record(newest.verdict.peer)
        credit, compared, recent = record.credit, record.compared, (*record.recent, newest)[-WINDOW:]
        changes: dict[str, Any] = {
            "judged": credit.judged + 1,
            "clipped": credit.clipped + verdict.clipped,
            "left_out": credit.left_out + (verdict.left_out is not None),
            "marks": marks_for(recent),
        }
        if verdict.agreement is not None:
            mean, compared = credit.agreement or 0.0, compared + 1
            changes["agreement"] = max(-1.0, min(1.0, mean + (verdict.agreement - mean) / compared))
        self._change(
            verdict.peer, changes, screened=max(record.screened, round), compared=compared, recent=recent
        )
