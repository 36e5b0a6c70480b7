"""Each mistake gets one line with its cause and remedy."""

import socket

import pytest
import torch
from safetensors.torch import load_file, save_file

from pulse_swarm.errors import PulseError
from pulse_swarm.node import joining
from pulse_swarm.node.base_model import open_base_model
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store


def give_up_soon():
    joining.CONTACT_SECONDS = 1.0


def test_mistakes_in_founding_leave_no_folder(cluster, tmp_path):
    (tmp_path / "typo.toml").write_text("inner_step = 4\n")
    (tmp_path / "empty").mkdir()
    model = ("--model", cluster.model)
    for flags, expected in [
        (("--config", tmp_path / "typo.toml"), "did you mean inner_steps?"),
        (("--config", tmp_path / "absent.toml"), "check the path"),
        (("--lr", "0"), "--lr cannot be 0.0"),
        (("--task", "chess"), "smaller-number"),
        (("--model", "not a/model/name"), "neither a folder nor a model name"),
        (("--model", tmp_path / "empty"), "config.json"),
        ((*model, "--voters", "bootstrap,nobody,else"), "is not a peer id"),
        ((*model, "--voters", f"bootstrap,{cluster.identify('friend')}"), "1, 3 or 5"),
    ]:
        assert expected in cluster.failure("init", cluster.run, *flags)
        assert not cluster.run.exists()
    assert "not a run folder" in cluster.failure("bootstrap", cluster.run)
    assert "of disk" in cluster.init()
    key = (cluster.run / "owner.key").read_bytes()
    assert "not empty" in cluster.failure("init", cluster.run, *model)
    assert (cluster.run / "owner.key").read_bytes() == key


def test_mistakes_in_joining(cluster, tmp_path):
    cluster.init()
    bootstrap = cluster.bootstrap()
    code, home = cluster.join.read_text().strip(), ("--home", tmp_path / "home")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        for arguments, expected in [
            (("train", "join.txt"), "neither a join code"),
            (("train", code[:-9]), "cut short"),
            (("status", code.replace("pulse1", "pulse2")), "upgrade"),
            (("train", code, "--max-upload", "fast"), "like 10Mbit"),
            (("train", code, "--listen", "localhost:4001"), "is not an address"),
            (("train", code, *home, "--listen", f"/ip4/127.0.0.1/tcp/{port}"), "cannot listen"),
            (("train", code, *home, "--device", "abacus"), "abacus"),
            (("serve", code, *home, "--port", port), "another --host or --port"),
            (("serve", code, *home, "--port", 0, "--round", 7), "no sealed version"),
            (("invite", tmp_path / "home"), "owner.key"),
            (("export", tmp_path, "--out", tmp_path / "out"), "not a run folder"),
        ]:
            assert expected in cluster.failure(*arguments)

    bootstrap.stop()
    late = cluster.spawn("train", code, "--home", tmp_path / "late", prepare=[give_up_soon])
    assert late.wait() == 1
    (line,) = late.log.splitlines()
    assert "no bootstrap answers at /ip4/127.0.0.1/tcp/" in line

    cluster.run.rename(tmp_path / "old")
    cluster.init()
    cluster.bootstrap()
    assert "belongs to another run" in cluster.failure("train", cluster.join, *home)


def test_another_base_model_is_refused(cluster):
    cluster.init()
    home = Home(cluster.run)
    model, store = home.run().spec.model, Store(home.payloads)
    (path,) = [store.path(file.payload) for file in model.files if file.name == "model.safetensors"]
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    weights["model.norm.weight"] += torch.tensor(1, dtype=torch.bfloat16)
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(PulseError, match="not the run's base model"):
        open_base_model(model, home, store)
