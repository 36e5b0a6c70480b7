import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "chaos"


def test_one_fault_of_each_kind():
    command = [SCRIPT, "--rounds", "15", "--faults", "8", "--longest", "2.5", "--untimed"]
    result = subprocess.run(command, capture_output=True, text=True)
    if "this needs the ip command" in result.stderr:
        pytest.skip("network namespaces are not available")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "8 faults" in result.stdout
