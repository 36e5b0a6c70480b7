"""A made-up run of 600 rounds that has ended, seen through the commands while its bootstrap is off."""

import json
import math
import random
import re
import socket

import pytest
from playwright.sync_api import expect

from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.reports import Score
from pulse_swarm.storage.home import Home
from tests.monitor.browser import PAINTED, open_page, photograph
from tests.protocol.parts import digest, key, make_run
from tests.swarm.harness import Cluster
from tests.telemetry.server import Server
from tests.telemetry.trackers import from_tensorboard

ROUNDS = 600
NAMES = {"a": "W" * 32, "b": "می\u200cشود\u3000👩\u200d🔬", "c": "left early", "d": "too fast"}
UNREPORTED = range(300, 360)
UNSCORED = range(200, 450)
# How many of a chart's columns, and rows, between two rounds have a pixel of a colour.
EXTENT = """([id, name, from, to]) => {
  const probe = document.createElement("canvas").getContext("2d");
  probe.fillStyle = getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
  probe.fillRect(0, 0, 1, 1);
  const [wanted] = new Uint32Array(probe.getImageData(0, 0, 1, 1).data.buffer);
  const [canvas, area] = ["canvas", ".u-over"].map((part) => document.querySelector(`#${id} ${part}`));
  const [left, right] = [from, to].map((round) => Math.round(area.offsetLeft + (area.clientWidth * round) / 612));
  const image = canvas.getContext("2d").getImageData(left, 0, right - left, canvas.height);
  const pixels = [...new Uint32Array(image.data.buffer).entries()].filter(([, pixel]) => pixel === wanted);
  const count = (place) => new Set(pixels.map(([index]) => place(index))).size;
  return [count((index) => index % image.width), count((index) => Math.floor(index / image.width))];
}"""


def give_up_quickly():
    from pulse_swarm.node import joining

    joining.CONTACT_SECONDS = 0.5


def accuracy(round):
    return 0.31 if round == 0 else 0.62


def report_round(server, round, trainers, rng):
    reward, quiet = 1 - 0.7 * math.exp(-round / 120) - rng.random() / 20, round > ROUNDS - 4
    spent = (9000, 600, 10**7 if round == 560 else 900, 90, 400)
    for name in trainers:
        server.credit.hear_name(key(name).id, NAMES[name])
    rewards = (("numeric", 1.0 if quiet else reward), ("<b>format", min(1.0, round / 50)))
    figures = {
        "length": 80 + round / 9,
        "cut_off": 1 / (3 + round / 40),
        "entropy": 2 * (1 - reward),
        "kl": round / 1e4,
    }
    figures |= {"signal": 0.0 if quiet else 1 - reward, "grad_norm": rng.random()}
    for name in trainers:
        server.hear(name, round, reward=reward, sent=0.01, milliseconds=spent, rewards=rewards, **figures)
    verdicts = {name: {"agreement": 0.2, "clipped": name == "d", "steps": 8} for name in trainers}
    server.hear_verdicts("VW", round, **verdicts)


@pytest.fixture
def cluster(tmp_path):
    run, rng = make_run("A", "VWX", rounds=ROUNDS), random.Random(0)
    with Cluster(tmp_path, None) as cluster, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        home = Home(cluster.run)
        with home.locked():
            home.save("spec", run.signed)
        code = JoinCode(run.id, (Address("ip4", *closed.getsockname()).of(key("A").id),), None)
        cluster.join.write_text(code.encode())
        server = Server(cluster.run, run)
        for round in range(ROUNDS + 1):
            trainers = "ab" + "c" * (round <= 100) + "d" * (round > 550)
            if round:
                server.close_round(trainers, 2_000_000)
            if round and round not in UNREPORTED:
                report_round(server, round, trainers, rng)
            if (round == 0 or round % 10 == 1) and round not in UNSCORED and round < 520:
                score = Score(
                    round=round, digest=digest("weights" if round else "m"), accuracy=accuracy(round)
                )
                server.book.hear_score(key("s").id, score)
            if round % 20 == 0:
                server.write()
        server.history.close()
        yield cluster


