"""A mix with a tool, and hosted rewards, through the command line. scripts/learning_tasks has the long versions."""

import asyncio
import json
import re
import shutil
import sys
import time
from functools import partial

from playwright.sync_api import expect

from pulse_swarm.net.transport.rpc import Refused
from pulse_swarm.node.config import PeerConfig, read_join
from pulse_swarm.protocol.hosted_rewards import Attempt, GetHeldOutScores, GetScores, SignedScores
from pulse_swarm.trainer import grpo_steps
from tests.mock_judge import KEY, MockJudge, have_key
from tests.monitor.browser import open_page, photograph
from tests.swarm.test_watching import url_in
from tests.tasks.offered import install_offered
from tests.tasks.rows import comparisons, products, write_rows
from tests.tiny_tools import make_tool_model

PREFILLED = {"prefill": "Answer: ", "held_out_size": 16}


def install(site):
    sys.path.append(str(site))


def retry_at_once():
    grpo_steps.SHORTEST_PAUSE_SECONDS = grpo_steps.LONGEST_PAUSE_SECONDS = 0.02


def test_a_mix_with_a_tool_is_trained_measured_and_reweighted(cluster, tmp_path):
    cluster.model = make_tool_model(tmp_path / "model", steps=120, call_rate=0.8)
    answered = {"name": "regex", "pattern": r"^=\d"}  # as the turn after a call is
    sources = [
        {
            "task": write_rows(tmp_path / "products.jsonl", products(200)),
            "tools": ["python"],
            "rewards": [answered],
        },
        {"task": write_rows(tmp_path / "smaller.jsonl", comparisons(200)), "data": PREFILLED},
    ]
    cluster.init(sources=sources, max_new_tokens=24, lr=1e-4, data={"held_out_size": 16})
    cluster.bootstrap()
    scorer = cluster.add("serve", "scorer", "--evaluate-every", 1000, "--rollouts")
    trainer = cluster.add("train", "trainer", "--samples", samples := tmp_path / "samples.jsonl")
    cluster.advance(3, trainer)
    assert "no source 'sums'" in cluster.failure("amend", cluster.run, "--weights", "sums=1")
    cluster.command("amend", cluster.run, "--weights", "smaller=0")
    changed = cluster.advance(2, trainer)
    cluster.advance(2, trainer)
    assert trainer.stop() == 0
    [score] = cluster.until(lambda: scorer.events("evaluated"))
    with open_page(url_in(cluster, cluster.spawn("dashboard", cluster.join, "--port", 0))) as page:
        for chart in ("sources", "accuracies"):
            expect(page.locator(f"#{chart} .u-legend")).to_contain_text(re.compile("products.*smaller"))
        expect(page.locator("#calls")).to_be_visible()
        photograph(page, "mix")
    assert cluster.status()["rounds"][0]["accuracies"] == score["sources"]

    lines = [json.loads(line) for line in samples.read_text().splitlines()]
    assert {line["source"] for line in lines if line["round"] <= 3} == {"products", "smaller"}
    assert {line["source"] for line in lines if line["round"] >= changed} == {"products"}
    calls = [re.search(r'"([1-9]\d*)\*([1-9]\d*)".*\n\[python\] (.*)', line["completion"]) for line in lines]
    assert any(calls) and all(str(int(call[1]) * int(call[2])) == call[3] for call in calls if call)
    greedy = tmp_path / "evaluated.jsonl"
    said = cluster.command("evaluate", cluster.run, "--round", 0, "--json", "--samples", greedy)
    report = json.loads(said[said.index("{\n") :])
    assert report["held_out"]["sources"] == score["sources"] and score["sources"]["products"] == 1
    assert "[python] " in json.loads(greedy.read_text().splitlines()[0])["completion"]
    assert report["sampled"]["tool_calls"] > 0
    cluster.digests()


def ask_as_an_inference_peer(code):
    """Prints how the host answers a held-out row, a training row, a failure, and a trainer's request."""

    async def main():
        async with PeerConfig(read_join(code), None).join(None) as swarm:
            await swarm.require_sync()
            task, [host] = swarm.run.spec.task, swarm.mesh.connected_servers()

            async def ask(kind, row, text="0"):
                request = kind(
                    task=task.hosting.task, source=0, reward=0, attempts=(Attempt(row=row, text=text),)
                )
                try:
                    return (await swarm.client.call(host, request, SignedScores)).body.scores[0]
                except Refused as refusal:
                    return str(refusal)

            answers = [await ask(GetHeldOutScores, 0), await ask(GetHeldOutScores, 16)]
            print(
                json.dumps([*answers, await ask(GetHeldOutScores, 0, "status 500"), await ask(GetScores, 16)])
            )

    asyncio.run(main())


def test_trainers_wait_through_an_outage_of_a_hosted_reward_and_hold_no_secret(cluster, tmp_path):
    rows = [row | {"hidden": 0.125} for row in comparisons(200)]
    organiser = [have_key, partial(install, install_offered(tmp_path))]
    with MockJudge() as judge:
        cluster.init(
            task=write_rows(tmp_path / "smaller.jsonl", rows),
            max_new_tokens=2,
            data=PREFILLED,
            rewards=[{"name": "judge"}, {"name": "secret", "hosted": True}],
            judge=judge.settings,
            hosted_per_minute=10**6,
            prepare=organiser,
        )
        host = cluster.bootstrap(prepare=organiser)
        scorer = cluster.add("serve", "scorer", "--evaluate-every", 1000)
        trainer = cluster.add("train", "trainer", prepare=[retry_at_once])
        cluster.advance(2, trainer)
        rewards = trainer.events("trained")[0]["rewards"]
        assert 0 < rewards["judge"] < 1 and rewards["secret"] == rewards["judge"] + 0.125
        assert 0 < cluster.until(lambda: scorer.events("evaluated"))[0]["accuracy"] < 1

        asking = cluster.call(
            ask_as_an_inference_peer, cluster.command("invite", cluster.run, "--role", "inference")
        )
        assert asking.wait() == 0, asking.log
        held_out, training, failed, as_trainer = json.loads(asking.log.splitlines()[-1])
        assert held_out == 0.0 and "no such row" in training and "inference peers only" in as_trainer
        assert "500" not in failed and "500" in host.log

        for victim in (judge, host):
            waits = trainer.log.count("waiting, and trying again")
            victim.kill()
            if victim is judge:
                cluster.until(lambda before=waits: trainer.log.count("waiting, and trying again") > before)
            time.sleep(1)  # many more tries than the ten failed steps that end a trainer
            victim.start()
            cluster.advance(2, trainer)
        assert "the rewards are back" in trainer.log

        new_id, new = cluster.identify("new"), cluster.bootstrap("new", prepare=organiser)
        moving = cluster.spawn("amend", cluster.run, "--voters", new_id)
        cluster.until(lambda: "to host the rewards" in moving.log)
        assert moving.process.exitcode is None and not (new.home / "hosted").exists()
        shutil.copytree(cluster.run / "hosted", new.home / "hosted")
        assert moving.wait() == 0
        host.kill()
        cluster.advance(2, trainer)
        assert trainer.stop() == 0
    held = (
        b"".join(path.read_bytes() for path in trainer.home.rglob("*") if path.is_file())
        + trainer.log.encode()
    )
    assert b"Which is smaller" in held and b'"answer":""' in held
    assert not any(
        secret.encode() in held for secret in (KEY, judge.settings["url"], '"hidden"', '"answer":"1')
    )
    cluster.digests()
