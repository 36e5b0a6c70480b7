"""Each test worker's peers draw from ports of their own, or one could take a restarting bootstrap's."""

import os
import random
import socket
from contextlib import suppress

from pulse_swarm.node import joining

_ALL = joining.PORTS


def _own_ports():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    return _ALL[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]


def use_own_ports():
    joining.PORTS = _own_ports()


def free_port():
    for port in random.SystemRandom().sample(_own_ports(), 200):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")
