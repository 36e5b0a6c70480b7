import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """More threads only slow tiny tensors, a hundredfold on a busy machine. Tests of threading set their own."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def primed_model(tmp_path_factory):
    from tests.tiny import make_tiny_model

    return make_tiny_model(tmp_path_factory.mktemp("primed-model"))


def pytest_collection_modifyitems(items):
    """Whole swarms take longest, so they go first, and no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.parent.name != "swarm")
