"""A daemon costs over half a second of CPU to start, so the tests of a module share what peers they can."""

import logging

import pytest
import pytest_asyncio

from tests.net.swarms import Network


@pytest.fixture(autouse=True)
def no_errors_logged(caplog):
    yield
    assert not [
        record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR
    ]


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_net(tmp_path_factory):
    network = Network(tmp_path_factory.mktemp("run"))
    await network.start_bootstrap()
    yield network
    await network.close()


@pytest_asyncio.fixture(loop_scope="module")
async def net(shared_net):
    """The module's run. Peers that the test adds leave when it ends."""
    before = shared_net.peers()
    yield shared_net
    await shared_net.remove(*(shared_net.peers() - before - {shared_net.bootstrap}))
