"""A real swarm says how its learning goes and who does the work, through every accident that it meets."""

import json
import re
import signal
from functools import partial
from statistics import fmean

import pytest
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from pulse_swarm.loco import DitheredWeights
from pulse_swarm.tasks.task import SmallerNumber
from tests.monitor.browser import PAINTED, open_page, photograph
from tests.swarm.inspection import commits, contributors
from tests.swarm.saboteurs import wrap
from tests.swarm.test_watching import get, url_in
from tests.telemetry.trackers import from_tensorboard, from_wandb

MARKUP = "<img src=x>\x1b[2J"
FIGURES = ("signal", "length", "cut_off", "entropy", "kl", "grad_norm")


def ask_in_markup_and_pay_nothing_after(flag):
    @wrap(SmallerNumber, "reward")
    def _(reward, self, example, text):
        return 0.0 if flag.exists() else float(sum(text.encode()) % 2)

    @wrap(SmallerNumber, "examples")
    def _(examples, self, seed):
        for example in examples(self, seed):
            example.messages[0]["content"] += MARKUP
            yield example


def send_zeros():
    @wrap(DitheredWeights, "contribute")
    def _(contribute, self, *arguments):
        for name, weight in self._weights.items():
            weight.copy_(self.base[name])
        return contribute(self, *arguments)


def be_impatient():
    from pulse_peers.monitor.watching import view
    from pulse_swarm.node import joining

    joining.CONTACT_SECONDS, view.PERIOD_SECONDS = 2.0, 0.5


def check_own_reports(trainer, samples, reports):
    """The trainer's figures, against its samples."""
    lines, events = list(map(json.loads, samples.read_text().splitlines())), trainer.events("trained")
    events = [event for event in events if event["steps"]]
    for event in events:
        own = [line for line in lines if line["round"] == event["round"]]
        groups = {(line["step"], line["group"]): set() for line in own}
        for line in own:
            groups[line["step"], line["group"]].add(line["reward"])
        assert len(own) == event["steps"] * 4 * 8 and own[0]["prompt"][0]["content"].endswith(MARKUP)
        assert event["rewards"] == {"correct": pytest.approx(fmean(line["reward"] for line in own))}
        assert event["signal"] == fmean(len(rewards) > 1 for rewards in groups.values())
        assert event["length"] == fmean(line["length"] for line in own)
        assert f"round {event['round']}: signal in {event['signal']:.0%} of groups" in trainer.log
    for tracked in (from_tensorboard(reports), from_wandb(reports)):
        for key in FIGURES:
            assert tracked[key] == {
                event["round"]: pytest.approx(event[key], abs=1e-6, rel=1e-6) for event in events
            }
        assert tracked["rewards/correct"] == {e["round"]: pytest.approx(e["reward"]) for e in events}


def check_credit(status, bootstrap, trainers):
    log, rows = commits(bootstrap), {row["id"]: row for row in status["contributors"]}
    assert rows.keys() == {trainer.id for trainer in trainers}
    for trainer in trainers:
        row, rounds = rows[trainer.id], [c["round"] for c in log if trainer.id in contributors(c)]
        assert (row["name"], row["contributions"]) == (trainer.name, len(rounds))
        assert (row["first_round"], row["last_round"], row["left_out"]) == (rounds[0], rounds[-1], 0)
        assert (row["agreement"] is None) == (trainer.name == "idle")
        steps = sum(event["steps"] for event in trainer.events("trained"))
        # Steps earn credit as far as they show, and the last ones had no gradient.
        useful = sum(
            event["steps"] * event["signal"] for event in trainer.events("trained") if event["steps"]
        )
        assert row["steps"] == 0 if trainer.name == "idle" else 0 < useful / 2 < row["steps"] <= steps


def check_the_runs_figures(status, trainers, reports):
    tracked = from_tensorboard(reports)
    events = [event for trainer in trainers for event in trainer.events("trained") if event["steps"]]
    for row in status["rounds"][-100:]:
        claims = [event["signal"] for event in events if event["round"] == row["round"]]
        if len(claims) == 2 and row["round"] > trainers[2].round + 1:
            assert row["signal"] == pytest.approx(fmean(claims)) and row["kl"] > 0
    assert tracked["contributions"].keys() == set(range(1, status["round"] + 1))
    assert tracked["entropy"].keys() == {event["round"] for event in events}


