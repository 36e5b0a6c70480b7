"""Installing a trainer as a systemd user service, and removing it."""

import os
import subprocess
import sys
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import platformdirs
import psutil
from blake3 import blake3

from pulse_peers.client.exits import AS_SERVICE, NEEDS_A_PERSON
from pulse_peers.client.homes import remember
from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.storage.home import PRIVATE, Home

_UNIT = """\
[Unit]
Description=pulse-swarm trainer
StartLimitIntervalSec=1h
StartLimitBurst=5

[Service]
ExecStart={command}
Environment={environment}
Restart=on-failure
RestartSec=60
RestartPreventExitStatus={status}
# The trainer finishes its step and saves its work, and then stops its own daemon.
KillMode=mixed
TimeoutStopSec=10min
Nice=10

[Install]
WantedBy=default.target
"""
_PASSED_ON = ("PATH", "HF_HOME", "HF_HUB_CACHE", "HF_ENDPOINT", "CUDA_VISIBLE_DEVICES")


def unit_path(home: Path) -> Path:
    name = blake3(os.fsencode(home.resolve())).hexdigest(4)
    return platformdirs.user_config_path("systemd") / "user" / f"pulse-swarm-{name}.service"


def _quoted(word: str) -> str:
    escaped = word.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n").replace("%", "%%")
    return f'"{escaped}"'


def _program() -> list[str]:
    """Under uvx this installation lies in a cache that may be cleared, so the service goes through uv too."""
    parent = psutil.Process().parent()
    words = parent.cmdline() if parent and "UV" in os.environ else []
    for place, pair in enumerate(pairwise(words)):
        if parent and pair == ("pulse-swarm", "train") and Path(words[0]).name in ("uv", "uvx"):
            return [parent.exe(), *words[1 : place + 1]]
    return [sys.executable, "-m", "pulse_peers"]


def _systemctl(*arguments: str) -> None:
    try:
        subprocess.run(["systemctl", "--user", *arguments], capture_output=True, text=True, check=True)
    except FileNotFoundError:
        raise PulseError(
            "this machine has no systemd; run `pulse-swarm train --wait` in another way"
        ) from None
    except subprocess.CalledProcessError as error:
        raise PulseError(
            f"`systemctl --user {arguments[0]}` failed: {' '.join(error.stderr.split())}"
        ) from None


def install(config: PeerConfig, options: Mapping[str, Any]) -> str:
    """The home has the join code and the options, so the unit, which others may read, has no secret."""
    assert config.home
    home = Home(config.home)
    path, command = unit_path(home.path), [*_program(), "train", "--home", str(home.path.resolve()), "--wait"]
    variables = {AS_SERVICE: "1"} | {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    text = _UNIT.format(
        command=" ".join(_quoted(word.replace("$", "$$")) for word in command),
        environment=" ".join(_quoted(f"{name}={value}") for name, value in variables.items()),
        status=NEEDS_A_PERSON,
    )
    _systemctl("show-environment")  # which fails where there is no user manager
    with home.locked():
        home.run(config.code.run)  # which refuses the home of another run
        write_atomically(home.join_file, f"{config.code.encode()}\n".encode(), PRIVATE)
        remember(home, options)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, os.fsencode(text))
    _systemctl("daemon-reload")
    _systemctl("enable", "--now", path.name)
    return (
        f"The trainer runs as {path.name}, and starts whenever you log in.\n"
        f"Watch it:                journalctl --user --follow --unit {path.stem}\n"
        "Keep it on after logout: loginctl enable-linger\n"
        "Remove it:               pulse-swarm remove-service"
    )


def remove(home: Home) -> str:
    if not (path := unit_path(home.path)).exists():
        raise PulseError(f"no service is installed for {home.path}")
    _systemctl("disable", "--now", path.name)
    path.unlink()
    _systemctl("daemon-reload")
    return f"The service is removed. Its identity and saved work stay in {home.path}."
