import os
import subprocess
import sys
from pathlib import Path

import pytest

from pulse_swarm.errors import PulseError

BENCH = Path(__file__).parents[2] / "scripts" / "bench"


def test_peers_behind_real_nats_link_share_and_fall_back(monkeypatch):
    monkeypatch.syspath_prepend(BENCH)
    monkeypatch.setenv("PATH", os.environ["PATH"])  # the check adds to it
    monkeypatch.setenv("PYTHONPATH", str(BENCH), prepend=os.pathsep)
    import network_lab as lab

    try:
        lab.check()
    except PulseError as error:
        pytest.skip(str(error))
    command, environment = lab.isolated([sys.executable, str(Path(__file__).with_name("behind_nats.py"))])
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "all held" in result.stdout and "Traceback" not in result.stderr, result.stdout + result.stderr
