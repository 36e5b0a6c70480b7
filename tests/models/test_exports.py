"""Current model families, from `init` to a folder that other programs load."""

import json
import shutil
from contextlib import closing

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pulse_peers.inference import weights_file
from pulse_peers.inference.folder import FollowedFolder, write_export
from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.exporting import export_from_home
from pulse_peers.organiser.founding import found_run
from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from pulse_swarm.models import hub
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.files import CHECKPOINT_MAP
from pulse_swarm.models.loading import load_model
from pulse_swarm.node.base_model import open_base_model
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.tasks.task import SmallerNumber
from tests.models.families import FAMILIES, edit, rewrite, save_family
from tests.rl.architectures import save_architecture

CPU = torch.device("cpu")


class AnySignal(SmallerNumber):
    def reward(self, example, text):
        return float(sum(text.encode()) % 2)


def found(model, folder, **settings):
    run, home = found_run(folder, load_config(None, {"model": str(model), **settings})), Home(folder)
    return run.spec.model, lambda spec=run.spec.model: open_base_model(spec, home, Store(home.payloads))


def stored(folder):
    return load_file(folder / "model.safetensors")


def parameters(folder):
    return dict(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).named_parameters())


def assert_same(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def moved(weights, path):
    """Other weights, and a patch to them."""
    new = {name: tensor + torch.rand_like(tensor) for name, tensor in weights.items()}
    path.write_bytes(sync.diff(weights, new).data)
    return new


def settings_in(content):
    """Older versions of transformers also write an empty path, which an export leaves out."""
    return json.loads(content, object_hook=lambda d: {k: v for k, v in d.items() if k != "_name_or_path"})


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_is_founded_trained_and_exported(kind, tmp_path):
    model = save_family(kind, tmp_path / "model")
    spec, opened = found(model, tmp_path / "run")
    assert spec.digest == sync.digest({k: v.detach() for k, v in parameters(model).items()}), "as released"
    export_from_home(Home(tmp_path / "run"), tmp_path / "first", None)
    assert_same(stored(tmp_path / "first"), stored(model))
    for path in model.glob("*.j*"):
        exported, read = tmp_path / "first" / path.name, settings_in if path.suffix == ".json" else bytes
        assert read(exported.read_bytes()) == read(path.read_bytes()), path.name

    base = opened()
    learner = GrpoLearner(base.folder, AnySignal(), GrpoSettings(0.01, 1, 6), CPU, 0)
    learner.step()
    trained, out = {name: w.bfloat16() for name, w in learner.weights.items()}, tmp_path / "trained"
    assert sync.digest(trained) != spec.digest
    write_export(out, base.folder, trained, [], "run", kind, 1, sync.digest(trained), base.weights())
    assert_same(parameters(out), trained)
    assert stored(out).keys() == stored(model).keys()
    named = getattr(transformers, json.loads((out / "config.json").read_text())["architectures"][0])
    assert not named.from_pretrained(out, output_loading_info=True)[1]["missing_keys"]
    if kind == "qwen3":
        assert_same({0: stored(out)["lm_head.weight"]}, {0: trained["model.embed_tokens.weight"]})


def test_template_options_reach_peers_exports_and_the_next_run(tmp_path, capsys):
    model, task = save_family("qwen3", tmp_path / "model"), tmp_path / "task.csv"
    task.write_text("question,answer\n" + "".join(f"{n} + 1?,{n + 1}\n" for n in range(40)))
    found(model, tmp_path / "thinking", task=str(task), exchange="pulse")
    assert "The model thinks before it replies" in capsys.readouterr().out
    spec, opened = found(
        model,
        tmp_path / "run",
        task=str(task),
        exchange="pulse",
        chat_template_kwargs={"enable_thinking": False},
    )
    assert "thinks" not in capsys.readouterr().out
    assert load_config(tmp_path / "run" / "run.toml", {}).chat_template_kwargs == {"enable_thinking": False}
    tokenizer = ChatTokenizer(opened().folder)
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "?"}])).endswith(
        "</think>\n\n"
    )
    export_from_home(Home(tmp_path / "run"), tmp_path / "out", None)
    assert found(tmp_path / "out", tmp_path / "next")[0].chat_template_kwargs == spec.chat_template_kwargs
    for options, message in (({"think": False}, "no option 'think'"), ({"a": [1]}, "must be a table")):
        with pytest.raises(PulseError, match=message):
            found(model, tmp_path / "bad", chat_template_kwargs=options)


def test_experts_that_start_alike_keep_their_places(tmp_path):
    model = save_family("qwen3_moe", tmp_path / "model")
    rewrite(model, {k: torch.ones_like(v) if ".experts." in k else v for k, v in stored(model).items()})
    base = hub.base_weights(model, tmp_path)
    new = moved(base, tmp_path / "patch")
    write_export(tmp_path / "out", model, base, [tmp_path / "patch"], "run", "m", 1, sync.digest(new))
    assert_same(parameters(tmp_path / "out"), new)


