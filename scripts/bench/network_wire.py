"""Delay and loss for kernels without netem: every host's link is a TUN device, and a loop carries the packets."""

import fcntl
import multiprocessing
import os
import random
import select
import socket
import struct
import time
from collections import deque
from contextlib import suppress

from pulse_swarm.errors import PulseError

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
_DESTINATION = slice(16, 20)  # in an IPv4 header
TICK_SECONDS = 0.004


class Wire:
    def __init__(self, delay: float, loss: float) -> None:
        self._delay, self._loss = delay, loss
        self._devices: dict[bytes, int] = {}
        self._process = multiprocessing.get_context("fork").Process(target=self._carry, daemon=True)

    def plug(self, name: str, address: str) -> None:
        """Make the device `name`, at which packets for `address` come out."""
        try:
            device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        except OSError as error:
            raise PulseError(f"delay needs /dev/net/tun: {error.strerror}") from None
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN | _IFF_NO_PI))
        self._devices[socket.inet_aton(address)] = device

    def start(self) -> None:
        self._process.start()

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        for device in self._devices.values():
            os.close(device)

    def _carry(self) -> None:
        poll, chance = select.epoll(), random.Random(0).random
        for device in self._devices.values():
            poll.register(device, select.EPOLLIN)
        under_way: deque[tuple[float, int, bytes]] = deque()
        while True:
            # Batches cost far less CPU. A packet waits half a tick to be read, and half to be written.
            time.sleep(TICK_SECONDS)
            ready = poll.poll(0 if under_way else None)
            now = time.monotonic()
            for device, _ in ready:
                with suppress(BlockingIOError):
                    while packet := os.read(device, 2048):
                        if (to := self._devices.get(packet[_DESTINATION])) and chance() >= self._loss:
                            under_way.append((now + self._delay - TICK_SECONDS, to, packet))
            while under_way and under_way[0][0] <= now:
                os.write(*under_way.popleft()[1:])
