"""A volunteer's trainer, left running."""

import json
import signal

import psutil
import pytest

from tests.swarm.inspection import commits, contributors


def lie_about_marks():
    from pulse_swarm.rl.grpo import GrpoLearner

    honest = GrpoLearner.marks_under
    GrpoLearner.marks_under = lambda *given: [1 - mark for mark in honest(*given)]


def row_of(cluster, peer):
    return next(row for row in cluster.status()["contributors"] if row["id"] == peer.id)


def rounds_with(bootstrap, peer):
    return [commit["round"] for commit in commits(bootstrap) if peer.id in contributors(commit)]


def test_it_pauses_resumes_and_outlasts_a_kill_and_the_run_s_end(cluster):
    cluster.init(title="Small <b>numbers", slack_seconds=60.0)  # a round that waited for Ada would show
    bootstrap, steady = cluster.bootstrap(), cluster.add("train", "steady")
    ada = cluster.add("train", "ada", "--name", "Ada", "--listen", "none", "--wait")
    cluster.until(lambda: ada.round > 0 and rounds_with(bootstrap, ada))

    assert "Paused, with its work saved" in cluster.command("pause", "--home", ada.home)
    assert "transformers" not in "".join(each.path for each in psutil.Process(ada.process.pid).memory_maps())
    paused = cluster.advance(2, steady)
    cluster.until(lambda: steady.round >= paused + 3, seconds=40)
    assert rounds_with(bootstrap, ada)[-1] < paused
    cluster.until(
        lambda: (ada.id, "paused") in [(row["id"], row["state"]) for row in cluster.status()["peers"]]
    )
    assert cluster.command("resume", "--home", ada.home) == "Resumed."
    cluster.until(lambda: rounds_with(bootstrap, ada)[-1] > paused)

    ada.kill()
    before, killed = row_of(cluster, ada), rounds_with(bootstrap, ada)[-1]
    ada.arguments = ["train", "--home", ada.home, "--wait", "--metrics", ada.metrics]
    ada.start()
    cluster.until(lambda: rounds_with(bootstrap, ada)[-1] > killed + 1)

    cluster.command("amend", cluster.run, "--end", "--description", "Two\nlines")
    assert steady.wait() == 0
    cluster.until(lambda: "waiting in case the run is opened again" in ada.log)
    status = cluster.status()
    assert status["about"] == {"title": "Small <b>numbers", "description": "Two\nlines", "how_to_join": ""}
    after = row_of(cluster, ada)
    assert after["name"] == "Ada" and after["steps"] > before["steps"] > 0
    assert after["contributions"] == len(rounds_with(bootstrap, ada))

    cluster.command("amend", cluster.run, "--rounds", 0)
    cluster.until(lambda: rounds_with(bootstrap, ada)[-1] > status["round"])
    assert status["round"] + 1 in rounds_with(bootstrap, ada)  # reopening spent no round
    assert ada.stop(signal.SIGINT) == 0
    cluster.digests()


def test_trainers_alone_find_the_accuracy_though_one_lies(cluster):
    cluster.init(start_trainers=3, rounds=12, slack_seconds=60.0)
    cluster.bootstrap()
    trainers = [cluster.add("train", name, prepare=[lie_about_marks] * (name == "c")) for name in "abc"]
    assert [trainer.wait() for trainer in trainers] == [0, 0, 0]
    assert all(trainer.events("scored") for trainer in trainers)

    def scored():
        status = cluster.status()
        return status["best"] and (status["trends"]["accuracy"] or {}).get("last_round") == 12 and status

    status, out = cluster.until(scored), cluster.folder / "best"
    shown = {row["round"]: row["accuracy"] for row in status["rounds"] if row["accuracy"] is not None}
    assert status["best"]["accuracy"] == pytest.approx(max(shown[round] for round in shown if round))
    cluster.command("export", cluster.run, "--out", out, "--best")
    said = cluster.command("evaluate", out, "--json")
    measured = json.loads(said[said.index("{") :])
    assert status["best"]["accuracy"] == pytest.approx(measured["held_out"]["accuracy"], abs=0.02)

    plan = json.loads(cluster.command("plan", cluster.run, "--json"))
    assert (plan["inputs"]["trainers"], plan["inputs"]["inner_steps"]) == (3, 2)
    sizes = [row["contribution_bytes"] for row in status["rounds"] if row["contributions"]]
    assert min(sizes) <= plan["methods"]["dither"]["contribution_bytes"] <= max(sizes)
    of_config = json.loads(cluster.command("plan", cluster.run / "run.toml", "--trainers", 9, "--json"))
    assert (of_config["inputs"]["parameters"], of_config["inputs"]["trainers"]) == (status["parameters"], 9)
    assert of_config["read"] == ["parameters", "inner_steps"]
