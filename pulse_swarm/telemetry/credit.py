"""A server's record of everyone who ever contributed: their names, their steps, and the verdicts on their work."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from pulse_swarm.net.limits import MAX_TRACKED_PEERS
from pulse_swarm.protocol.records import MAX_ENTRIES
from pulse_swarm.protocol.reports import (
    MAX_ROWS,
    Credit,
    CreditPage,
    CreditRecord,
    GetCredits,
    Judged,
    Score,
    Standing,
    VerdictReport,
)
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.marks import WINDOW, excused, judged, marks_for
from pulse_swarm.telemetry.rounds import OPEN_ROUNDS
from pulse_swarm.telemetry.table import Table

MAX_STEPS = 1 << 20  # in one claim, so that no sum overflows


def attesters(history: History, round: int) -> frozenset[bytes]:
    """The peers whose verdicts on a recent round's contributions are believed: those whose attestations seal it,
    or in a sliced run the voters."""
    chain = history.chain
    if chain.slices:
        return frozenset(chain.voters)
    named = chain.verifiers or [entry.peer for entry in history.commit(round).entries]
    return frozenset(named) - chain.revoked


class CreditBook:
    """A record notes the newest round that it has counted. A report that is repeated therefore counts once,
    and recent claims can be counted again on top of a record that was copied from another server."""

    def __init__(self, path: Path, history: History) -> None:
        self._table, self._history = Table(path, "credit", CreditRecord, "peer BLOB"), history
        self._unwritten: dict[bytes, CreditRecord] = {}
        self._steps: dict[int, dict[bytes, int]] = {}
        self._reports: dict[
            int, dict[bytes, VerdictReport]
        ] = {}  # by round, and by the attester that sent it
        self._verdicts: dict[int, list[Judged]] = {}  # on which most of a round's attesters agree
        self._signals: dict[bytes, float | None] = {}  # the share of groups with any, as last reported
        self._names: dict[bytes, str] = {}  # not yet in a record
        self._counts: list[int] = []  # of everyone's contributions, in order
        self._listed = 0  # the newest commit whose contributors have records

    @cached_property
    def _records(self) -> dict[bytes, CreditRecord]:
        return {record.credit.peer: record for record in self._table.after(b"", -1)}

    def _is_open(self, round: int) -> bool:
        return round > 0 and abs(round - self._history.chain.round) <= OPEN_ROUNDS

    def hear_name(self, peer: bytes, name: str) -> None:
        if len(self._names) >= MAX_TRACKED_PEERS:
            self._names.clear()
        self._names[peer] = name

    def hear_steps(self, peer: bytes, round: int, steps: int) -> None:
        """Only a publisher is taken at its word. Elsewhere the verdicts say what steps each contribution shows."""
        if self._history.chain.run.spec.exchange.has_outer_step:
            return
        if self._is_open(round) and len(self._steps.get(round, ())) < MAX_TRACKED_PEERS:
            self._steps.setdefault(round, {}).setdefault(peer, min(steps, MAX_STEPS))

    def hear_signal(self, peer: bytes, signal: float | None) -> None:
        if peer in self._records:
            self._signals[peer] = signal

    def hear_verdicts(self, peer: bytes, report: VerdictReport) -> None:
        """They may come just before their commit, which says whether the peer is to be believed."""
        chain, round = self._history.chain, report.round
        if chain.verifiers or chain.slices or 0 < round <= chain.round:
            may_attest = self._is_open(round) and peer in attesters(self._history, round)
        else:
            may_attest = round == chain.round + 1 and len(self._reports.get(round, ())) < MAX_ENTRIES
        if may_attest and round not in self._verdicts:
            self._reports.setdefault(report.round, {}).setdefault(peer, report)

    def of(self, peer: bytes) -> Credit:
        return self._record(peer).credit

    def standing(self, peer: bytes, score: Score | None) -> Standing:
        own, counts = self.of(peer), self._counts
        rank = 1 + len(counts) - bisect_right(counts, own.judged) if own.judged else 0
        return Standing(
            marks=own.marks, steps=own.steps, rank=rank, contributors=max(rank, len(counts)), score=score
        )

    def page(self, request: GetCredits) -> CreditPage:
        self.write()
        peers = sorted(peer for peer in self._records if peer > request.after)
        records = (self._records[peer].model_copy(update={"recent": ()}) for peer in peers[:MAX_ROWS])
        return CreditPage(records=tuple(records), more=len(peers) > MAX_ROWS)

    def merge(self, theirs: Iterable[CreditRecord]) -> None:
        """Take another server's records, with the recent claims that we have heard counted on top of them.

        Our own record of a contributor stays only where it has counted more than that.
        """
        self.write()
        ours = dict(self._records)
        for record in theirs:
            peer, name = record.credit.peer, record.credit.name or self.of(record.credit.peer).name
            self._records[peer] = record
            self._change(peer, {"name": name})
        self._count_claims()
        for peer, record in ours.items():
            merged = self.of(peer)
            if (record.credit.steps, record.credit.judged) >= (merged.steps, merged.judged):
                self._records[peer] = record
                self._change(peer, {"name": merged.name})
        self.write()

    def write(self) -> None:
        """Count the claims of committed rounds, and store the records that have changed.

        Only a commit opens a record, so strangers to an open run cannot fill the table.
        """
        chain = self._history.chain
        for commit in self._history.commits(max(self._listed, chain.round - OPEN_ROUNDS - 1)):
            self._listed = commit.round
            for entry in commit.entries:
                if entry.peer not in self._records:
                    self._change(entry.peer, {})
        self._count_claims()
        for peer in self._names.keys() & self._records.keys():
            if (name := self._names.pop(peer)) != self.of(peer).name:
                self._change(peer, {"name": name})
        for claims in (self._steps, self._reports, self._verdicts):
            for round in [round for round in claims if not self._is_open(round)]:
                del claims[round]
        self._counts = sorted(record.credit.judged for record in self._records.values())
        if self._unwritten and self._table.put(self._unwritten):
            self._unwritten.clear()

    def _record(self, peer: bytes) -> CreditRecord:
        return self._records.get(peer) or CreditRecord(credit=Credit(peer=peer))

    def _change(self, peer: bytes, credit: dict[str, Any], **rest: Any) -> None:
        record = self._record(peer)
        changed = record.model_copy(update={"credit": record.credit.model_copy(update=credit), **rest})
        self._records[peer] = self._unwritten[peer] = changed

    def _count_claims(self) -> None:
        for round in sorted({*self._reports, *self._verdicts, *self._steps}):
            if round <= self._history.chain.round:
                self._count(round)

    def _count(self, round: int) -> None:
        if round in self._reports:
            self._settle(round)
        for each in self._verdicts.get(round, ()):
            if round > self._record(each.verdict.peer).screened:
                self._judge(round, each)
        for peer, steps in self._steps.get(round, {}).items():
            if (record := self._records.get(peer)) and round > record.stepped:
                self._change(peer, {"steps": record.credit.steps + steps}, stepped=round)

    def _settle(self, round: int) -> None:
        """Honest attesters all say the same, so the verdicts are those that more than half of them give.

        In a sliced run only the voter that made the patch has any.
        """
        believed = attesters(self._history, round)
        votes = Counter(report for peer, report in self._reports[round].items() if peer in believed)
        for report, count in votes.most_common(1):
            if 2 * count > len(believed) or self._history.chain.slices:
                del self._reports[round]
                listed = {entry.peer for entry in self._history.commit(round).entries}
                self._verdicts[round] = [
                    each for each in judged(report.verdicts) if each.verdict.peer in listed
                ]

    def _judge(self, round: int, newest: Judged) -> None:
        newest = excused(newest, self._signals.get(newest.verdict.peer))
        verdict, record = newest.verdict, self._record(newest.verdict.peer)
        credit, compared, recent = record.credit, record.compared, (*record.recent, newest)[-WINDOW:]
        changes: dict[str, Any] = {
            "steps": credit.steps + min(verdict.steps, MAX_STEPS),
            "judged": credit.judged + 1,
            "clipped": credit.clipped + verdict.clipped,
            "left_out": credit.left_out + (verdict.left_out is not None),
            "marks": marks_for(recent, screened=bool(self._history.chain.settings(round).max_crowd)),
        }
        if verdict.agreement is not None:
            mean, compared = credit.agreement or 0.0, compared + 1
            changes["agreement"] = max(-1.0, min(1.0, mean + (verdict.agreement - mean) / compared))
        self._change(verdict.peer, changes, screened=round, compared=compared, recent=recent)
