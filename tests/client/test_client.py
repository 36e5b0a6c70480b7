"""Breaks, the display and the service. nvidia-smi and systemctl are scripts that the tests write."""

import logging
import os
import shutil
import subprocess
import time

import pytest

from pulse_peers.client import breaks, display, homes, service
from pulse_peers.client.breaks import Breaks, Hours
from pulse_swarm.errors import PulseError
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.storage.home import Home
from pulse_swarm.telemetry.metrics import Metrics
from tests.protocol.parts import key, make_run


@pytest.fixture
def program(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")

    def write(name, script):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return write


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("22:00-07:30", ["22:00", "00:00", "07:29"], ["07:30", "12:00", "21:59"]),
        ("9-12, 18:15-24", ["09:00", "18:15", "23:59"], ["00:00", "12:00", "18:14"]),
        ("0-24", ["00:00", "23:59"], []),
    ],
)
def test_hours(text, inside, outside):
    found = [Hours.parse(text).include(time.strptime(clock, "%H:%M")) for clock in inside + outside]
    assert found == [True] * len(inside) + [False] * len(outside)


@pytest.mark.parametrize("text", ["10pm-7am", "22:00", "25-3", "24:30-3", "8-8", "8:5-9", "8-9,"])
def test_bad_hours_are_refused(text):
    with pytest.raises(PulseError, match="--hours"):
        Hours.parse(text)


def test_it_yields_to_a_game_but_not_to_the_desktop_or_itself(tmp_path, program, monkeypatch):
    def running(*processes):
        entries = "".join(
            f"<process_info><pid>{pid}</pid><process_name>{name}</process_name>"
            f"<used_memory>{used} MiB</used_memory></process_info>"
            for pid, name, used in processes
        )
        program(
            "nvidia-smi",
            f"echo '<nvidia_smi_log><gpu><processes>{entries}</processes></gpu></nvidia_smi_log>'",
        )

    monkeypatch.setattr(breaks, "LOOK_SECONDS", 0)
    usual = (os.getppid(), "/usr/lib/Xorg", 300), (os.getpid(), "python", 9000)
    running(*usual)
    watch = Breaks(tmp_path, None, yields=True)
    assert watch.reason() is None
    running(*usual, (os.getppid(), "/games/chess", 4000))
    assert watch.reason() == "paused while chess uses the GPU"
    running(*usual)
    assert watch.reason()
    monkeypatch.setattr(breaks, "FREE_SECONDS", 0)
    assert watch.reason() is None
    program("nvidia-smi", "exit 9")
    with pytest.raises(PulseError, match="nvidia-smi"):
        Breaks(tmp_path, None, yields=True)


def test_a_piped_trainer_that_is_busy_still_says_so(monkeypatch, caplog):
    monkeypatch.setattr(display, "QUIET_SECONDS", 0.05)
    metrics, deadline = Metrics(None), time.monotonic() + 60
    metrics.activity.begin("loading the model")
    with caplog.at_level(logging.INFO), display.Display(metrics).shown(live=False):
        while caplog.text.count("loading the model") < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_the_service_is_installed_and_removed(tmp_path, program, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    program("systemctl", f'echo "$@" >> {tmp_path}/calls')
    code = JoinCode(make_run().id, (Address("ip4", "127.0.0.1", 1).of(key("A").id),), None)
    home = tmp_path / '100% "mine" $HOME'
    service.install(PeerConfig(code, home), {"name": "Ada", "hours": "22-7"})
    (unit,) = (tmp_path / "config/systemd/user").iterdir()
    assert f"--user enable --now {unit.name}" in (tmp_path / "calls").read_text()
    assert code.encode() not in unit.read_text() and Home(home).join_file.read_text().strip() == code.encode()
    assert homes.recall(home) == {"name": "Ada", "hours": "22-7"}
    assert shutil.which("systemd-analyze"), "this test needs systemd-analyze; scripts/test installs it"
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (checked.returncode, checked.stderr) == (0, "")
    service.remove(Home(home))
    assert not unit.exists() and f"--user disable --now {unit.name}" in (tmp_path / "calls").read_text()
    with pytest.raises(PulseError, match="no service"):
        service.remove(Home(home))
