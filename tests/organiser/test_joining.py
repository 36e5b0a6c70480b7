"""Set-up and the line to paste. scripts/check_install runs that line for real."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from pulse_peers.organiser import join_line
from pulse_swarm.errors import PulseError
from pulse_swarm.models import driver
from pulse_swarm.node.flags import split_devices

ROOT = Path(__file__).parents[2]
PINNED = next(line for line in (ROOT / "constraints.txt").read_text().split() if line.startswith("torch=="))


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def with_cards(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    return lambda answer: write_program(tmp_path / "bin" / "nvidia-smi", f"printf '{answer}'")


@pytest.mark.parametrize(
    ("cards", "build"),
    [
        ("580.65.06, 8.9\n", None),
        ("590.44.01, 12.0\n", None),
        ("550.163.01, 8.6\n", "cu126"),
        ("580.65.06, 8.6\n580.65.06, 6.1\n", "cu126"),
        ("No devices were found\n", None),
    ],
)
def test_the_driver_and_the_oldest_card_pick_the_build(with_cards, cards, build):
    with_cards(cards)
    assert driver.torch_build() == build and driver.torch_remedy().endswith(build or "torch")


def test_the_remedy_suits_the_way_of_installing(with_cards, monkeypatch):
    with_cards("550.163.01, 8.6\n")
    monkeypatch.setattr(driver, "find_spec", lambda _: None)
    assert driver.torch_remedy().endswith("--torch-backend cu126")
    monkeypatch.setenv("PULSE_SWARM_IMAGE", "1")
    assert driver.torch_remedy().startswith("TORCH_BUILD=cu126 docker compose")


@pytest.mark.parametrize("cards", ["570.86.10, 12.0\n", "515.43.04, 8.6\n"])
def test_a_driver_that_no_build_suits_is_named(with_cards, cards):
    with_cards(cards)
    assert "update the driver" in driver.torch_remedy()


@pytest.mark.parametrize(
    ("release", "given", "expected"),
    [
        ("6.8.0-generic", {}, {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}),
        ("6.8.0-generic", {"PYTORCH_CUDA_ALLOC_CONF": ""}, {}),
        ("6.8.0-generic", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, {}),
        ("5.15.167.4-microsoft-standard-WSL2", {}, {}),
    ],
)
def test_the_allocator_is_set_unless_the_user_has_done_so(release, given, expected, monkeypatch):
    monkeypatch.setattr(driver, "os", SimpleNamespace(environ=dict(given)))
    monkeypatch.setattr(driver.platform, "release", lambda: release)
    driver.avoid_fragmentation()
    assert driver.os.environ == given | expected


@pytest.mark.parametrize(
    ("installed", "named", "build", "pinned"),
    [
        (None, "", "cu126", False),
        ("2.13.0", "", "cu126", False),
        ("2.11.0+cu128", "", None, False),
        ("2.13.0+cpu", "", None, True),
        ("2.13.0+cu126", "cpu", "cpu", True),
    ],
)
def test_setup_installs_that_build_and_keeps_a_chosen_one(
    with_cards, tmp_path, installed, named, build, pinned
):
    """pip is a stand-in that notes what it is asked."""
    with_cards("550.163.01, 8.6\n")
    for name in "scripts/setup", "pyproject.toml", "constraints.txt":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "pulse_swarm").symlink_to(ROOT / "pulse_swarm")
    for program in "pip", "python":
        write_program(tmp_path / ".venv/bin" / program, '[ "$1" = -c ] || echo "$@" >> asked')
    if installed:
        (tmp_path / f".venv/lib/python3.11/site-packages/torch-{installed}.dist-info").mkdir(parents=True)
    environment = os.environ | {"PYTHON": sys.executable, "TORCH_BUILD": named}
    subprocess.run([tmp_path / "scripts/setup"], env=environment, check=True)
    *torch, rest = (tmp_path / "asked").read_text().splitlines()
    wanted = f"-m pip install --no-compile {PINNED}+{build} --index-url {driver.TORCH_INDEX}/{build}"
    assert torch == [wanted] * bool(build) and rest.endswith("-c .venv/constraints.txt -e .[data]")
    assert (PINNED in (tmp_path / ".venv/constraints.txt").read_text().split()) == pinned


@pytest.mark.parametrize(
    ("repository", "source"),
    [
        ("https://me:secret@example.org/us/swarm.git", "git+https://example.org/us/swarm.git"),
        ("git+https://example.org/us/swarm@v1", "git+https://example.org/us/swarm@v1"),
        ("git@example.org:us/swarm.git", "git+ssh://git@example.org/us/swarm.git"),
        ("/srv/my swarm", "git+file:///srv/my%20swarm"),
        ("https://example.org/a;b", "'git+https://example.org/a;b'"),
    ],
)
def test_the_line_names_the_repository_as_installers_take_it(repository, source):
    assert join_line.join_line("uvx", repository, "train", "CODE").endswith(
        f" --from {source} pulse-swarm train CODE"
    )
    assert f"/pip install {source} && " in join_line.join_line("pip", repository, "train", "CODE")


@pytest.mark.parametrize(
    ("recorded", "repository"),
    [
        (
            {"url": "https://example.org/s", "vcs_info": {"vcs": "git", "commit_id": "ab12"}},
            "https://example.org/s@ab12",
        ),
        ({"url": "file:///tmp/s.whl", "archive_info": {}}, None),
    ],
)
def test_volunteers_get_the_organisers_own_version(recorded, repository, monkeypatch):
    installed = SimpleNamespace(read_text=lambda _: json.dumps(recorded))
    monkeypatch.setattr(join_line.metadata, "distribution", lambda _: installed)
    assert join_line.own_repository() == repository


@pytest.mark.parametrize("text", ["cuda:0,", "cuda,cuda:0", "cuda:1, cuda:1"])
def test_a_card_is_named_once(text):
    with pytest.raises(PulseError, match="each device once"):
        split_devices(text)