def test_learning_and_credit_are_seen(cluster):
    settings = {"start_trainers": 3, "kl_coefficient": 0.01, "min_round_seconds": 0.6, "lr": 3e-4}
    cluster.init(verifiers=[cluster.identify("checker")], choose_prompts=False, **settings)
    folder, bootstrap = cluster.folder, cluster.bootstrap()
    code = cluster.join.read_text().strip()
    assert bootstrap.stop() == 0
    flags = ("--port", 0, "--report-to", "tensorboard", "--report-dir", folder / "whole")
    dashboard = cluster.spawn("dashboard", code, *flags, prepare=[be_impatient])
    url = url_in(cluster, dashboard)
    task = partial(ask_in_markup_and_pay_nothing_after, folder / "unpaid")
    flags = ("--samples", folder / "samples", "--prometheus", 0, "--report-dir", folder / "own")
    flags += ("--report-to", "tensorboard", "--report-to", "wandb")
    with open_page(url) as page:
        cluster.until(lambda: "the dashboard keeps trying" in dashboard.log)
        expect(page.locator("#banner")).to_contain_text("Reaching the run")
        bootstrap.start()
        expect(page.locator("#banner")).to_contain_text("Paused: 0 of 1 verifiers are up")
        expect(page.locator("#verifiers")).to_contain_text("not present")
        cluster.add("verify", "checker", "--name", "checker")
        trainers = first, second, idle = [
            cluster.add("train", "first", "--name", "first", *flags, join=code, prepare=[task]),
            cluster.add("train", "second", "--name", "second", prepare=[task]),
            cluster.add("train", "idle", "--name", "idle", prepare=[task, send_zeros]),
        ]
        expect(page.locator("#completions .prompt").first).to_contain_text("<img src=x>?[2J")
        assert page.locator("main img").count() == 0
        board = page.locator("#contributors tr", has_text="idle")
        expect(board).to_contain_text("sends nothing")
        expect(page.locator("#warning")).to_contain_text("The list of contributors has a mark on")
        cluster.until(lambda: "our recent contributions are empty" in idle.log)
        assert all(page.evaluate(PAINTED, chart) for chart in (["signal", "green"], ["kl", "orange"]))
        expect(page.locator("#verifiers")).to_contain_text(re.compile("checker.*up, at round"))
        photograph(page, "live")

        idle.kill()
        expect(page.locator("#peers tr", has_text="idle")).to_contain_text("silent")
        expect(board).to_contain_text("gone")
        expect(page.locator("#census")).to_contain_text("2 trainers")
        (folder / "unpaid").touch()
        expect(page.locator("#warning")).to_contain_text("no gradient in the last 3 rounds")
        cluster.until(lambda: "no gradient in the last 3 rounds" in first.log)
        scraped = {
            sample.name: sample
            for family in text_string_to_metric_families(get(re.findall(r"at (http\S+)", first.log)[0]).text)
            for sample in family.samples
        }
        assert scraped["pulse_swarm_signal_ratio"].value == 0 < scraped["pulse_swarm_entropy"].value
        assert scraped["pulse_swarm_named_reward"][1:3] == ({"reward": "correct"}, 0)
        photograph(page, "departed")

        bootstrap.send(signal.SIGSTOP)
        expect(page.locator("#banner")).to_contain_text("Paused: 0 of 1 voters answer")
        expect(page.locator("#census")).to_contain_text("as last seen")
        expect(page.locator("#peers tr", has_text="second")).to_contain_text("unknown")
        photograph(page, "outage")
        bootstrap.send(signal.SIGCONT)
        cluster.advance(1, first, second)
        cluster.command("amend", cluster.run, "--end")
        assert first.wait() == second.wait() == 0
        # The last round's score may still be on its way.
        status = cluster.until(
            lambda: (now := cluster.status())["rounds"] == get(f"{url}/status.json").json()["rounds"] and now
        )
        cluster.command("export", code, "--out", folder / "export")
        assert bootstrap.stop() == 0
        expect(page.locator("#voters")).to_contain_text("does not answer")
        expect(page.locator("#banner")).to_have_text(f"The run has ended at round {status['round']}.")
        expect(page.locator("#contributors tr")).to_have_count(3)
        photograph(page, "ended")
    assert dashboard.stop() == 0
    cluster.digests()
    check_own_reports(first, folder / "samples", folder / "own")
    check_credit(status, bootstrap, trainers)
    check_the_runs_figures(status, trainers, folder / "whole")
    assert "are empty" not in first.log + second.log
    card = (folder / "export" / "README.md").read_text()
    assert all(
        f"| {r['name']} | `{r['id']}` | {r['contributions']} |" in card for r in status["contributors"]
    )
    assert not [
        path for path in (folder / "own").rglob("*") if path.is_file() and code.encode() in path.read_bytes()
    ]
