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
def with_triton():
    """The `prepare` of a process that is to see the GPU, and run Triton's kernels there."""
    return [] if REAL else [driver.install]


@pytest.fixture
def with_gpu(with_triton):
    """The same without their interpreter, which is slow."""
    return [] if REAL else [*with_triton, driver.skip_triton]


@pytest.fixture
def cluster(tmp_path, tiny_model):
    with harness.Cluster(tmp_path, tiny_model) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import make_tiny_model

    return make_tiny_model(tmp_path_factory.mktemp("model"))
