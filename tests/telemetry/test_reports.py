"""What a trainer tells the servers, and what they make of it."""

import asyncio
import html
import random
import re
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt

from pulse_peers.monitor.watching.contributors import Contributors
from pulse_peers.monitor.watching.series import Series
from pulse_peers.monitor.watching.stored import asking_home
from pulse_peers.organiser.card import about_run
from pulse_swarm.loco import StepReport
from pulse_swarm.net.limits import MAX_REQUEST_BYTES
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.records import MAX_ENTRIES
from pulse_swarm.protocol.reports import PHASES, GetCredits, RoundMetrics, Score, Standing, TrainerReport
from pulse_swarm.protocol.retention import BestScore
from pulse_swarm.protocol.wire import decode
from pulse_swarm.rl.metrics.samples import ScoredCompletion, ScoredGroup
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.readonly import borrowed
from pulse_swarm.tasks.task import Example
from pulse_swarm.telemetry import courier, credit
from pulse_swarm.telemetry.reports import trainer_report, verdict_report
from tests.protocol.parts import digest, ids, key, make_run
from tests.telemetry.server import Server

FINE, CLIPPED = {}, {"clipped": True}


@pytest.fixture
def server(tmp_path, request):
    server = Server(tmp_path, make_run("A", getattr(request, "param", "")))
    yield server
    server.history.close()


def test_one_false_claim_sets_no_figure_and_one_trainers_signal_counts(server):
    server.hear("a", 1, rewards=(("exact", 0.25),), signal=0.0, entropy=1.0)
    server.hear("b", 1, rewards=(("exact", 0.75),), signal=0.75, entropy=2.0)
    server.hear("liar", 1, rewards=(("other", 9.0),), signal=0.0, entropy=1e9)
    server.hear("liar", 1, entropy=0.0)
    server.hear("a", 10**9, entropy=0.0)
    assert server.rounds() == ()
    server.close_round("ab")
    expected = (RoundMetrics(round=1, trainers=3, rewards=(("exact", 0.5),), signal=0.25, entropy=2.0),)
    assert server.rounds() == expected
    server.restart()
    server.hear("late", 1, entropy=7.0)
    assert server.rounds() == expected


def test_any_round_fits_a_report():
    example = Example([{"role": "user", "content": "start" + "🙂" * 10**5 + "end"}], "\ud83d", "So: ")
    samples = [
        ScoredCompletion(text, 1, False, reward, {}) for text, reward in [("b", 1), ("a", -1e300), ("c", 0)]
    ]
    groups = [ScoredGroup(example, samples[:1]), ScoredGroup(example, samples)]
    told = trainer_report(
        {"round": 3, "steps": 8, "sent": 0.5, "contribution_bytes": 9, "reward": 1e308, "grad_norm": 1e30}
        | {"rewards": {"x" * 500: 1e300}, "phase_seconds": dict.fromkeys(PHASES, 1e12)},
        groups,
    )
    assert decode(told.encode(), TrainerReport) == told
    assert [excerpt.completion for excerpt in told.excerpts] == ["So: a", "So: b"]
    assert told.excerpts[0].prompt.startswith("start") and told.excerpts[0].prompt.endswith("end")
    peers = [digest(n) for n in range(MAX_ENTRIES)]
    report = StepReport(
        (), dict.fromkeys(peers, "why " * 99), dict.fromkeys(peers, 0.5), (), dict.fromkeys(peers, -0.1)
    )
    assert len(verdict_report(1, report).encode()) < MAX_REQUEST_BYTES


@pytest.mark.parametrize(("silent", "blamed"), [("a", "a"), ("ab", "ab"), ("abc", ""), ("abcd", "")])
def test_no_one_is_blamed_for_an_empty_contribution_when_most_are(silent, blamed):
    report = StepReport(ids("abcd"), {}, {}, ids(silent))
    assert {v.peer for v in verdict_report(1, report).verdicts if v.empty} == set(ids(blamed))


@pytest.mark.parametrize("server", ["VWX"], indirect=True)
def test_only_most_of_the_verifiers_are_believed(server):
    server.hear_verdicts("abV", 1, a=CLIPPED, b=CLIPPED)
    server.close_round("ab")
    assert [each.judged for each in server.credits("ab")] == [0, 0]
    server.hear_verdicts("WX", 1, a={"agreement": 0.5}, b={"left_out": "why"}, unlisted=CLIPPED)
    server.close_round("a")
    server.hear_verdicts("VWX", 2, a={"agreement": -0.25, "clipped": True})
    found = [(each.judged, each.clipped, each.left_out, each.agreement) for each in server.credits("ab")]
    assert found == [(2, 1, 0, 0.125), (1, 0, 1, None)]


