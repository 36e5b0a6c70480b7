import atexit
import gc
import os

import pytest

# Hundreds of libp2p daemons start, and most live for seconds. This spares each the collector and idle threads.
os.environ |= {"GOGC": "off", "GOMEMLIMIT": "128MiB", "GOMAXPROCS": "1"}
LONGEST_FIRST = ["gpu", "swarm", "released", "net", "kernels", "protocol"]


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """More threads only slow tiny tensors, a hundredfold on a busy machine. Tests of threading set their own."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def primed_model(tmp_path_factory):
    from tests.tiny import make_tiny_model

    return make_tiny_model(tmp_path_factory.mktemp("primed-model"))


def pytest_collection_modifyitems(items):
    """The folders with the longest tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: [*LONGEST_FIRST, item.path.parent.name].index(item.path.parent.name))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting tests imports millions of objects, which the garbage collector would walk through again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Triton reports what is not freed at exit
