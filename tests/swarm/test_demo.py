"""The demo, installed from a wheel and from a git URL."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import httpx
import psutil

from tests.released.outputs import released
from tests.released.surface import key_paths
from tests.swarm.harness import PATIENCE, is_running
from tests.swarm.installs import CHECKOUT, ENVIRONMENT, Install, commit_working_tree, run


def start_demo(install, model, folder, *flags):
    folder.mkdir()
    return psutil.Popen(
        [install.command, "demo", "--model", model, "--lr", "1e-3", *flags],
        stdout=subprocess.PIPE,
        text=True,
        cwd=folder,
        env=ENVIRONMENT | {"TMPDIR": str(folder)},
        start_new_session=True,
    )


def assert_all_end(processes):
    deadline = time.monotonic() + PATIENCE
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def check_whole_demo(install, model, folder):
    demo = start_demo(install, model, folder, "--rounds", "3", "--json", "demo.json", "--dashboard")
    seen, lines, pages = set(), [], None

    def watch():
        with suppress(psutil.NoSuchProcess):
            while is_running(demo):
                seen.update(demo.children(recursive=True))
                time.sleep(0.2)

    watching = threading.Thread(target=watch, daemon=True)
    watching.start()
    for line in demo.stdout:
        lines.append(line)
        if line.startswith("Starting 2 trainers"):
            (url,) = [line.split()[-1] for line in lines if "dashboard is at" in line]
            with httpx.Client(base_url=url, trust_env=False, timeout=PATIENCE) as client:
                pages = [client.get(path).text for path in ("/", "/uPlot.iife.min.js")]
                while not (status := client.get("/status.json").json()):
                    time.sleep(0.1)
    assert demo.wait() == 0
    watching.join()
    assert len(seen) >= 9  # four peers, each with its daemon, and the dashboard's daemon
    assert_all_end(seen)
    assert not list(folder.glob("pulse-swarm-*/*.key")) and not list(folder.glob("pulse-swarm-demo-*"))
    assert "<title>pulse-swarm" in pages[0] and "uPlot" in pages[1]

    result = json.loads((folder / "demo.json").read_text())
    assert not set(released("demo")) - key_paths(result)
    assert result["parameters"] == status["parameters"] == 90_880
    assert result["accuracy_after"] > result["accuracy_before"]
    assert result["rounds"][0]["sync_seconds"] < result["rounds"][0]["seconds"]
    assert 0 < result["outside_steps"] < 1
    assert any(line.startswith("Time outside steps: ") for line in lines)
    assert len(result["rounds"]) == sum("agree" in line for line in lines) == 3
    assert (
        len(result["rounds"][-1]["digests"]) == 3
    )  # on the way, the inference peer may take two patches at once
    for round in result["rounds"]:
        assert len(round["digests"]) >= 2 and len(set(round["digests"].values())) == 1
        assert 0 < round["contribution_bytes"] < 4 * 90_880 and 0 < round["patch_bytes"] < 2 * 90_880
        assert 0 < round["sync_seconds"] <= round["seconds"]  # its steps may all date from the round before


def check_interrupted_demo(install, model, folder, number):
    demo = start_demo(install, model, folder)
    while len(children := demo.children(recursive=True)) < 2:  # the bootstrap and its daemon
        assert demo.poll() is None
        time.sleep(0.1)
    os.killpg(demo.pid, number)
    demo.communicate()
    assert demo.returncode != 0
    assert_all_end(children)


def test_the_installed_demo_trains_reports_and_leaves_nothing(swarm_model, tmp_path):
    repository = commit_working_tree(tmp_path / "repository")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, repository, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*.whl")
    from_wheel = Install(tmp_path / "wheel", wheel)
    from_git = Install(tmp_path / "git", f"git+{repository.as_uri()}")

    sources = {
        path.relative_to(package.parent): path.read_bytes()
        for package in [repository / "pulse_swarm", *repository.glob("*/pulse_*")]
        for path in package.rglob("*")
        if path.is_file()
    }
    # The two installs are the same files, so one whole demo stands for both.
    assert from_wheel.files == from_git.files == sources
    python = from_wheel.command.with_name("python")
    assert str(CHECKOUT) not in run(python, "-c", "import sys; print(sys.path)", cwd=tmp_path)

    check_whole_demo(from_wheel, swarm_model, tmp_path / "whole")
    for number in (signal.SIGINT, signal.SIGKILL):
        check_interrupted_demo(from_git, swarm_model, tmp_path / number.name, number)
