"""A stop that comes in the same turn of the event loop as the end of a wait."""

import asyncio
import subprocess
import sys
import threading
import time

import pytest

from pulse_swarm.concurrency import Signal
from pulse_swarm.integrations.background import Background

PEER = """
import asyncio, os, signal, sys, time
from pulse_swarm.concurrency import Signal
from pulse_swarm.node.process import run

def interrupt():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.05)

async def main():
    asyncio.get_running_loop().call_soon(interrupt)
    try:
        await Signal().wait(0.01)
        await asyncio.sleep(30)
    finally:
        if sys.argv[1] == "2":
            interrupt()
            await asyncio.sleep(30)
        print("left cleanly")

run(main())
"""


@pytest.mark.parametrize(("signals", "outcome"), [("1", (0, "left cleanly\n")), ("2", (130, ""))])
def test_only_a_second_signal_ends_a_peer_at_once(signals, outcome):
    done = subprocess.run([sys.executable, "-c", PEER, signals], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == outcome, done.stderr


def test_a_peer_in_a_thread_does_not_miss_its_stop():
    due, ran_on = threading.Event(), []

    def let_the_stop_in():
        due.set()
        time.sleep(0.2)

    async def main():
        loop = asyncio.get_running_loop()
        loop.call_soon(time.sleep, 0.1)  # past both timers
        loop.call_later(0.02, let_the_stop_in)
        await Signal().wait(0.04)
        await asyncio.sleep(10)
        ran_on.append(True)

    peer = Background(main)
    peer.start(lambda: True)
    due.wait()
    peer.stop()
    assert peer.done and not ran_on
