"""Keeping a join code in a member's home that leads to the run as it is now, so that no server has to stay up."""

import asyncio
from contextlib import suppress
from dataclasses import replace

from pulse_swarm.disk import write_atomically
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.protocol.joincode import MAX_ADDRESSES, JoinCode
from pulse_swarm.storage.home import PRIVATE

PERIOD_SECONDS = 2.0


async def keep_join_file(swarm: Messaging, code: JoinCode) -> None:
    """It has the invite that this peer joined with, its own address if others can dial that, and the servers'."""
    written = None
    while True:
        mesh, me = swarm.mesh, swarm.identity.id
        own = [address.of(me) for address in mesh.own_addresses()] if swarm.presence.current.reachable else []
        addresses = tuple(dict.fromkeys([*own[:2], *mesh.entry_addresses(), *code.addresses]))
        if (text := replace(code, addresses=addresses[:MAX_ADDRESSES]).encode()) != written:
            with suppress(OSError):
                write_atomically(swarm.home.join_file, f"{text}\n".encode(), PRIVATE)
                written = text
        await asyncio.sleep(PERIOD_SECONDS)
