import json
import resource
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

from pulse_peers.cli.main import main
from pulse_peers.inference.folder import write_export
from pulse_swarm import PatchError, apply, diff, digest
from pulse_swarm.sync.checkpoint import read_checkpoint
from tests.sync.models import bits, history


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs `pulse-swarm` in `tmp_path`, and gives its exit code or message, and its output."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["pulse-swarm", *line.split()])
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, capsys.readouterr().out

    return run


@pytest.fixture
def versions(tmp_path):
    versions = history(3)
    for i, weights in enumerate(versions):
        save_file(weights, tmp_path / f"v{i}", {"format": "pt"})
    return versions


def test_diff_inspect_and_apply_a_chain(run, versions, tmp_path):
    assert run("patch diff v0 v1 -o a")[0] == run("patch diff v1 v2 -o b")[0] == 0
    assert digest(versions[1]).hex() in run("patch inspect a")[1]
    info = json.loads(run("patch inspect b --json")[1])
    assert (info["base"], info["result"]) == (digest(versions[1]).hex(), digest(versions[2]).hex())
    assert info["patch_bytes"] == (tmp_path / "b").stat().st_size
    assert run("patch apply v0 a b -o out")[0] == 0
    assert (tmp_path / "out").read_bytes() == (tmp_path / "v2").read_bytes()


def test_failures_are_one_line_and_write_nothing(run, versions, tmp_path):
    run("patch diff v0 v1 -o a")
    run("patch diff v1 v2 -o b")
    (tmp_path / "cut").write_bytes((tmp_path / "a").read_bytes()[:-3])
    (tmp_path / "empty").touch()
    save_file({"other": torch.zeros(1)}, tmp_path / "other")
    before = sorted(tmp_path.iterdir())
    for line, cause in [
        ("patch apply v0 b a -o out", "b leads to"),
        ("patch apply v2 a -o out", "wrong base"),
        ("patch inspect cut", "cut is truncated"),
        ("patch inspect empty", "empty is truncated"),
        ("patch diff v0 other -o out", "only in the old"),
        ("patch diff v0 v1 -o v1", "also an input"),
        ("sparsity v0 missing", "missing is not a file"),
    ]:
        message, output = run(line)
        assert cause in message and "\n" not in message and not output
    assert sorted(tmp_path.iterdir()) == before


def test_sparsity_counts_what_changed_and_predicts_the_patch(run, versions):
    old, new, _ = versions
    changed = {name: int((old[name] != new[name]).sum()) for name in old}
    report = json.loads(run("sparsity v0 v1 --json")[1])
    assert {name: row["changed"] for name, row in report["by_tensor"].items()} == changed
    assert (report["changed"], report["patch_bytes"]) == (sum(changed.values()), len(diff(old, new).data))
    text = run("sparsity v0 v1")[1]
    assert all(name in text for name in old)
    assert f"{report['changed'] / report['entries']:.3%}" in text


def test_sparsity_can_round_master_weights(run, tmp_path):
    shapes = {"w": (1100, 1000)}
    for dtype, suffix in ((torch.float32, "master"), (torch.bfloat16, "rounded")):
        for i, weights in enumerate(history(2, shapes, dtype=dtype)):
            save_file(weights, tmp_path / f"{i}{suffix}")
    assert run("sparsity 0master 1master --bf16") == run("sparsity 0rounded 1rounded")
    assert run("sparsity 0master 1master") != run("sparsity 0rounded 1rounded")


def test_from_pretrained_loads_a_patched_sharded_folder(run, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)).bfloat16()
    model.save_pretrained(tmp_path / "old", max_shard_size="12KB")
    for parameter in model.parameters():
        parameter.data.view(-1)[::9] += 0.01
    model.save_pretrained(tmp_path / "new")
    assert run("patch diff old new -o patch")[0] == run("patch apply old patch -o out")[0] == 0
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert bits(LlamaForCausalLM.from_pretrained(tmp_path / "out").state_dict()) == bits(model.state_dict())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_a_patch_between_folders_applies_to_the_loaded_model_with_tied_weights(run, tmp_path, dtype):
    from transformers import LlamaConfig, LlamaForCausalLM

    def loaded(name):
        return LlamaForCausalLM.from_pretrained(tmp_path / name, dtype=torch.bfloat16).state_dict()

    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True)).to(dtype)
    model.save_pretrained(tmp_path / "old", max_shard_size="12KB")
    for parameter in model.parameters():
        parameter.data.view(-1)[::9] += 0.01
    model.save_pretrained(tmp_path / "new")
    flag = "" if dtype == torch.bfloat16 else "--bf16"
    assert (
        run(f"patch diff old new -o patch {flag}")[0] == run(f"patch apply old patch -o out {flag}")[0] == 0
    )
    patch, weights, new = (tmp_path / "patch").read_bytes(), loaded("old"), bits(loaded("new"))
    assert apply(weights, patch, base_digest=digest(weights)) == digest(read_checkpoint(tmp_path / "out"))
    assert bits(weights) == bits(loaded("out")) == new != bits(loaded("old"))
    with pytest.raises(PatchError, match="already applied"):
        apply(weights, patch)
    with pytest.raises(PatchError, match="other tensor names"):  # an untied head would be left behind
        apply({name: tensor.clone() for name, tensor in loaded("old").items()}, patch)


@pytest.mark.parametrize("saved", ["a", "b", "c"])
def test_a_tied_tensor_may_be_saved_under_any_of_its_names(saved):
    old, new = (version["w"] for version in history(2, {"w": (40, 50)}))
    weights = dict.fromkeys("abc", old.clone())
    mirror = dict.fromkeys("abc", old.clone())
    apply(weights, diff({saved: old}, {saved: new}).data, mirror=mirror)
    assert bits(weights) == bits(mirror) == bits(dict.fromkeys("abc", new))


def test_the_commands_import_neither_hivemind_nor_transformers(versions, tmp_path):
    script = """
import sys, pulse_swarm
from pulse_peers.cli.main import app
assert "torch" not in sys.modules
for line in ("patch diff v0 v1 -o a", "patch inspect a", "patch apply v0 a -o out", "sparsity v0 v1"):
    app(line.split(), standalone_mode=False)
assert not {"hivemind", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "out").read_bytes() == (tmp_path / "v1").read_bytes()


def test_a_chain_may_be_longer_than_the_limit_on_open_files(run, versions, tmp_path):
    there, back = diff(versions[0], versions[1]).data, diff(versions[1], versions[0]).data
    names = [f"p{i}" for i in range(1101)]
    for i, name in enumerate(names):
        (tmp_path / name).write_bytes(back if i % 2 else there)
    (tmp_path / "bare").mkdir()
    (tmp_path / "bare" / "model.safetensors").symlink_to(tmp_path / "v0")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        assert run(f"patch apply v0 {' '.join(names)} -o out")[0] == 0
        patches, result = [tmp_path / name for name in names], digest(versions[1])
        write_export(tmp_path / "export", tmp_path / "bare", versions[0], patches, "run", "m", 1101, result)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert digest(read_checkpoint(tmp_path / "export")) == result
    assert (tmp_path / "out").read_bytes() == (tmp_path / "v1").read_bytes()
