"""Real swarms on loopback that train a tiny model with a tool, on a mix, and by a hosted judge.

Each has a bootstrap, two trainers, and an inference peer that measures the held-out accuracy.
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import tomlkit
import torch

from tests.mock_judge import MockJudge, have_key
from tests.swarm.harness import Cluster, Peer
from tests.tasks.rows import comparisons, products, write_rows
from tests.tiny import make_tiny_model
from tests.tiny_tools import make_tool_model

SETTINGS = {"exchange": "dither", "lr": 3e-4, "outer_lr": 1.0, "outer_momentum": 0.5, "inner_steps": 4}
SETTINGS |= {"prompts_per_step": 8, "group_size": 8, "start_trainers": 2, "slack_seconds": 30.0}
PREFILLED = {"prefill": "Answer: ", "held_out_size": 128}
PRIMING = {"steps": 2000, "call_rate": 0.25}
OUTAGE_SECONDS, PATIENCE = 60, 900


class Experiment:
    def __init__(self, cluster: Cluster, **settings: Any) -> None:
        self.cluster, self._last = cluster, settings["rounds"]
        (config := cluster.folder / "run.toml").write_text(tomlkit.dumps(SETTINGS | settings))
        founding = cluster.spawn(
            "init", cluster.run, "--config", config, "--model", cluster.model, prepare=[have_key]
        )
        assert founding.wait() == 0, founding.log
        self.bootstrap = cluster.bootstrap(prepare=[have_key])
        self._scorer = cluster.add("serve", "scorer", "--evaluate-every", 4)
        cluster.until(self.scores, PATIENCE)
        self.trainers: list[Peer] = [cluster.add("train", f"trainer-{n}", "--seed", n) for n in (1, 2)]

    def scores(self) -> dict[int, Any]:
        return {e["round"]: e.get("sources") or e["accuracy"] for e in self._scorer.events("evaluated")}

    def by_round(self, key: str) -> dict[int, float]:
        events = [event for peer in self.trainers for event in peer.events("trained") if event["steps"]]
        rounds = sorted({event["round"] for event in events})
        return {n: round(fmean(event[key] for event in events if event["round"] == n), 3) for n in rounds}

    def reach(self, round: int) -> None:
        self.cluster.until(lambda: round <= max(self.scores()), PATIENCE)

    def finish(self) -> dict[str, Any]:
        self.reach(self._last)
        exits = [trainer.wait() for trainer in self.trainers]
        self.cluster.digests()  # fails if two peers ever differed
        return {"accuracy": self.scores(), "reward": self.by_round("reward"), "trainers' exit codes": exits}


def tool(folder: Path) -> dict[str, Any]:
    task = write_rows(folder / "products.jsonl", products(2000))
    with Cluster(folder, make_tool_model(folder / "model", **PRIMING)) as cluster:
        data = {"held_out_size": 128}
        run = Experiment(cluster, task=task, tools=["python"], max_new_tokens=24, data=data, rounds=8)
        result = run.finish() | {"tool calls": run.by_round("tool_calls")}
        for name, changes in (
            ("with the tool", {}),
            ("without it", {"tools": []}),
            ("unanswered", {"max_turns": 1}),
        ):
            config = {"task": task, "tools": ["python"], "max_new_tokens": 24, "data": data} | changes
            (path := folder / "evaluate.toml").write_text(tomlkit.dumps(config))
            report = cluster.command("evaluate", cluster.run, "--config", path, "--json")
            result[name] = json.loads(report[report.index("\n{\n") :])["held_out"]["accuracy"]
        return result


def mix(folder: Path) -> dict[str, Any]:
    sources = [
        {"task": write_rows(folder / "products.jsonl", products(2000)), "tools": ["python"]},
        {"task": write_rows(folder / "smaller.jsonl", comparisons(2000)), "weight": 3, "data": PREFILLED},
    ]
    with Cluster(folder, make_tool_model(folder / "model", **PRIMING)) as cluster:
        data = {"held_out_size": 128}
        return Experiment(cluster, sources=sources, max_new_tokens=24, data=data, rounds=24).finish()


def hosted(folder: Path) -> dict[str, Any]:
    """First the judge is killed for a minute, and later the bootstrap that calls it."""
    task = write_rows(folder / "smaller.jsonl", comparisons(2000))
    with Cluster(folder, make_tiny_model(folder / "model")) as cluster, MockJudge() as judge:
        settings = {"rewards": [{"name": "judge"}], "judge": judge.settings, "hosted_per_minute": 10**6}
        run = Experiment(cluster, task=task, max_new_tokens=2, data=PREFILLED, rounds=32, **settings)
        outages = {}
        for round, name, victim in ((4, "judge", judge), (12, "bootstrap", run.bootstrap)):
            run.reach(round)
            victim.kill()
            killed_in = max(trainer.round for trainer in run.trainers)
            time.sleep(OUTAGE_SECONDS)
            alive = [trainer.process.exitcode is None for trainer in run.trainers]
            stood_at = max(trainer.round for trainer in run.trainers)
            victim.start()
            restarted = time.monotonic()
            cluster.until(lambda past=stood_at: min(t.round for t in run.trainers) > past, PATIENCE)
            outages[name] = {"rounds": [killed_in, stood_at], "trainers alive": alive}
            outages[name]["seconds to the next round"] = int(time.monotonic() - restarted)
        return run.finish() | {"outages": outages}


EXPERIMENTS: dict[str, Callable[[Path], dict[str, Any]]] = {"tool": tool, "mix": mix, "hosted": hosted}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=EXPERIMENTS)
    torch.set_num_threads(1)
    for name in parser.parse_args().names:
        with TemporaryDirectory(prefix="pulse-tasks-") as scratch:
            print(json.dumps({"experiment": name, **EXPERIMENTS[name](Path(scratch))}), flush=True)
