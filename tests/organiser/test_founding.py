import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from pulse_peers.demo.running import SETTINGS as DEMO
from pulse_peers.organiser.config import Config, load_config, render
from pulse_peers.organiser.exporting import export_from_home
from pulse_peers.organiser.founding import found_run
from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.storage.home import Home
from pulse_swarm.tasks.data.building import build_task
from pulse_swarm.tasks.data.settings import DataSettings
from tests.tiny import make_tiny_model

ROOT = Path(__file__).parents[2]
CONFIGS = sorted((ROOT / "configs").glob("*.toml"))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_every_shipped_config_parses_and_reads_back(path, tmp_path):
    config = load_config(path, {})
    (tmp_path / "run.toml").write_text(render(config))
    assert load_config(tmp_path / "run.toml", {}).model_dump() == config.model_dump() != Config().model_dump()


def test_the_demo_config_trains_as_the_demo_does():
    config = load_config(ROOT / "configs/demo.toml", {})
    assert all(getattr(config, key) == DEMO[key] for key in ("inner_steps", "prompts_per_step", "group_size"))
    assert config.exchange == load_config(None, DEMO).exchange == "dither"


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("gsm8k", {"question": "Pay?", "answer": "3*400=<<3*400=1200>>1200 in 2 days\n#### 1,200"}),
        ("math", {"problem": "Find $x$.", "level": "1", "solution": r"$x=\boxed{\frac{2400}{2}}$, not $2$."}),
    ],
)
def test_the_math_configs_score_rows_in_their_datasets_style(name, row, tmp_path):
    config = load_config(ROOT / f"configs/qwen2.5-1.5b-{name}.toml", {})
    rows = [row | {config.data.prompt: prompt} for prompt in ("One?", "Two?")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    local = config.data.model_copy(update={"subset": "", "held_out": "", "held_out_size": 1})
    task = build_task(str(tmp_path / "rows.json"), local, config.rewards).task
    scores = [
        task.reward(task.held_out()[0], text) for text in (r"\boxed{1200}", "It is 1200.", r"\boxed{2}")
    ]
    assert scores == [1.1, 1, 0.1]


def test_every_key_is_in_the_docs():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference/configuration.md").read_text()))
    assert not {*Config.model_fields, *DataSettings.model_fields, *Reward.model_fields} - documented


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("num_generations = 4", "did you mean group_size?"),
        ("kl_coefficient = -1.0", "greater than or equal to 0"),
        ("prefill = 'a'", "put prefill under [data]"),
        ("[data]\nlr = 1e-6", "data.lr is not a setting; put lr above the first table"),
        ("[data]\npromt = 'a'", "did you mean prompt?"),
        ("[[rewards]]\nkind = 'math'", "rewards.kind is not a setting; did you mean name?"),
        ("[[rewards]]\nweight = 1", "rewards.name is missing"),
        ("rewards = ['math']", "write [[rewards]]"),
        ("[rewards]\nname = 'math'", "write [[rewards]]"),
        ("max_new_tokens = 9", "smaller-number takes no max_new_tokens"),
        ("exchange = 'publish'\ntask = 'gym:chain_sum'", "for your own loop"),
    ],
)
def test_a_bad_key_gets_a_suggestion(tmp_path, text, expected):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(PulseError) as error:
        load_config(tmp_path / "run.toml", {})
    assert expected in str(error.value)


def test_a_task_beside_its_config_is_pinned_and_long_prompts_are_left_out(tmp_path, capsys):
    make_tiny_model(tmp_path / "model", primed=False)
    (tmp_path / "t.csv").write_text(f"prompt,answer\na,1\nb,2\nc,3\n{'long ' * 10},4\n")
    (tmp_path / "my.toml").write_text("model = 'model'\ntask = 't.csv'\nmax_new_tokens = 500\n")
    spec = found_run(tmp_path / "run", load_config(tmp_path / "my.toml", {})).spec
    assert "2 prompts, 1 held out; reward numeric" in (said := capsys.readouterr().out)
    assert "Left out 1 prompts of over 12 tokens" in said
    assert spec.settings.task == "t.csv" and spec.task.examples in spec.files
    again = found_run(tmp_path / "again", load_config(tmp_path / "run/run.toml", {})).spec
    assert again.task == spec.task and "[[rewards]]" in (tmp_path / "run/run.toml").read_text()


def test_a_bare_weights_file_founds_a_run_for_an_own_loop(tmp_path):
    weights = {"a": torch.randn(3, 5, dtype=torch.float64), "b": torch.randn(7).half()}
    save_file(weights | {"steps": torch.tensor(3)}, path := tmp_path / "my net.safetensors")
    spec = found_run(tmp_path / "run", load_config(None, {"model": str(path), "exchange": "publish"})).spec
    assert (spec.settings.task, spec.settings.bound_factor, spec.model.parameters) == ("external", 0, 22)
    assert spec.max_contribution == 44 + 2 * 1024 + 65536
    export_from_home(Home(tmp_path / "run"), tmp_path / "out", None)
    (file,) = (tmp_path / "out").iterdir()
    torch.testing.assert_close(load_file(file), {k: v.bfloat16() for k, v in weights.items()}, atol=0, rtol=0)
    again = found_run(tmp_path / "again", load_config(None, {"model": str(tmp_path / "out")})).spec
    assert again.model.is_bare and again.model.digest == spec.model.digest

    assert load_config(None, {"task": "external", "bound_factor": 8.0}).bound_factor == 8
    save_file({"a": torch.tensor([1e39], dtype=torch.float64)}, path)
    with pytest.raises(PulseError, match="NaN or infinity"):
        found_run(tmp_path / "other", load_config(None, {"model": str(path)}))


@pytest.mark.parametrize(
    ("given", "exchange", "verifiers"),
    [
        ({}, "dither", ["bootstrap"]),
        ({"voters": ["a", "b", "c"]}, "dither", ["a", "b", "c"]),
        ({"verifiers": ["a"]}, "dither", ["a"]),
        ({"gate_gain": 4.0}, "pulse", []),
        ({"task": "external"}, "dither", ["bootstrap"]),
        ({"task": "external", "exchange": "pulse"}, "pulse", []),
    ],
)
def test_new_runs_are_dithered_unless_their_config_was_written_for_the_gate(given, exchange, verifiers):
    config = load_config(None, given)
    assert (config.exchange, config.verifiers) == (exchange, verifiers)


def test_a_gate_gain_is_not_ignored_in_silence():
    with pytest.raises(PulseError, match="gate_gain has no effect"):
        load_config(None, {"exchange": "dither", "gate_gain": 1.0})
