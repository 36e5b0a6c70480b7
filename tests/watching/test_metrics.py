"""The figures that hubs keep, and the series that a viewer makes of them."""

from statistics import fmean

import pytest

from pulse_peers.monitor.watching.series import Series
from pulse_swarm.protocol.presence import Presence, Score, Work
from pulse_swarm.protocol.requests import GetFigures, RoundFigures
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry import rounds as module
from pulse_swarm.telemetry.rounds import RoundMetricsBook
from tests.protocol import parts
from tests.protocol.parts import digest, key


class Hub:
    def __init__(self, folder):
        self.path = folder / "figures.sqlite"
        self.history = History(folder / "log.sqlite", parts.make_run())
        self.restart()

    def restart(self):
        self.figures = RoundMetricsBook(self.path, self.history, lambda: True)

    def close_round(self):
        chain = self.history.chain
        self.history.add(
            parts.certify(chain, parts.next_commit(chain, "t", sealed=chain.seal and chain.sealed))
        )
        self.history.add(parts.seal(chain, parts.version(chain.round, chain.round - 1)))

    def hear(self, name, round, reward, sent=0.5, spent=1, role="trainer", steps=1):
        work = Work(round=round, steps=steps, sent=sent, milliseconds=(spent, 0, 0, 0, 0))
        self.figures.hear(key(name).id, Presence(sequence=0, role=role, reward=reward, work=work))

    def hear_score(self, name, round, weights, accuracy):
        score = Score(round=round, digest=digest(weights), accuracy=accuracy)
        self.figures.hear(key(name).id, Presence(sequence=0, role="inference", score=score))

    async def page(self, after=-1):
        return await self.figures.answer(b"", GetFigures(after=after))

    async def rewards(self):
        return [(row.round, row.reward) for row in (await self.page()).rounds]


@pytest.fixture
def hub(tmp_path):
    hub = Hub(tmp_path)
    hub.close_round()
    yield hub
    hub.history.close()


async def test_false_claims_do_not_set_the_figures(hub):
    hub.hear("a", 1, 0.25, 0.02, 900)
    hub.hear("b", 1, 0.5, 0.04, 1000)
    hub.hear("liar", 1, 1e6, 1.0, 2**32 - 1)
    hub.hear("liar", 1, -1e6)
    hub.hear("not a trainer", 1, 1e6, role="inference")
    hub.hear("a", 10**9, 0.5)
    hub.hear_score("server", 0, "m", 0.25)
    hub.hear_score("server", 1, "weights", 0.75)
    hub.hear_score("of other weights", 1, "other", 1.0)
    assert (await hub.page()).rounds == (
        RoundFigures(round=0, accuracy=0.25),
        RoundFigures(
            round=1, trainers=3, reward=0.5, sent=0.04, milliseconds=(1000, 0, 0, 0, 0), accuracy=0.75
        ),
    )


async def test_a_stale_or_absurd_reward_is_not_counted(hub):
    hub.hear("a", 1, 1e308)
    hub.hear("b", 1, 1e308)
    hub.hear("took no steps", 1, 0.5, steps=0)
    assert await hub.rewards() == [(1, None)]


async def test_a_claim_waits_for_its_commit_and_outlives_a_restart(hub):
    hub.hear("a", 2, 0.25)
    hub.hear("b", 2, 0.75)
    assert await hub.rewards() == []
    hub.close_round()
    assert await hub.rewards() == [(2, 0.5)]
    hub.restart()
    hub.hear("a", 2, 0.25)
    assert await hub.rewards() == [(2, 0.5)]


async def test_a_late_claim_does_not_replace_an_old_accuracy(hub, monkeypatch):
    monkeypatch.setattr(module, "OPEN_ROUNDS", 1)
    hub.hear_score("server", 1, "weights", 0.75)
    for _ in range(2):
        hub.close_round()
    await hub.page()
    hub.hear_score("latecomer", 1, "weights", 0.0)
    assert [row.accuracy for row in (await hub.page()).rounds] == [0.75]


async def test_a_damaged_file_is_started_afresh(hub):
    hub.path.write_bytes(b"damage" * 1000)
    hub.hear("a", 1, 0.25)
    assert await hub.rewards() == [(1, 0.25)]


async def test_old_rounds_go_and_the_rest_come_in_pages(hub, monkeypatch):
    monkeypatch.setattr(module, "KEPT_ROUNDS", 3)
    monkeypatch.setattr(module, "MAX_FIGURES", 2)
    for round in range(2, 7):
        hub.close_round()
        hub.hear("a", round, 0.5)
    pages = [await hub.page(), await hub.page(5)]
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
