"""Runs tests/gpu/cases on the simulated GPU, or on the real one if REAL_GPU=1:

pytest -p tests.gpu.plugin tests/gpu/cases/sampling.py
"""

import os

import pytest

from tests.swarm import harness

REAL = os.environ.get("REAL_GPU") == "1"
if not REAL:
    from tests.gpu.simulated import driver

    driver.install()
    harness.PRELOAD[:0] = ["tests.gpu.simulated.driver", "torch._dynamo", "triton.runtime.interpreter"]


@pytest.fixture
def card():
    """The simulated GPU's counts and memory."""
    if REAL:
        pytest.skip("only the simulated GPU keeps counts")
    return driver.card


@pytest.fixture
def with_gpu():
    """The `prepare` of a peer that is to see the GPU."""
    return [] if REAL else [driver.install, driver.skip_triton]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import make_tiny_model

    return make_tiny_model(tmp_path_factory.mktemp("model"))
