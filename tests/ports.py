"""Each test worker's peers draw from ports of their own, or one could take a restarting bootstrap's."""

import os

from pulse_swarm.node import joining

_ALL = joining.PORTS


def use_own_ports():
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    joining.PORTS = _ALL[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]