def check_status(status):
    assert (status["ended"], status["reached"], status["paused"]) == (True, False, None)
    assert status["trends"]["accuracy"] == {"first_round": 0, "first": 0.31, "last_round": 511, "last": 0.62}
    assert len(status["rounds"]) <= 500 and "full reward" in status["no_signal"]
    assert status["rounds"][0]["accuracy"] == 0.31
    rows = {row["name"]: row for row in status["contributors"]}
    keys = ("contributions", "steps", "first_round", "last_round", "present", "clipped", "marks")
    assert {name: tuple(rows[NAMES[name]][key] for key in keys) for name in "acd"} == {
        "a": (600, 8 * 540, 1, 600, None, 0, []),
        "c": (100, 800, 1, 100, None, 0, []),
        "d": (50, 400, 551, 600, None, 50, ["clipped"]),
    }
    assert rows[NAMES["b"]]["agreement"] == pytest.approx(0.2)


def check_charts(page):
    expect(page.locator("#tile-accuracy")).to_contain_text("0.62at round 511, from 0.31 at round 0")
    expect(page.locator("#learning .u-legend")).to_contain_text("0.62 at round 511")
    expect(page.locator("#rewards .u-legend")).to_contain_text("<b>format")
    for chart, colour in [
        ("signal", "green"),
        ("entropy", "purple"),
        ("kl", "orange"),
        ("rewards", "orange"),
    ]:
        assert page.evaluate(PAINTED, [chart, colour])
    drawn = {
        (colour, first): page.evaluate(EXTENT, ["learning", colour, first, first + 40])[0]
        for colour, first in [("blue", 310), ("blue", 400), ("orange", 310), ("orange", 100)]
    }
    assert [part for part, columns in drawn.items() if columns] == [("blue", 400), ("orange", 100)]
    assert page.evaluate(EXTENT, ["time", "blue", 100, 200])[1] > 50  # pixels of height, beside the pause


def check_leaderboard_on_a_phone(page, status):
    page.set_viewport_size({"width": 390, "height": 844})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 390")
    for row, expected in zip(page.locator("#contributors tr").all(), status["contributors"], strict=True):
        name, count = row.locator("bdi"), row.locator(".count")
        assert (name.text_content(), name.get_attribute("title")) == (expected["name"],) * 2
        assert count.text_content() == str(expected["contributions"])
        left, right = name.bounding_box(), count.bounding_box()
        assert left["x"] >= 0 and right["x"] + right["width"] <= 390 and abs(left["y"] - right["y"]) < 10
    page.locator("#contributors .id").first.click()
    assert page.evaluate("getSelection().toString()") == status["contributors"][0]["id"]


def test_an_ended_run_is_shown_from_its_folder(cluster):
    def files():
        return {path: path.read_bytes() for path in cluster.run.iterdir() if path.is_file()}

    before, quick, reports = files(), [give_up_quickly], cluster.folder / "reports"
    flags = ("--port", 0, "--report-to", "tensorboard", "--report-dir", reports)
    dashboard = cluster.spawn("dashboard", cluster.run, *flags, prepare=quick)
    text = cluster.spawn("status", cluster.join, prepare=quick)
    url = cluster.until(lambda: re.findall(r"http://\S+(?=\n)", dashboard.log))[0]
    with open_page(url) as page:
        expect(page.locator("#banner")).to_have_text("The run has ended at round 600.")
        status = json.loads(page.request.get(f"{url}/status.json").text())
        check_status(status)
        expect(page.locator("#warning")).to_contain_text("no gradient")
        expect(page.locator("#contributors tr").last).to_contain_text("clipped")
        photograph(page, "long")
        check_charts(page)
        check_leaderboard_on_a_phone(page, status)
    assert text.wait() == 0 and dashboard.stop() == 0
    assert "held-out accuracy: 0.31 at round 0, 0.62 at round 511" in text.log and "paused" not in text.log
    assert "not learning: The rewards gave no gradient" in text.log
    assert re.search(
        r"round +numeric +<b>format +signal +length +cut off +entropy +KL +gradient norm", text.log
    )
    assert re.search(r"too fast +50 +400 +551 to 600 +50 +0 +\+0.200 +CLIPPED", text.log)
    tracked = from_tensorboard(reports)
    assert tracked["kl"] == {n: pytest.approx(n / 1e4) for n in range(1, ROUNDS + 1) if n not in UNREPORTED}
    assert files() == before
