import json
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from pulse_peers.cli.main import app
from pulse_peers.monitor.planning.memory import cards_that_can_join
from pulse_swarm.errors import PulseError
from pulse_swarm.models import devices
from pulse_swarm.node import memory
from pulse_swarm.node.footprint import Workload, card_bytes
from pulse_swarm.node.memory import (
    Room,
    choose_device,
    free_host_memory,
    place_own_loop,
    place_trainer,
    place_verifier,
    require_room_to_serve,
)
from pulse_swarm.protocol.exchanges import DITHERED, GATED

GB, QWEN = 10**9, 1_543_714_304


@pytest.mark.parametrize(
    ("host", "gpu", "disk", "exchange", "asked", "expected"),
    [
        (64, 80, 0, GATED, "device", "device"),
        (32, 24, 0, GATED, "device", "host"),  # the state would fit the GPU, but then AdamW's would not
        (10, 24, 30, GATED, "device", "disk"),
        (64, 80, 30, GATED, "disk", "disk"),
        (64, None, 0, GATED, "device", "host"),
        (32, None, 30, GATED, "device", "disk"),
        (10, 1, 0, DITHERED, "device", "host"),
        (3, 24, 30, DITHERED, "device", "disk"),
        (10, 24, 20, GATED, "device", "24.7 GB of disk"),
        (10, 24, 30, GATED, "host", "27.2 GB of memory, and 10.0 GB is free; leave outer_state out"),
        (1, None, 30, DITHERED, "device", "1.8 GB of memory"),
    ],
)
def test_a_loops_outer_state_goes_to_the_fastest_place_that_fits(host, gpu, disk, exchange, asked, expected):
    room = Room(host * GB, gpu and gpu * GB, disk * GB)
    if " " in expected:
        with pytest.raises(PulseError, match=expected):
            place_own_loop(QWEN, exchange, room, asked)
    else:
        assert place_own_loop(QWEN, exchange, room, asked) == expected


@pytest.mark.parametrize(
    ("host", "gpu", "expected"), [(32, 16, "device"), (32, 13, "host"), (32, None, "host"), (8, None, "disk")]
)
def test_a_verifiers_state_goes_to_the_fastest_place_that_fits(host, gpu, expected):
    assert place_verifier(QWEN, Room(host * GB, gpu and gpu * GB, 30 * GB)) == expected


def test_a_trainer_leaves_room_for_the_verifier_in_its_process(monkeypatch):
    def placed(verifiers, host):
        monkeypatch.setattr(Room, "here", lambda *_: Room(host * GB, 7 * GB, 99 * GB))
        swarm = SimpleNamespace(
            home=SimpleNamespace(path=None),
            identity=SimpleNamespace(id=b"me"),
            chain=SimpleNamespace(verifiers=verifiers, slices=0),
            run=SimpleNamespace(
                spec=SimpleNamespace(exchange=DITHERED, model=SimpleNamespace(parameters=QWEN))
            ),
        )
        return place_trainer(SMALL, Room.for_peer(swarm, "trainer", None), "adamw8bit")[:2]

    assert placed([b"another"], 19) == ("host", "host") and placed([b"me"], 19) == ("host", "disk")
    with pytest.raises(PulseError, match=r"verifying this run needs 2\.5 GB of memory"):
        placed([b"me"], 2)


def qwen(parameters, width, cached, exchange=DITHERED):
    table = (151_936, width)
    shapes = {
        "model.embed_tokens.weight": table,
        "k_proj.weight": (cached, width),
        "v_proj.weight": (cached, width),
    }
    return Workload.guess(parameters, exchange).measured(shapes)


SMALL, MEDIUM, LARGE = (
    qwen(QWEN, 1536, 28 * 256),
    qwen(4_022_468_096, 2560, 36 * 1024),
    qwen(7_615_616_512, 3584, 28 * 512),
)


@pytest.mark.parametrize(
    ("work", "card", "host", "disk", "expected"),
    [
        (SMALL, 8, 24, 0, ("host", "host")),
        (SMALL, 16, 24, 0, ("split", "host")),
        (SMALL, 24, 24, 0, ("device", "host")),
        (MEDIUM, 12, 48, 0, ("host", "host")),
        (MEDIUM, 12, 24, 40, ("disk", "host")),
        (LARGE, 24, 64, 60, ("disk", "host")),
        # The outer state would fit a card of 43 GB, but leave the caches too little.
        (qwen(QWEN, 1536, 28 * 1024, GATED), 43, 64, 0, ("device", "host")),
        (qwen(QWEN, 1536, 28 * 1024, GATED), 80, 64, 0, ("device", "device")),
        # So would the master weights on this one, unless the host has no room for them.
        (qwen(QWEN, 1536, 28 * 1024), 24, 64, 0, ("split", "host")),
        (qwen(QWEN, 1536, 28 * 1024), 24, 8, 99, ("device", "host")),
    ],
)
def test_a_trainer_takes_the_fastest_arrangement_that_leaves_room_for_caches(
    work, card, host, disk, expected
):
    room = Room((host - 2) * GB, card * GB - card_bytes(0), disk * GB)
    assert place_trainer(work, room, "adamw8bit")[:2] == expected