def test_follow_writes_the_checkpoints_names_and_takes_over_a_released_folder(tmp_path):
    model, out = save_family("mixtral", tmp_path / "model"), tmp_path / "out"
    base = hub.base_weights(model, tmp_path)
    first = moved(base, tmp_path / "1")
    second = moved(first, tmp_path / "2")
    out.mkdir()
    (out / ".pulse-follow.json").write_text('{"version": 1, "run": "run", "reported": 1}')
    weights_file.write(out / "model.safetensors", first, HeldVersion(1, sync.digest(first)))
    for number, weights in ((1, first), (2, second)):
        with closing(FollowedFolder(out, model, base, "run", "m", None)) as folder:
            assert folder.round == number
            assert stored(out).keys() == stored(model).keys()
            assert_same(parameters(out), weights)
            if number == 1:
                folder.apply([tmp_path / "2"], 2, sync.digest(second))
                assert_same(parameters(out), second)
    assert [path.name for path in out.rglob("*.safetensors")] == ["model.safetensors"]


@pytest.mark.parametrize("kind", ["qwen2", "gemma2"])
def test_a_head_that_the_config_wrongly_calls_tied_is_kept(kind, tmp_path):
    model = save_architecture(kind, tmp_path / "model")
    tensors = stored(model)
    rewrite(model, tensors | {"lm_head.weight": torch.randn_like(tensors["model.embed_tokens.weight"])})
    spec, opened = found(model, tmp_path / "run")
    assert_same(opened().weights(), stored(model))
    export_from_home(Home(tmp_path / "run"), tmp_path / "out", None)
    assert_same(parameters(tmp_path / "out"), stored(model))
    assert not json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"]

    (tmp_path / "run" / "model" / CHECKPOINT_MAP).unlink(missing_ok=True)
    files = tuple(file for file in spec.files if file.name != CHECKPOINT_MAP)
    released = {"digest": sync.digest(tensors), "tensors": len(tensors), "files": files}
    assert_same(opened(spec.model_copy(update=released)).weights(), tensors)


def test_peers_keep_the_names_of_the_founders_transformers(tmp_path, monkeypatch):
    model = save_family("qwen3_5_moe", tmp_path / "model")
    own = hub.base_weights(model, tmp_path)
    theirs = hub.map_to_share(model, own).decode().replace('"model.layers.', '"model.blocks.')
    expected = {name.replace("model.layers.", "model.blocks."): tensor for name, tensor in own.items()}
    (model / CHECKPOINT_MAP).write_text(theirs)
    assert_same(load_model(model, CPU, torch.bfloat16).named_parameters(), expected)

    changed = json.loads(theirs)
    del changed["parameters"]["model.norm.weight"]
    (model / CHECKPOINT_MAP).write_text(json.dumps(changed))
    with pytest.raises(PulseError, match="Install the version"):
        load_model(model, CPU, torch.bfloat16)
    changed["parameters"]["again"] = changed["parameters"]["lm_head.weight"]
    (model / CHECKPOINT_MAP).write_text(json.dumps(changed))
    with pytest.raises(PulseError, match="does not describe"):
        hub.base_weights(model, tmp_path)

    (model / CHECKPOINT_MAP).write_text(theirs)
    monkeypatch.delattr("pulse_swarm.models.loading.safe_view")
    assert_same(hub.base_weights(model, tmp_path), expected)


def test_init_refuses_what_could_not_be_exported(tmp_path, monkeypatch):
    model = save_family("mixtral", tmp_path / "model")
    loaded = hub.base_weights(model, tmp_path)
    transposed = {name: t.mT.contiguous() if t.ndim == 3 else t for name, t in loaded.items()}
    monkeypatch.setattr(hub, "base_weights", lambda *_: transposed)
    with pytest.raises(PulseError, match=r"experts.down_proj .* could not be exported"):
        found(model, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_processor_files_pass_on_no_code(tmp_path):
    model = save_family("gemma3", tmp_path / "model")
    edit(model / "preprocessor_config.json", auto_map={"AutoProcessor": "code.Processor"})
    base = hub.base_weights(model, tmp_path)
    write_export(tmp_path / "out", model, base, [], "run", "m", 0, sync.digest(base))
    exported = json.loads((tmp_path / "out" / "preprocessor_config.json").read_text())
    assert exported == {"processor_class": "SomeProcessor", "size": 32}


def test_a_bare_models_export_founds_a_run(tmp_path):
    shutil.copy(save_architecture("llama", tmp_path / "model") / "model.safetensors", tmp_path / "bare")
    spec, _ = found(tmp_path / "bare", tmp_path / "run")
    export_from_home(Home(tmp_path / "run"), tmp_path / "out", None)
    again, _ = found(tmp_path / "out", tmp_path / "next")
    assert Home(tmp_path / "next").run().spec.settings.task == "external"
    assert (again.is_bare, again.digest, again.name) == (True, spec.digest, "out")


@pytest.mark.parametrize(
    ("old", "hint"),
    [({"h.0": 0, "h.bias": 0}, "new names have the prefix 'net.'; "), ({"net.h.0": 0, "unused": 0}, "drops")],
)
def test_a_patch_between_a_hub_file_and_its_fine_tune_says_what_to_do(old, hint):
    with pytest.raises(sync.PatchError, match=f"{hint}.*save it once"):
        sync.diff(dict.fromkeys(old, torch.zeros(2)), {"net.h.0": torch.zeros(2)})
