"""From a config with a mix, tools or hosted rewards to the task that a volunteer opens."""

import sys
from collections import Counter
from itertools import islice

import pytest
import tomlkit

from pulse_peers.organiser.config import load_config, render
from pulse_peers.organiser.founding import found_run
from pulse_peers.organiser.task_change import NewWeights
from pulse_swarm.errors import PulseError
from pulse_swarm.node.run_task import open_task
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings, RewardsMissing
from pulse_swarm.rl.metrics.learning import Learning
from pulse_swarm.storage.payloads import Store
from pulse_swarm.tasks.task import Completion
from tests.tasks.offered import install_offered
from tests.tasks.rows import write_rows

SUMS = {"task": "sums.jsonl"}
WORDS = {
    "task": "words.jsonl",
    "rewards": [{"name": "exact"}, {"name": "regex", "pattern": "w", "weight": 0.5}],
}
SECRET = {"name": "secret", "hosted": True}


@pytest.fixture
def found(tmp_path, primed_model, monkeypatch):
    monkeypatch.syspath_prepend(install_offered(tmp_path))
    sums = [{"question": f"{n} + 7000?", "answer": n + 7000, "hidden": 0.125} for n in range(1, 41)]
    write_rows(tmp_path / "sums.jsonl", sums)
    write_rows(tmp_path / "words.jsonl", [{"question": f"Word {n}?", "answer": f"w{n}"} for n in range(20)])

    def found(**settings):
        (tmp_path / "given.toml").write_text(tomlkit.dumps({"max_new_tokens": 4} | settings))
        config = load_config(tmp_path / "given.toml", {"model": str(primed_model)})
        spec = found_run(tmp_path / "run", config).spec
        recorded = load_config(tmp_path / "run" / "run.toml", {})
        assert render(recorded) == (tmp_path / "run" / "run.toml").read_text()
        assert (recorded.task, recorded.sources) == (config.task, config.sources)
        return spec, Store(tmp_path / "run" / "payloads").path(spec.task.examples)

    return found


def test_each_source_has_its_own_weight_settings_and_rewards(found, primed_model):
    sources = [SUMS | {"weight": 3, "data": {"prefill": "It is "}}, WORDS]
    task = open_task(*found(sources=sources, data={"system": "Hi.", "held_out_size": 4}))
    drawn = list(islice(task.examples(0), 2000))
    assert Counter(example.source for example in drawn)["sums"] == pytest.approx(1500, abs=60)
    assert {
        (e.source, e.prefill, e.messages[0]["content"], "+" in e.messages[1]["content"]) for e in drawn
    } == {
        ("sums", "It is ", "Hi.", True),
        ("words", "", "Hi.", False),
    }
    held_out = task.held_out()
    assert [example.source for example in held_out] == ["sums", "words"] * 4
    assert not any(example in drawn for example in held_out)

    examples = held_out[:4]
    completions = [Completion(text) for text in (f"So {examples[0].answer}", "what", "1", "?")]
    assert task.rewards(examples, completions) == [1.0, 0.5, 0.0, 0.0]
    assert task.accuracies(examples, completions) == {"sums": 0.5, "words": 0.0}
    learning = Learning.of([GrpoLearner(primed_model, task, GrpoSettings(0.0, 16, 2), "cpu", 0).step()])
    assert sorted(learning.rewards) == ["sums/numeric", "words/exact", "words/regex"]
    assert learning.sources.keys() == {"sums", "words"}


def test_no_source_trains_on_what_another_holds_out(found):
    again = SUMS | {"name": "again", "data": {"instruction": "Be brief.", "held_out_size": 20}}
    task = open_task(*found(sources=[SUMS, again]))
    trained = {example.answer for example in islice(task.examples(0), 500)}
    assert trained and trained.isdisjoint(example.answer for example in task.held_out())