def test_a_machine_that_is_too_small_is_told_what_it_can_do():
    with pytest.raises(
        PulseError, match=r"10\.6 GB of GPU memory, and 9\.5 GB is free.* This card .* --rollouts"
    ):
        place_trainer(MEDIUM, Room(64 * GB, 9_500_000_000, 99 * GB), "adamw8bit")
    with pytest.raises(PulseError, match=r"A card of 10\.0 GB can still supply rollouts"):
        place_trainer(MEDIUM, Room(64 * GB, 7 * GB, 99 * GB), "adamw8bit")
    with pytest.raises(PulseError, match="leave --arrangement out"):
        place_trainer(SMALL, Room(64 * GB, 7 * GB, 99 * GB), "adamw8bit", "split")
    with pytest.raises(PulseError, match="runs on the CPU"):
        place_trainer(SMALL, Room(64 * GB, None, 99 * GB), "adamw", "host")


def test_a_driver_that_torch_cannot_use_is_not_passed_over_in_silence(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(memory.shutil, "which", lambda name: name == "nvidia-smi")
    assert choose_device("cpu", None, 10**6).type == "cpu" and not caplog.text
    assert choose_device(None, None, 10**6).type == "cpu" and "torch sees no GPU" in caplog.text


def test_serving_needs_room_too():
    require_room_to_serve(QWEN, Room(5 * GB, 6 * GB, 0))
    with pytest.raises(PulseError, match=r"7\.2 GB of memory"):
        require_room_to_serve(QWEN, Room(6 * GB, None, 0))


def test_a_large_model_starts_on_the_cpu_only_when_asked(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert choose_device("cpu", None, QWEN).type == choose_device(None, None, 360 * 10**6).type == "cpu"
    with pytest.raises(PulseError, match="--device cpu"):
        choose_device(None, None, QWEN)
    with pytest.raises(PulseError, match="runs on the CPU"):
        choose_device("cpu", 20 * GB, QWEN)


def test_the_gpu_limit_bounds_what_counts_as_free(monkeypatch):
    """On a stand-in for a card of 24 GB, of which another program holds 2 and we hold 5."""
    fraction = [1.0]
    for name, function in {
        "mem_get_info": lambda _: (16 * GB, 24 * GB),
        "memory_reserved": lambda _: 6 * GB,
        "memory_allocated": lambda _: 5 * GB,
        "set_per_process_memory_fraction": lambda value, _: fraction.append(value),
        "get_per_process_memory_fraction": lambda _: fraction[-1],
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)
    gpu = torch.device("cuda")
    assert devices.free_gpu_memory(gpu) == 17 * GB
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(memory, "require_working", lambda _: None)
    for no_real_limit in (None, 80 * GB):
        choose_device("cuda", no_real_limit, QWEN)
        assert devices.free_gpu_memory(gpu) == pytest.approx(16.6 * GB)
    devices.limit_gpu_memory(gpu, 12_600_000_000)
    assert devices.free_gpu_memory(gpu) == 7 * GB


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 4000\n")
    (tmp_path / "memory.max").write_text("6000\n")
    assert free_host_memory(tmp_path) == 5000
    (tmp_path / "memory.max").write_text("max\n")
    assert free_host_memory(tmp_path) > GB // 100


@pytest.mark.parametrize(("size", "card", "host"), [("1.5B", 8, 24), ("4B", 12, 48), ("7.6B", 24, None)])
def test_plan_gives_the_least_card(size, card, host):
    found = json.loads(CliRunner().invoke(app, ["plan", "--parameters", size, "--json"]).stdout)["memory"]
    assert 2 * float(size[:-1]) * GB < found["least_gpu_bytes"] <= card * GB
    assert found["trainer"]["host" if host else "disk"]["host_bytes"] < (host or 64) * GB
    assert (
        "trainer with --arrangement split" in CliRunner().invoke(app, ["plan", "--parameters", size]).stdout
    )


def test_init_names_the_cards():
    assert cards_that_can_join(4 * GB, DITHERED) == (
        "A trainer needs a card of 12 GB or more and 45.3 GB of host memory, or 11.0 GB with 34.3 GB of disk. "
        "Supplying rollouts needs a card of 10 GB or more."
    )
