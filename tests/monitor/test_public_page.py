"""The page of a made-up run of 10,000 rounds and 1,000 contributors, served live and as static files."""

import json
import math
import re
import socket
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.records import Rollback, TaskChange
from pulse_swarm.protocol.reports import Excerpt, Excerpts, HeardExcerpt, Score
from pulse_swarm.protocol.retention import About, BestScore, Keeping, Kept, KeptVersion, SignedKeeping
from pulse_swarm.storage.home import KEPT, Home
from pulse_swarm.telemetry.rounds import excerpts_table
from tests.monitor.browser import PAINTED, open_page, photograph
from tests.monitor.test_long_run import give_up_quickly
from tests.protocol import parts
from tests.protocol.parts import digest, key
from tests.swarm.harness import Cluster
from tests.telemetry.server import Server

ROUNDS, VOLUNTEERS = 10_000, 1000
ABOUT = About(
    title="<img src=x onerror=alert(1)> Sums",
    description="We teach <b>sums</b>.\n" + "W" * 300,
    how_to_join="Ask at <a href='//elsewhere.invalid'>the forum</a>",
)
CHANGES = {
    3000: {"lr": 2e-6},
    5000: {"rollback": Rollback(round=4096, digest=digest("weights"), patch=parts.ref("back"))},
    7000: {"task_change": TaskChange(start=7001, name="<i>harder")},
}


def write_run(server):
    chain = server.chain
    for round in range(1, ROUNDS + 1):
        names = [] if round in CHANGES else [f"v{round % VOLUNTEERS}"]
        if round in CHANGES:
            change = parts.amendment(chain.run, chain.amendments + 1, **CHANGES[round])
            commit = parts.next_commit(chain, "", sealed=chain.sealed, amendment=change)
            server.history.add(parts.certify(chain, commit, "A"))
            if not chain.seal:
                server.history.add(parts.seal(chain, parts.version(round, round - 1), "A"))
        else:
            server.close_round(names)
        for name in names:
            level = 0.9 - 0.6 * math.exp(-((round - 1) % 7000) / 1500)
            server.credit.hear_name(key(name).id, f"<{name}>")
            server.hear(name, round, reward=level, sources=(("sums", level), ("code", level / 2)))
            if round % 100 == 1:
                server.hear_score("s", round, "weights", 0.25 if round == 7001 else level)
        if round % 20 == 0:
            server.write()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    run = parts.make_run("A", "VWX", rounds=ROUNDS)
    with Cluster(tmp_path_factory.mktemp("page"), None) as cluster, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        home = Home(cluster.run)
        with home.locked():
            home.save("spec", run.signed)
        cluster.join.write_text(
            JoinCode(run.id, (Address("ip4", *closed.getsockname()).of(key("A").id),), None).encode()
        )
        write_run(server := Server(cluster.run, run))
        server.history.close()
        best = BestScore(peer=run.id, score=Score(round=9901, digest=digest("weights"), accuracy=0.81))
        kept = KeptVersion(round=4096, digest=digest("weights"), reason="series", patch=None)
        rules = SignedKeeping.by(key("owner"), run.id, Keeping(number=1, about=ABOUT))
        home.save(KEPT, Kept(signed=rules, scores=(best,), versions=(kept,)))
        excerpt = Excerpt(
            prompt="private prompt", completion="4", answer="private answer", reward=1.0, cut_off=False
        )
        heard = HeardExcerpt(round=ROUNDS, peer=key("v1").id, excerpt=excerpt)
        excerpts_table(server.path).put({0: Excerpts(recent=(heard,))})
        yield cluster


@contextmanager
def hosting(folder):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}/"
        host.shutdown()


def check(page):
    for id, text in ("title", ABOUT.title), ("description", ABOUT.description):
        assert page.locator(f"#{id}").text_content() == text
    expect(page.locator("#tile-accuracy")).to_contain_text("at round 9901, from 0.25 at round 7001")
    expect(page.locator("#milestones li")).to_have_text(
        [
            "round 9901bestheld-out accuracy 0.81",
            "round 7001task<i>harder",
            "round 5000rollbackback to the weights of round 4096",
            "round 3001ratelr 2e-06",
        ]
    )
    expect(page.locator("#sources .u-legend")).to_contain_text("code")
    assert all(page.evaluate(PAINTED, ["learning", colour]) for colour in ("green", "red", "purple", "text"))
    assert page.locator("main img, h1 img, main b, main i, #joining a").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_live_page_in_each_state_on_a_phone_and_in_the_dark(cluster):
    dashboard = cluster.spawn("dashboard", cluster.run, "--port", 0)
    url = cluster.until(lambda: re.findall(r"http://\S+(?=\n)", dashboard.log))[0]
    with open_page(url) as page:
        expect(page.locator("#banner")).to_have_text("The run has ended at round 10000.")
        assert "keeps trying" not in dashboard.log  # it did not wait to find the bootstrap off
        expect(page.locator("#completions")).to_contain_text("private prompt")
        status = page.request.get(f"{url}/status.json").json()
        for state, banner in (
            ({}, "The run has ended at round 10000."),
            ({"ended": False, "paused": "0 of 1 voters answer"}, re.compile("^Paused: 0 of 1")),
            ({"ended": False, "reached": True}, ""),
        ):
            page.route(
                "**/status.json",
                partial(lambda body, route, _=None: route.fulfill(json=body), status | state),
            )
            for width, scheme in (1280, "light"), (390, "dark"):
                page.set_viewport_size({"width": width, "height": 800})
                page.emulate_media(color_scheme=scheme)
                page.reload()
                expect(page.locator("#everyone")).to_contain_text("1,000 trainers in all")
                expect(page.locator("#banner")).to_have_text(banner)
                check(page)
        expect(page.locator("#how-to-join")).to_have_text(ABOUT.how_to_join)
        photograph(page, "large")
    assert dashboard.stop() == 0


def test_the_static_page_has_a_link_for_each_volunteer_and_nothing_private(cluster):
    out = cluster.folder / "site" / "run"
    for _ in range(2):
        cluster.command("dashboard", cluster.run, "--out", out, prepare=[give_up_quickly])
    text, run = (out / "status.json").read_text(), Home(cluster.run).run()
    assert len(json.loads(text)["contributors"]) == VOLUNTEERS
    for secret in "private", "127.0.0.1", run.id.hex()[:13], cluster.join.read_text(), str(cluster.folder):
        assert secret not in text
    with hosting(out.parent) as url, open_page(f"{url}run/") as page:
        expect(page.locator("#contributors tr")).to_have_count(100)
        check(page)
        page.fill("#search", "<v777>")
        page.locator("#contributors a").click()
        assert page.url.endswith(f"#{peer_name(key('v777').id)[-8:]}")
        page.reload()
        expect(page.locator("#volunteer")).to_have_text(
            "<v777>rank 777 of 1,00010 contributions, 0.1% of all · rounds 777 to 9777"
        )
    assert "is not empty" in cluster.failure("dashboard", cluster.run, "--out", out.parent)
