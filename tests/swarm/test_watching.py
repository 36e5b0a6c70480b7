"""One real swarm, seen through the dashboard, status, Prometheus, doctor and the observer."""

import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from statistics import fmean

import httpx
import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from tests.monitor.browser import PAINTED, open_page
from tests.swarm.inspection import commits, contributors

HOSTILE = "<img src=x>[red]\x1b[2J\u202e:cat:"
AS_TEXT = "<img src=x>[red]?[2J?:cat:"
PARAMETERS = 90_880


def take_a_hostile_name():
    from pulse_swarm.telemetry.metrics import Metrics

    attach = Metrics.attach
    Metrics.attach = lambda self, swarm, service: (
        attach(self, swarm, service),
        swarm.presence.update(name=HOSTILE),
    )


def get(url, **options):
    return httpx.get(url, trust_env=False, timeout=60, **options)


def url_in(cluster, peer):
    return cluster.until(lambda: re.findall(r"http://\S+(?=\n)", peer.log))[-1]


@contextmanager
def observing(cluster):
    """A new interpreter, since the harness's peers have Hivemind loaded."""
    lines, imports = cluster.folder / "observed", cluster.folder / "imports"
    command = [sys.executable, "-X", "importtime", "-m", "pulse_peers", "observe", cluster.join]
    with lines.open("w") as out, imports.open("w") as errors:
        process = subprocess.Popen(command, stdout=out, stderr=errors)
    try:
        yield process, lines
    finally:
        process.kill()
        process.wait()
    loaded = set(re.findall(r"\| +(\w+)$", imports.read_text(), re.MULTILINE))
    assert "libp2p" in loaded and not loaded & {"torch", "hivemind"}
    assert "Traceback" not in imports.read_text()


def check_page(page, cluster):
    expect(page.locator("#peers tr")).to_have_count(4)
    expect(page.locator("#peers bdi")).to_have_text(["server", AS_TEXT, "plain", ""])
    assert page.locator("main img").count() == 0
    expect(page.locator("#peers td:nth-child(6)")).to_have_text(["yes", "no", "yes", "yes"])
    expect(page.locator("#banner")).to_be_hidden()
    expect(page.locator("#voters")).to_contain_text("up, at round")
    for chart, colour in [
        ("learning", "blue"),
        ("learning", "orange"),
        ("bytes", "green"),
        ("time", "blue"),
        ("sparsity", "blue"),
    ]:
        cluster.until(lambda: page.evaluate(PAINTED, [chart, colour]))  # noqa: B023
    first = page.locator("#tile-round strong")
    expect(first).not_to_have_text(first.inner_text())


def check_figures(status, bootstrap, trainers, server):
    """Against the log as stored, and each peer's own file."""
    log, rows = commits(bootstrap), {row["round"]: row for row in status["rounds"]}
    sizes = [entry["payload"]["size"] for commit in log for entry in commit.get("entries", ())]
    assert status["totals"]["contribution_bytes"] == sum(sizes)
    assert status["totals"]["diloco_bytes"] == 4 * PARAMETERS * len(sizes)
    (peer,) = [peer for peer in status["peers"] if peer["id"] == server.id]
    assert (peer["lag"], peer["digest_sealed"]) == (0, True)

    exact = [commit for commit in log[-100:] if len(contributors(commit)) == 2]
    matched = 0
    for commit in exact:
        row = rows[commit["round"]]
        assert row["contribution_bytes"] == fmean(entry["payload"]["size"] for entry in commit["entries"])
        own = [
            event for peer in trainers for event in peer.events("trained") if event["round"] == row["round"]
        ]
        # A report can be overtaken by the next before a voter hears it.
        for key in ("reward", "sent"):
            claims = [event[key] for event in own if event[key] is not None]
            assert row[key] is None or row[key] in [*claims, pytest.approx(fmean(claims))]
        matched += row["sent"] == pytest.approx(fmean(event["sent"] for event in own))
    assert matched
    assert any(row["entropy"] and row["rewards"].keys() == {"correct"} for row in rows.values())
    credited = {row["id"]: (row["steps"] > 0, row["left_out"]) for row in status["contributors"]}
    assert credited == {trainer.id: (True, 0) for trainer in trainers}
    scored = {event["round"]: event["accuracy"] for event in server.events("evaluated")}
    shown = {round: row["accuracy"] for round, row in rows.items() if row["accuracy"] is not None}
    by_trainers = {event["round"] for trainer in trainers for event in trainer.events("scored")}
    assert 0 in shown and shown.keys() <= scored.keys() | by_trainers
    for round in (
        shown.keys() & scored.keys()
    ):  # trainers answer in other batches, which can turn a close call
        assert shown[round] == pytest.approx(scored[round], abs=0.04 * (round in by_trainers))


