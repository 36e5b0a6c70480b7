"""The metrics that servers keep by round, and the series that a viewer makes of them."""

import sqlite3
from contextlib import closing
from statistics import fmean

import msgpack
import pytest

from pulse_peers.monitor.watching.series import Series
from pulse_swarm.protocol.reports import GetMetrics, RoundMetrics, TrainerReport
from pulse_swarm.protocol.wire import BadMessage, decode
from pulse_swarm.telemetry import rounds as module
from tests.protocol import parts
from tests.telemetry.server import Server


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path, parts.make_run("A"))
    server.close_round()
    yield server
    server.history.close()


def rewards(server):
    return [(row.round, row.reward) for row in server.rounds()]


def test_false_claims_do_not_set_the_metrics(server):
    server.hear("a", 1, reward=0.25, sent=0.02, milliseconds=(900, 0, 0, 0, 0))
    server.hear("b", 1, reward=0.5, sent=0.04, milliseconds=(1000, 0, 0, 0, 0))
    server.hear("liar", 1, reward=1e6, sent=1.0, milliseconds=(2**32 - 1, 0, 0, 0, 0), accuracy=1.0)
    server.hear("liar", 1, reward=-1e6)
    server.hear("a", 10**9, reward=0.5)
    server.hear_score("scorer", 0, "m", 0.25)
    server.hear_score("scorer", 1, "weights", 0.75)
    server.hear_score("of other weights", 1, "other", 1.0)
    assert server.rounds() == (
        RoundMetrics(round=0, accuracy=0.25),
        RoundMetrics(
            round=1, trainers=3, reward=0.5, sent=0.04, milliseconds=(1000, 0, 0, 0, 0), accuracy=0.75
        ),
    )


def test_an_absurd_reward_is_refused():
    with pytest.raises(BadMessage):
        decode(
            msgpack.packb([1, "TrainerReport", {"metrics": {"round": 1, "reward": 1e308}, "steps": 1}]),
            TrainerReport,
        )


def test_a_claim_waits_for_its_commit_and_outlives_a_restart(server):
    server.hear("a", 2, reward=0.25)
    server.hear("b", 2, reward=0.75)
    assert rewards(server) == []
    server.close_round()
    assert rewards(server) == [(2, 0.5)]
    server.restart()
    server.hear("a", 2, reward=0.25)
    assert rewards(server) == [(2, 0.5)]


def test_a_score_waits_for_its_seal(server):
    chain = server.chain
    server.history.add(parts.certify(chain, parts.next_commit(chain, "t", sealed=chain.sealed), "A"))
    server.hear_score("scorer", 2, "weights", 0.75)
    assert [row.accuracy for row in server.rounds()] == [None]
    server.history.add(parts.seal(chain, parts.version(2, 1), "A"))
    assert [row.accuracy for row in server.rounds()] == [0.75]


def test_a_late_claim_does_not_replace_an_old_accuracy(server, monkeypatch):
    monkeypatch.setattr(module, "OPEN_ROUNDS", 1)
    server.hear_score("scorer", 1, "weights", 0.75)
    for _ in range(2):
        server.close_round()
    server.write()
    server.hear_score("latecomer", 1, "weights", 0.0)
    assert [row.accuracy for row in server.rounds()] == [0.75]


def test_another_servers_rounds_fill_the_gaps_and_the_fuller_summary_wins(server):
    server.close_round()
    server.hear("a", 1, reward=0.25)
    server.hear_score("scorer", 1, "weights", 0.75)
    server.hear("a", 2, reward=0.25)
    server.write()
    theirs = [
        RoundMetrics(round=0, accuracy=0.5),
        RoundMetrics(round=1, trainers=2, reward=0.5),
        RoundMetrics(round=2),
    ]
    server.book.merge(theirs)
    assert [(row.reward, row.accuracy) for row in server.rounds()] == [(None, 0.5), (0.5, 0.75), (0.25, None)]


def test_the_two_tables_of_an_older_home_become_one(server):
    old = {
        "figures": ("RoundFigures", {"round": 1, "trainers": 2, "reward": 0.5, "accuracy": 0.75}),
        "learning": ("RoundLearning", {"round": 1, "trainers": 2, "rewards": [["exact", 0.5]], "kl": 0.125}),
    }
    with closing(sqlite3.connect(server.path, isolation_level=None)) as db:
        for table, message in old.items():
            db.execute(f"CREATE TABLE {table} (round INTEGER PRIMARY KEY, data BLOB NOT NULL)")
            db.execute(f"INSERT INTO {table} VALUES (1, ?)", [msgpack.packb([1, *message])])
    for _ in range(2):
        server.restart()
        expected = RoundMetrics(
            round=1, trainers=2, reward=0.5, accuracy=0.75, rewards=(("exact", 0.5),), kl=0.125
        )
        assert server.rounds() == (expected,)


def test_a_damaged_file_is_started_afresh(server):
    server.path.write_bytes(b"damage" * 1000)
    server.hear("a", 1, reward=0.25)
    assert rewards(server) == [(1, 0.25)]


def test_old_rounds_go_and_the_rest_come_in_pages(server, monkeypatch):
    monkeypatch.setattr(module, "KEPT_ROUNDS", 3)
    monkeypatch.setattr(module, "MAX_ROWS", 2)
    for round in range(2, 7):
        server.close_round()
        server.hear("a", round, reward=0.5)
    pages = [server.book.page(GetMetrics(after=after)) for after in (-1, 5)]
    assert [([row.round for row in page.rounds], page.more) for page in pages] == [
        ([4, 5], True),
        ([6], False),
    ]


@pytest.mark.parametrize("stride", [7, 5000])
def test_a_long_run_is_thinned_to_means(stride):
    series, last = Series(), 5000
    for round in range(1, last + 1):
        series.put(round, reward=round**2, accuracy=0.5 if round == 1234 else None)
        if round % stride == 0 or round == last:
            series.fold(round)
    rows = series.rows()
    ends = [row["round"] for row in rows]
    assert 300 < len(rows) <= 500 and ends[-100:] == list(range(last - 99, last + 1))
    for before, row in zip([0, *ends], rows, strict=False):
        assert row["reward"] == pytest.approx(fmean(n**2 for n in range(before + 1, row["round"] + 1)))
        assert row["accuracy"] == (0.5 if before < 1234 <= row["round"] else None)
