import errno
import json
import shutil
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from pulse_peers.inference.folder import FollowedFolder, write_export
from pulse_swarm.errors import PulseError
from pulse_swarm.sync import PatchError
from tests.inference.serving import reference_model

RECORD = 'echo "$PULSE_ROUND $PULSE_DIGEST $(grep -c "Round: $PULSE_ROUND$" "$PULSE_DIR/README.md")" >> '


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new folder" / "out"


@pytest.fixture
def follow(out, random_model, rounds):
    return lambda run="run-1", command=None: closing(
        FollowedFolder(out, random_model, rounds[0].weights, run, "someone/tiny", command)
    )


def assert_holds(folder, rounds, number):
    loaded = dict(reference_model(folder).named_parameters())
    torch.testing.assert_close(
        loaded, {k: v.float() for k, v in rounds[number].weights.items()}, rtol=0, atol=0
    )
    with safe_open(folder / "model.safetensors", "pt") as file:
        stamp = int(file.metadata()["pulse_round"]), file.metadata()["pulse_digest"]
    assert stamp == (number, rounds[number].digest.hex())
    card = (folder / "README.md").read_text()
    assert all(fact in card for fact in ("run-1", f"Round: {number}\n", rounds[number].digest.hex()))
    assert not list(folder.parent.rglob("*.tmp"))


def test_follow_switches_and_runs_the_command_after_each(follow, out, rounds, tmp_path):
    with follow(command=f"{RECORD}{tmp_path}/log") as folder:
        assert_holds(out, rounds, 0)
        opened_earlier = load_file(out / "model.safetensors")
        folder.apply([entry.patch for entry in rounds[1:12]], 11, rounds[11].digest)
        assert_holds(out, rounds, 11)
        folder.replace(rounds[2].anchor(tmp_path), 2, rounds[2].digest)
        folder.apply([rounds[3].patch], 3, rounds[3].digest)
        assert (folder.round, folder.digest) == (3, rounds[3].digest)
    assert_holds(out, rounds, 3)
    torch.testing.assert_close(opened_earlier, rounds[0].weights, rtol=0, atol=0)
    assert (tmp_path / "log").read_text().splitlines() == [
        f"{n} {rounds[n].digest.hex()} 1" for n in (0, 11, 2, 3)
    ]


def test_follow_resumes_and_repeats_only_a_command_that_failed(follow, out, rounds, tmp_path, caplog):
    with follow(command="exit 3") as folder:
        folder.apply([rounds[1].patch], 1, rounds[1].digest)
    assert "--on-update failed for round 1" in caplog.text
    (out / ".left-by-a-crash.tmp").write_bytes(b"half")
    (out / "README.md").write_text("of the round before")
    for _ in range(2):
        with follow(command=f"{RECORD}{tmp_path}/log") as folder:
            assert (folder.round, folder.digest) == (1, rounds[1].digest)
    assert_holds(out, rounds, 1)
    assert len((tmp_path / "log").read_text().splitlines()) == 1


def test_follow_starts_again_from_damaged_weights(follow, out, rounds):
    with follow() as folder:
        folder.apply([rounds[1].patch], 1, rounds[1].digest)
    path = out / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-2] + b"??")
    with follow() as folder:
        assert folder.round == 0
    assert_holds(out, rounds, 0)


def test_a_failed_switch_changes_nothing(follow, out, rounds, tmp_path, monkeypatch):
    with follow() as folder:
        with pytest.raises(PatchError):
            folder.apply([rounds[2].patch], 2, rounds[2].digest)
        with pytest.raises(PatchError):
            folder.apply([rounds[1].patch], 1, rounds[2].digest)
        with pytest.raises(PatchError):
            folder.replace(rounds[1].anchor(tmp_path), 1, rounds[2].digest)

        def disk_full(_):
            raise OSError(errno.ENOSPC, "No space left on device")

        monkeypatch.setattr("os.fsync", disk_full)
        with pytest.raises(PulseError, match="No space left"):
            folder.apply([rounds[1].patch], 1, rounds[1].digest)
        assert folder.round == 0
    assert_holds(out, rounds, 0)


def test_follow_takes_no_folder_but_its_own(follow, out):
    out.mkdir(parents=True)
    (out / "config.json").write_text("mine")
    with pytest.raises(PulseError, match="did not write"):
        follow()
    assert [(path.name, path.read_text()) for path in out.iterdir()] == [("config.json", "mine")]
    (out / "config.json").unlink()
    with follow(), pytest.raises(PulseError, match="Another `follow`"):
        follow()
    with pytest.raises(PulseError, match="another run"):
        follow("run-2")
    (out / ".pulse-follow.json").write_text('{"version": 2}')
    with pytest.raises(PulseError, match="Upgrade"):
        follow()


def test_follow_never_imports_transformers(random_model, out):
    program = """
import sys
from pathlib import Path
from pulse_peers.inference.folder import FollowedFolder
from pulse_swarm.models.hub import base_weights
model, out = map(Path, sys.argv[1:])
FollowedFolder(out, model, base_weights(model, out.parent), "run", "name", None)
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, random_model, out], check=True)


@pytest.mark.parametrize("number", [0, 4])
def test_export_loads_with_its_tokenizer(out, random_model, rounds, number):
    patches = [entry.patch for entry in rounds[1 : number + 1]]
    write_export(
        out, random_model, rounds[0].weights, patches, "run-1", "tiny", number, rounds[number].digest
    )
    assert_holds(out, rounds, number)
    chat = AutoTokenizer.from_pretrained(out).apply_chat_template(
        [{"role": "user", "content": "x"}], tokenize=False
    )
    assert chat == "<|user|>x<|end|>"


def test_export_is_verified_and_overwrites_nothing(out, random_model, rounds):
    for patches in ([], [rounds[1].patch]):
        with pytest.raises(PatchError):
            write_export(out, random_model, rounds[0].weights, patches, "run-1", "tiny", 2, rounds[2].digest)
        assert not list(out.parent.iterdir())
    out.write_text("mine")
    with pytest.raises(PulseError, match="not an empty folder"):
        write_export(out, random_model, rounds[0].weights, [], "run-1", "tiny", 0, rounds[0].digest)
    assert out.read_text() == "mine"


def test_export_passes_on_no_code_and_no_incomplete_model(out, random_model, rounds, tmp_path):
    source = shutil.copytree(random_model, tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    hostile = {
        "auto_map": {"AutoConfig": "code.Config"},
        "attn_implementation": "someone/kernel",
        "dtype": "float16",
    }
    (source / "config.json").write_text(json.dumps(config | hostile))
    (source / "code.py").write_text("")
    write_export(out, source, rounds[0].weights, [], "run-1", "tiny", 0, rounds[0].digest)
    assert json.loads((out / "config.json").read_text()) == config
    assert not (out / "code.py").exists()

    save_file(rounds[0].weights | {"model.router.correction": torch.zeros(2)}, source / "model.safetensors")
    write_export(tmp_path / "other", source, rounds[0].weights, [], "run-1", "tiny", 0, rounds[0].digest)
    assert load_file(tmp_path / "other" / "model.safetensors").keys() - rounds[0].weights.keys() == {
        "model.router.correction"
    }
