"""An organiser's own task, and rollouts from inference peers, through the command line."""

import functools
import sys
from dataclasses import replace
from itertools import islice
from statistics import fmean

import torch
from safetensors.torch import load_file, save_file

from pulse_peers.inference.choice import Choice
from pulse_swarm.node import memory
from pulse_swarm.rl.grpo import GrpoLearner
from pulse_swarm.tasks.task import load_task
from pulse_swarm.trainer.remote_groups import RemoteGroups
from tests.swarm.pacing import at_full_speed
from tests.swarm.saboteurs import prune_at_once, wrap
from tests.tasks.plugin import install_rewards

ROUNDS = 12


def add_to_path(folder):
    sys.path.append(str(folder))


def have_little_memory():
    memory.free_host_memory = lambda: 10**6


def shade_logprobs():
    @wrap(Choice, "advance")
    def _(advance, *arguments):
        token, piece = advance(*arguments)
        return token, replace(piece, sampled_logprob=piece.sampled_logprob - 0.3)


def never_sample():
    GrpoLearner._sample = None

    @wrap(RemoteGroups, "_admit")
    async def _(admit, self, delivery):
        await admit(self, delivery)
        if delivery in self._deliveries:
            print("used", delivery.source.hex(), self._exchange.round - delivery.round, flush=True)


def test_a_run_learns_its_own_task_on_remote_rollouts_alone(cluster, tmp_path):
    examples = islice(load_task("smaller-number").examples(0), 1500)
    rows = "".join(f"{example.messages[0]['content']};{example.answer}\r\n" for example in examples)
    (tmp_path / "numbers.csv").write_text(f"Question;Answer\r\n{rows}", encoding="utf-8-sig")
    cluster.init(
        task="numbers.csv",
        max_new_tokens=2,
        data={"prefill": "Answer: "},
        inner_steps=3,
        prompts_per_step=16,
        rounds=ROUNDS,
        outer_momentum=0.5,
    )
    (tmp_path / "numbers.csv").unlink()
    cluster.bootstrap(prepare=[prune_at_once])
    # Neither end listens, so every group goes through the bootstrap.
    honest = cluster.add("serve", "honest", "--rollouts", "--listen", "none", "--evaluate-every", ROUNDS)
    liar = cluster.add("serve", "liar", "--rollouts", prepare=[shade_logprobs])
    cluster.until(lambda: "serving" in honest.log and "serving" in liar.log)
    flags = ("--rollouts", "remote", "--listen", "none", "--outer-state", "disk", "--seed", 0)
    trainer = cluster.add("train", "trainer", *flags, prepare=[never_sample])
    cluster.until(lambda: len(honest.events("evaluated")) == 2)

    rounds = trainer.events("trained")
    assert all(event["remote_groups"] == 16 * event["steps"] > 0 for event in rounds)
    before, after = (event["accuracy"] for event in honest.events("evaluated"))
    assert after > before + 0.2
    assert fmean(event["reward"] for event in rounds[-3:]) > rounds[0]["reward"] + 0.05
    used = [line.split()[1:] for line in trainer.log.splitlines() if line.startswith("used")]
    assert len({source for source, _ in used}) == 1 and {age for _, age in used} == {"0", "1"}
    assert f"no more rollouts from {liar.id}: its log-probabilities are off by 0.30" in trainer.log
    cluster.digests()


def test_what_a_volunteer_lacks_is_named_at_join_and_local_samples_fill_in(cluster, tmp_path):
    installed = functools.partial(add_to_path, install_rewards(tmp_path))
    (tmp_path / "t.jsonl").write_text('{"prompt": "a", "bonus": 3}\n{"prompt": "b", "bonus": 3}')
    (tmp_path / "run.toml").write_text(
        "task = 't.jsonl'\nmax_new_tokens = 4\ninner_steps = 1\nprompts_per_step = 2\nkl_coefficient = 0.1\n"
        "min_round_seconds = 0.25\n[[rewards]]\nname = 'bonus'\n"
    )
    founding = ("init", cluster.run, "--config", tmp_path / "run.toml", "--model", cluster.model)
    assert cluster.spawn(*founding, prepare=[installed]).wait() == 0
    cluster.bootstrap()
    join, home = cluster.join, tmp_path / "home"
    lacking = cluster.failure("train", join, "--home", home)
    assert "the reward 'bonus' is not installed" in lacking and "the package some-rewards 1.0" in lacking
    doctor = cluster.spawn("doctor", join, "--home", home)
    assert doctor.wait() == 1
    assert (
        "FAIL rewards the reward 'bonus' is not installed; install the package some-rewards 1.0"
        in " ".join(doctor.log.split())
    )
    small = cluster.spawn("train", join, "--home", home, prepare=[installed, have_little_memory])
    assert small.wait() == 1 and "of memory, and 1.0 MB is free" in small.log
    assert not (home / "model").exists()
    code = cluster.command("invite", cluster.run, "--role", "inference")
    assert "a trainer's join code" in cluster.failure(
        "serve", code, "--home", tmp_path / "s", "--port", 0, "--rollouts"
    )

    server = cluster.add("serve", "server", "--rollouts")
    cluster.until(lambda: server.round == 0)
    # A patch outdates the groups in hand, so only a round's later steps can use any.
    trainer = cluster.add("train", "trainer", prepare=[installed, at_full_speed])
    cluster.until(lambda: any(event["remote_groups"] for event in trainer.events("trained")))
    server.kill()
    cluster.advance(4, trainer)
    rounds = trainer.events("trained")
    assert rounds[-1]["steps"] >= 1 and rounds[-1]["remote_groups"] == 0
    assert {event["reward"] for event in rounds} == {3}
    cluster.digests()


def test_a_run_for_an_own_loop_turns_our_trainer_away(cluster, tmp_path):
    weights = {"w": torch.randn(4, 4)}
    save_file(weights, tmp_path / "net.safetensors")
    cluster.command("init", cluster.run, "--model", tmp_path / "net.safetensors")
    cluster.bootstrap()
    join = (cluster.join, "--home", tmp_path / "home")
    assert "bring their own loop" in cluster.failure("train", *join)
    assert "bare weights" in cluster.failure("serve", *join, "--port", 0)
    follower = cluster.add("follow", "follower", "--out", out := tmp_path / "out")
    cluster.until(lambda: follower.round == 0)
    assert [path.name for path in out.iterdir() if path.name[0] != "."] == ["model.safetensors"]
    assert torch.equal(load_file(out / "model.safetensors")["w"], weights["w"].bfloat16())


def test_a_published_run_has_nothing_to_train_or_score(cluster, tmp_path):
    cluster.init(exchange="publish")
    cluster.bootstrap()
    code = cluster.command("invite", cluster.run, "--role", "trainer", "--uses", 0).split()[-1]
    join = (code, "--home", tmp_path / "home")
    for command in ("train", "verify"):
        assert f"nothing to {command}" in cluster.failure(command, *join)
    assert "drop --evaluate-every" in cluster.failure("serve", *join, "--port", 0, "--evaluate-every", 1)
