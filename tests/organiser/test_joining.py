"""Set-up and the line to paste. scripts/check_install runs that line for real."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from pulse_peers.cli.main import app
from pulse_peers.organiser import join_line, needs
from pulse_swarm.errors import PulseError
from pulse_swarm.models import driver
from pulse_swarm.node.flags import split_devices
from pulse_swarm.protocol.spec import Reward, TaskSource, TaskSpec
from tests.swarm.installs import run
from tests.tasks.plugin import install_rewards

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
    assert driver.torch_build() == build and driver.torch_remedy().endswith(build or f"'{driver.TORCH}'")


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
    assert torch == ["-m pip install --no-compile --upgrade pip", wanted] * bool(build)
    assert rest.endswith("-c .venv/constraints.txt -e .[data]")
    assert (PINNED in (tmp_path / ".venv/constraints.txt").read_text().split()) == pinned


@pytest.fixture
def installed_from(monkeypatch):
    def record(recorded):
        installed = SimpleNamespace(read_text=lambda _: json.dumps(recorded), version="0.2.0")
        monkeypatch.setattr(join_line.metadata, "distribution", lambda _: installed)

    return record


@pytest.mark.parametrize(
    ("repository", "source"),
    [
        (None, "git+https://example.org/s@ab12"),
        ("https://me:secret@example.org/us/swarm.git", "git+https://example.org/us/swarm.git@ab12"),
        ("git+https://example.org/us/swarm@v1", "git+https://example.org/us/swarm@v1"),
        ("git@example.org:us/swarm.git", "git+ssh://git@example.org/us/swarm.git@ab12"),
        ("/srv/my swarm", "git+file:///srv/my%20swarm@ab12"),
        ("/srv/swarm@v1", "git+file:///srv/swarm@v1"),
        ("https://example.org/a;b", "'git+https://example.org/a;b@ab12'"),
    ],
)
def test_the_line_pins_a_repository_as_installers_take_it(repository, source, installed_from):
    installed_from({"url": "https://example.org/s", "vcs_info": {"vcs": "git", "commit_id": "ab12"}})
    pinned = join_line.pinned_repository(repository)
    assert join_line.join_line("uvx", pinned, "train", "CODE").endswith(f" --from {source} pulse-swarm train")
    assert f"/pip install {source} && " in join_line.join_line("pip", pinned, "train", "CODE")


@pytest.mark.parametrize("editable", [True, False])
def test_a_clone_pins_its_commit(editable, installed_from, tmp_path, caplog):
    def git(*arguments):
        named = [
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@localhost",
            "-c",
            "commit.gpgsign=false",
        ]
        return run(*named, *arguments, cwd=tmp_path).strip()

    def release(version):
        (tmp_path / "pyproject.toml").write_text(f'[project]\nversion = "{version}"\nname = "pulse-swarm"\n')
        git("add", "-A")
        git("commit", "-m", version, "--no-verify")
        return git("rev-parse", "HEAD")

    git("init")
    git("remote", "add", "origin", "https://token@example.org/s")
    commit = release("0.2.0")
    git("update-ref", "refs/remotes/origin/main", commit)
    installed_from({"url": tmp_path.as_uri(), "dir_info": {"editable": editable}})
    assert join_line.pinned_repository() == f"https://example.org/s@{commit}" and not caplog.text
    later = release("0.3.0")
    if editable:
        assert join_line.pinned_repository().endswith(later) and f"push commit {later[:12]}" in caplog.text
    else:
        with pytest.raises(PulseError, match="URL@COMMIT"):
            join_line.pinned_repository()


def test_the_line_installs_what_the_task_needs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site := install_rewards(tmp_path))
    rewards = [Reward(name=name) for name in ("gym", "bonus", "later")] + [Reward(name="own", hosted=True)]
    source = TaskSource(rewards=tuple(rewards), tools=("python",))
    needs.remember(tmp_path, needs.needs_of(TaskSpec.model_construct(rewards=(), sources=(source,))))
    needed = join_line.requirements(tmp_path, [])
    sources = "'pulse-swarm[code,gym] @ git+https://example.org/s@v1'", "some-rewards==1.0"
    for installer, between in (("uvx", " --with "), ("pip", " ")):
        line = join_line.join_line(installer, "https://example.org/s@v1", "train", "CODE", *needed)
        assert f" {between.join(sources)} " in line
    recorded = next(site.iterdir()) / "direct_url.json"
    recorded.write_text(
        '{"url": "https://secret@example.org/r", "vcs_info": {"vcs": "git", "commit_id": "c"}}'
    )
    assert join_line.requirements(tmp_path, [])[1] == ["some-rewards @ git+https://example.org/r@c"]
    recorded.write_text('{"url": "file:///home/r", "dir_info": {}}')
    with pytest.raises(PulseError, match="from a local path"):
        join_line.requirements(tmp_path, [])
    assert join_line.requirements(tmp_path, ["r==2"]) == (["code", "gym"], ["r==2"])


def test_a_wheel_never_gives_an_unpinned_line(installed_from):
    installed_from({"url": "file:///tmp/s.whl", "archive_info": {}})
    with pytest.raises(PulseError, match="give --repository URL@COMMIT"):
        join_line.pinned_repository("https://example.org/s")
    assert join_line.pinned_repository("https://example.org/s@v1") == "https://example.org/s@v1"


@pytest.mark.parametrize("installer", ["uvx", "pip"])
def test_the_code_is_in_no_programs_arguments(installer, tmp_path):
    for program in "bin/uvx", "bin/python3", "pulse-swarm-env/bin/pip", "pulse-swarm-env/bin/pulse-swarm":
        write_program(tmp_path / program, 'echo "$@" >> arguments; echo "$PULSE_SWARM_JOIN" > given')
    line = join_line.join_line(installer, "https://example.org/s@v1", "train", "SECRET")
    subprocess.run(["/bin/sh"], input=line.encode(), cwd=tmp_path, env={"PATH": "bin"}, check=True)
    assert "SECRET" not in (tmp_path / "arguments").read_text()
    assert (tmp_path / "given").read_text() == "SECRET\n"


@pytest.mark.parametrize("command", ["train", "serve", "doctor"])
def test_commands_take_the_code_from_the_environment(command):
    result = CliRunner().invoke(app, [command], env={"PULSE_SWARM_JOIN": "nonsense"})
    assert isinstance(result.exception, PulseError) and "join code" in str(result.exception)


@pytest.mark.parametrize("text", ["cuda:0,", "cuda,cuda:0", "cuda:1, cuda:1"])
def test_a_card_is_named_once(text):
    with pytest.raises(PulseError, match="each device once"):
        split_devices(text)
