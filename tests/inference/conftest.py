import pytest

from pulse_peers.inference.engine import Engine
from tests.inference.serving import make_rounds
from tests.tiny import make_tiny_model


@pytest.fixture(scope="session")
def random_model(tmp_path_factory):
    return make_tiny_model(tmp_path_factory.mktemp("random-model"), primed=False)


@pytest.fixture(scope="session")
def rounds(random_model, tmp_path_factory):
    return make_rounds(random_model, tmp_path_factory.mktemp("patches"), 50)


@pytest.fixture
def make_engine(random_model, rounds):
    engines = []

    def make(limits=None):
        engines.append(Engine(random_model, rounds[0].weights, "cpu", 0, rounds[0].digest, limits))
        return engines[-1]

    yield make
    for engine in engines:
        engine.close()
