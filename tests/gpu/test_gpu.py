"""The simulated GPU has to be there before torch is imported, so the cases get a process of their own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(900)
def test_the_cuda_path_on_a_gpu_or_the_simulated_one():
    real = torch.cuda.is_available()
    if torch.version.cuda and not real:
        pytest.skip("there is no GPU, and the simulated one needs a CPU build of torch: set TORCH_BUILD=cpu")
    cases = sorted(ROOT.glob("tests/gpu/cases/*.py"))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "tests.gpu.plugin", "-p", "no:cacheprovider", *cases],
        cwd=ROOT,
        env={**os.environ, "REAL_GPU": str(int(real)), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