def test_new_weights_change_the_draw_and_nothing_else(found):
    spec, file = found(sources=[SUMS, WORDS])
    changed = spec.model_copy(update={"task": spec.task.with_weights({"sums": 0.0, "words": 1.0})})
    task = open_task(changed, file)
    assert {example.source for example in islice(task.examples(0), 100)} == {"words"}
    assert task.held_out() == open_task(spec, file).held_out()
    assert spec.task.with_weights({"other": 1.0, "words": 2.0}) == spec.task
    assert NewWeights.parse("sums = 2, words=.5", None).weights == {"sums": 2.0, "words": 0.5}
    for text in ("", "2,1", "sums=-1", "sums=nan", "sums=1,5", "sums=1,sums=2"):
        with pytest.raises(PulseError, match="--weights cannot be"):
            NewWeights.parse(text, None)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"sources": [SUMS, SUMS]}, "two sources are called sums"),
        ({"sources": [SUMS], "task": "words.jsonl"}, "no task of its own"),
        ({"sources": [SUMS | {"weight": 0}]}, "every source has weight 0"),
        ({"sources": [SUMS, {"weight": 2}]}, "source 2 needs a task"),
        ({"sources": [SUMS | {"wieght": 2}]}, "did you mean weight"),
        ({"sources": [SUMS | {"max_new_tokens": 2}]}, "above the first table"),
        ({"sources": [SUMS, {"task": "lost.csv"}]}, "lost.csv"),
        ({"sources": [SUMS, WORDS | {"data": {"answer": "nope"}}]}, "source words: .*nope"),
        (SUMS | {"tools": "python"}, "must be a list"),
        (SUMS | {"tools": ["tripple"]}, "'tripple' is not installed.*double, python"),
        (SUMS | {"tools": ["double"], "data": {"chat": False}}, "through the chat template"),
        (SUMS | {"tools": ["double"], "max_new_tokens": 400}, "describing the tools takes"),
        (SUMS | {"rewards": [{"name": "environment"}]}, "needs an environment"),
        (SUMS | {"rewards": [{"name": "judge"}]}, r"needs a \[judge\] table"),
        (SUMS | {"judge": {"url": "http://127.0.0.1:1", "model": "m", "api_key": "k"}}, "key_variable"),
        (SUMS | {"rewards": [SECRET, {"name": "numeric"}]}, "'numeric' runs on trainers"),
    ],
)
def test_a_bad_config_is_refused_and_leaves_nothing(found, tmp_path, settings, complaint):
    with pytest.raises(PulseError, match=complaint):
        found(**settings)
    assert not (tmp_path / "run").exists()


def test_an_environment_may_make_the_prompts_and_a_volunteer_is_told_its_package(
    found, primed_model, tmp_path
):
    spec, file = found(environment="parity", data={"size": 20})
    step = GrpoLearner(primed_model, open_task(spec, file), GrpoSettings(0.0, 4, 2), "cpu", 0).step()
    for group in step.groups:
        seed = group.example.columns["seed"]
        assert {(s.observation, s.rewards["environment"]) for s in group.samples} == {
            (f"Game {seed}.", seed % 2)
        }
    sys.path.remove(str(tmp_path / "site"))
    with pytest.raises(PulseError, match=r"'parity' is not installed; install the package some-games 2\.0"):
        open_task(spec, file)


def test_a_hosted_rewards_answers_stay_in_the_run_folder(found, tmp_path):
    spec, file = found(sources=[WORDS, SUMS | {"rewards": [SECRET, {"name": "regex", "pattern": "!"}]}])
    public = file.read_text() + repr(spec)
    assert "7000?" in public and "w19" in public
    assert not any(text in public for text in ('"7001"', '"7040"', "hidden", "some-games"))
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "run" / "hosted").iterdir()} == {0}
    with pytest.raises(PulseError, match="give the run folder"):
        open_task(spec, file)
    task = open_task(spec, file, tmp_path / "run")
    for example in [e for e in (*task.held_out(), *islice(task.examples(0), 20)) if e.source == "sums"]:
        right = str(7000 + int(example.messages[0]["content"].split()[0]))
        assert task.rewards([example] * 2, [Completion(right), Completion("0")]) == [1.125, 0.125]


def test_completions_that_could_not_be_scored_are_used_by_the_next_step(
    found, primed_model, tmp_path, monkeypatch
):
    monkeypatch.setenv("OUTAGE", str(outage := tmp_path / "outage"))
    task = open_task(*found(**SUMS, rewards=[{"name": "service"}]))
    steady, troubled = (GrpoLearner(primed_model, task, GrpoSettings(1e-3, 4, 4), "cpu", 0) for _ in range(2))
    expected = steady.step()
    outage.touch()
    for _ in range(2):
        with pytest.raises(RewardsMissing, match="the service is down"):
            troubled.step()
    outage.unlink()
    step = troubled.step()
    assert step.groups == expected.groups and step.grad_norm == pytest.approx(expected.grad_norm, rel=1e-3)
    assert step.grad_norm > 0