def check_prometheus(cluster, trainer):
    before = trainer.events("trained")
    text = get(url_in(cluster, trainer)).text
    samples = {
        (sample.name.removeprefix("pulse_swarm_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    cluster.advance(2, trainer)
    after = trainer.events("trained")
    for name, figure in {
        ("steps_total",): lambda event: event["steps"],
        ("contribution_bytes_total",): lambda event: event["contribution_bytes"],
        ("phase_seconds_total", "steps"): lambda event: event["phase_seconds"]["steps"],
    }.items():
        assert 0 < sum(map(figure, before)) <= samples[name] <= sum(map(figure, after))
    assert samples["stream_bytes_total", "received"] > 0 and samples["paused",] == 0
    assert f'peer="{trainer.id}"' in text
    assert all(sum(event["phase_seconds"].values()) <= event["seconds"] for event in after)


def test_a_run_can_be_watched(cluster):
    cluster.init(start_trainers=2, min_round_seconds=1.0)
    bootstrap = cluster.bootstrap("run", "--name", "server")
    server = cluster.add("serve", "server", "--evaluate-every", 8)
    dashboard = cluster.spawn("dashboard", cluster.join, "--port", 0)
    url = url_in(cluster, dashboard)
    with observing(cluster) as (observer, observed), open_page(url) as page:
        expect(page.locator("#banner")).to_have_text("Waiting: 0 of the 2 needed trainers ready.")
        assert get(url, headers={"Host": "rebound.invalid"}).status_code == 403
        cluster.until(lambda: server.events("evaluated"))
        trainers = [
            cluster.add("train", "a", "--name", "plain", "--prometheus", 0),
            cluster.add("train", "b", "--listen", "none", prepare=[take_a_hostile_name]),
        ]
        watcher = cluster.spawn("status", cluster.join, "--watch")
        doctor = cluster.spawn("doctor", cluster.join, "--home", cluster.folder / "new")
        cluster.advance(3, *trainers)
        check_page(page, cluster)
        run_id = cluster.status()["run"]
        assert get(f"{url}/status.json").json()["run"] == run_id[:12]
        api = server.events("listening")[0]["url"]
        for public in (f"{url}/status.json", url_in(cluster, trainers[0]), f"{api}/models"):
            assert run_id[:13] not in get(public).raise_for_status().text
        check_prometheus(cluster, trainers[0])
        assert doctor.wait() == 0, doctor.log
        passed = re.findall(r"^ok +(\w+)", doctor.log, re.MULTILINE)
        assert passed == [
            "versions",
            "daemon",
            "bootstrap",
            "run",
            "clock",
            "verifiers",
            "inbound",
            "GPU",
            "kernels",
            "memory",
            "disk",
        ]

        assert bootstrap.stop() == 0
        expect(page.locator("#banner")).to_contain_text("Paused: 0 of 1 voters answer")
        expect(page.locator("#voters")).to_contain_text("does not answer")
        cluster.until(lambda: "paused: 0 of 1 voters answer" in watcher.log)
        assert watcher.stop(signal.SIGINT) == 0
        assert AS_TEXT in watcher.log and "\x1b" not in watcher.log
        heard = len(observed.read_text())
        bootstrap.start()
        cluster.until(
            lambda: re.search(r"committed.*gossip.*\n.*sealed.*gossip", observed.read_text()[heard:])
        )
        cluster.command("amend", cluster.run, "--end")
        expect(page.locator("#banner")).to_contain_text("The run has ended")
        assert [trainer.wait() for trainer in trainers] == [0, 0]
        assert observer.wait(120) == 0
        assert dashboard.stop() == 0
        expect(page.locator("#banner")).to_contain_text("these metrics are old")

    def settled():
        status = json.loads(cluster.command("status", cluster.join, "--json"))
        return (
            any(peer["role"] == "inference" and peer["round"] == status["round"] for peer in status["peers"])
            and status
        )

    # This look begins after the last round, and the bootstrap has restarted since the first ones.
    status = cluster.until(settled)
    check_figures(status, bootstrap, trainers, server)
    text, digests = observed.read_text(), cluster.digests()
    assert re.findall(r"round (\d+) committed", text) == [str(n + 1) for n in range(status["round"])]
    seals = re.findall(r"round (\d+) sealed.*digest (\w+)", text)
    assert seals and all(digests[int(round)].startswith(digest) for round, digest in seals)