def test_most_of_a_rounds_trainers_judge_a_run_without_verifiers(server):
    server.close_round("abc")
    server.hear_verdicts("a", 1, b=CLIPPED)
    server.hear_verdicts(["not", "of", "this", "round"], 1, a=CLIPPED)
    assert [each.clipped for each in server.credits("abc")] == [0, 0, 0]
    server.hear_verdicts("c", 1, b=CLIPPED)
    assert [each.clipped for each in server.credits("abc")] == [0, 1, 0]


def test_a_new_server_adds_what_it_has_heard_to_what_it_copies(server, tmp_path):
    (tmp_path / "new").mkdir()
    new = Server(tmp_path / "new", server.chain.run)
    for round in range(1, 6):
        for each, hears in ((server, round <= 4), (new, round >= 4)):
            each.close_round("a")
            if hears:
                each.hear_verdicts("a", round, a=CLIPPED | {"steps": 10**round})
    assert new.credits("a")[0].steps == 110_000
    server.hear_verdicts("a", 1, a={"steps": 7})
    for _ in range(2):
        new.credit.merge(server.credit.page(GetCredits()).records)
        assert [(each.steps, each.clipped) for each in new.credits("a")] == [(111_110, 5)]
    new.history.close()


def test_credit_outlives_its_trainer_and_a_restart_and_nothing_counts_twice(server):
    def report():
        server.hear_verdicts("ab", 1, a=CLIPPED | {"steps": 8}, b=FINE)
        for name in ("a", "a", "stranger"):
            server.credit.hear_name(key(name).id, "Ada")
            server.credit.hear_steps(key(name).id, 1, 128)  # its own claim earns nothing
        return server.credits("ab")

    server.close_round("ab")
    first = report()
    assert (first[0].name, first[0].steps, first[0].clipped) == ("Ada", 8, 1)
    assert report() == first
    server.restart()
    assert report() == first
    for _ in range(40):
        server.close_round("b")
    server.restart()
    assert server.credits("ab") == first


@pytest.mark.parametrize(
    ("fault", "mark", "rounds"),
    [(CLIPPED, "clipped", 3), ({"left_out": "why"}, "left out", 3), ({"empty": True}, "sends nothing", 8)],
)
def test_a_fault_that_goes_on_is_marked_until_it_stops(server, fault, mark, rounds):
    marks = []
    for round, verdict in enumerate([fault] * rounds + [FINE] * 10, 1):
        server.close_round("ab")
        server.hear_verdicts("ab", round, a=verdict, b=FINE)
        marks.append([each.marks for each in server.credits("ab")])
    assert marks[rounds - 2 : rounds] == [[(), ()], [(mark,), ()]] and marks[-1] == [(), ()]


def test_a_trainer_that_has_solved_its_prompts_is_not_marked_for_sending_nothing(server):
    for round in range(1, 11):
        server.close_round("abc")
        server.hear_verdicts("abc", round, a={"empty": True}, b={"empty": True}, c=FINE)
        server.write()
        server.credit.hear_signal(key("a").id, 0.0)
        server.credit.hear_signal(key("b").id, 0.5)
    assert [each.marks for each in server.credits("abc")] == [(), ("sends nothing",), ()]


@pytest.mark.parametrize(
    ("others", "own", "marked"),
    [(0.03, -0.03, True), (0.03, 0.0, True), (0.0, -0.03, True), (0.03, 0.012, False), (0.002, 0.0, False)],
    ids=["negates", "noise", "cancels another", "slow", "solved"],
)
def test_a_trainer_that_keeps_disagreeing_is_marked(server, others, own, marked):
    rng = random.Random(0)
    for round in range(1, 21):
        server.close_round("abc")
        means = {"a": own, "b": others, "c": others}
        server.hear_verdicts(
            "abc", round, **{n: {"agreement": rng.gauss(m, 0.005)} for n, m in means.items()}
        )
        marks = [each.marks for each in server.credits("abc")]
        assert not any(marks[1:]) and (not marks[0] or (marked and round >= 10))
    assert marks[0] == ("disagrees",) * marked


async def test_a_model_card_shows_a_name_as_text_and_no_later_round(server, tmp_path):
    async def fail(*_):
        raise PeerFailure("no answer")

    name = "![x](http://a.b)|<b>\n*www.a.b*`"
    for names in ("a", "a", "ab"):
        server.close_round(names)
    for round, weights, accuracy in [(0, "m", 0.25), (1, "weights", 0.5), (3, "weights", 0.75)]:
        score = Score(round=round, digest=digest(weights), accuracy=accuracy)
        server.book.hear_score(key("s").id, score)
    server.credit.hear_name(key("a").id, name)
    server.write()
    with borrowed(Home(tmp_path)) as copy:
        ask = asking_home(copy, server.history)
        second, third = [await about_run(server.history, [fail, ask], round) for round in (2, 3)]
        trusted = BestScore(peer=key("t").id, score=score.model_copy(update={"accuracy": 0.625}))
        assert "accuracy: 0.625;" in await about_run(server.history, [ask], 3, [trusted])
    assert "accuracy: not known for this round; it was 0.500 at round 1; the base model's is 0.250" in second
    assert "accuracy: 0.750; the base model's is 0.250" in third and "Task: smaller-number" in third
    cells = re.findall("<td.*?>(.*)</td>", MarkdownIt().enable("table").render(second))
    shown = html.escape(name.replace("\n", "?"))
    assert cells == [shown, f"<code>{peer_name(key('a').id)}</code>", "2", "1 to 2"]


async def test_a_viewer_gets_every_credit_in_pages(server, monkeypatch):
    async def ask(request, _):
        return server.credit.page(request)

    monkeypatch.setattr(credit, "MAX_ROWS", 2)
    contributors = Contributors()
    for round, names in enumerate(["abc", "cde", "ce", "c"], 1):
        server.close_round(names)
        contributors.count(server.history.commit(round))
        for name in names:
            server.credit.hear_name(key(name).id, name)
    await contributors.read(ask)
    rows = contributors.rows({key("e").id})
    keys = ("name", "contributions", "first_round", "last_round", "present", "steps", "clipped")
    assert [tuple(row[key] for key in keys) for row in rows[:2]] == [
        ("c", 4, 1, 4, False, None, None),
        ("e", 2, 2, 3, True, None, None),
    ]
    assert sorted(row["name"] for row in rows) == list("abcde")


async def test_a_server_that_was_away_gets_every_report_and_a_new_one_the_latest(monkeypatch):
    async def call(server, report, _):
        asked.append(server)
        if server == b"away" and asked.count(server) == 1:
            raise PeerFailure("no answer")
        got[server].append(report)
        return Standing()

    monkeypatch.setattr(courier, "RETRY_SECONDS", 0.01)
    asked, got, servers, connected = [], {b"away": [], b"new": []}, [b"away"], []
    mesh = SimpleNamespace(servers=servers.copy, connected_servers=connected.copy)
    sender = courier.Courier(SimpleNamespace(call=call), mesh, lambda *_: None)
    running = asyncio.create_task(sender.run())
    for number in range(6):
        sender.send(number)
    connected.append(b"away")
    while len(got[b"away"]) < 6:
        await asyncio.sleep(0.01)
    servers.append(b"new")
    connected.append(b"new")
    sender.send(6)
    running.cancel()
    await asyncio.wait([running])
    assert got == {b"away": [0, 1, 2, 3, 4, 5, 6], b"new": [2, 3, 4, 5, 6]}


def test_the_first_figure_stays_exact_and_trackers_get_each_once():
    series, told = Series(), []
    for round in range(1, 2001):
        series.put(round, reward=round / 2000)
        series.put(round - 20, accuracy=round / 4000 if round % 50 == 20 else None)  # scores come late
        told += [(number, key) for number, figures in series.news(round) for key in figures]
        series.fold(round)
    assert series.trends() == {
        "reward": {"first_round": 1, "first": 0.0005, "last_round": 2000, "last": 1.0},
        "accuracy": {"first_round": 0, "first": 0.005, "last_round": 1950, "last": 0.4925},
    }
    expected = [(n, "reward") for n in range(1, 2001)] + [(n, "accuracy") for n in range(0, 2000, 50)]
    assert sorted(told) == sorted(expected)
