"""Peers that do as they are told, on the real swarm. They import no model, and their payloads are random bytes."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from network_lab import Driver, Orders, ask

from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.node.joining import join
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.presence import Offer, Role
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage.catch_up import plans
from pulse_swarm.storage.home import Home

PATIENCE_SECONDS = 120


def _store(swarm: Swarm, size: int, seed: object) -> Ref:
    ref = swarm.store.add(lambda file: file.write(random.Random(str(seed)).randbytes(size)))[0]
    swarm.store.in_use.append(lambda: [ref])
    return ref


def _links(swarm: Swarm) -> dict[str, Any]:
    location = swarm.linker.location
    return {
        "id": swarm.identity.id,
        "links": swarm.mesh.neighbours(),
        "nat": location and location.nat,
        "made": swarm.linker.dialled[True],
        "failed": swarm.linker.dialled[False],
        "direct_bytes": swarm.mesh.received[False],
        "bootstrap_bytes": swarm.mesh.received[True],
    }


async def obey(swarm: Swarm, order: object) -> object:
    match order:
        case "links":
            return _links(swarm)
        case ("store", int(size), seed):
            return _store(swarm, size, seed)
        case ("close", int(round)):
            swarm.presence.update(offer=Offer(round=round, payload=_store(swarm, 100, round), full=True))
            return await swarm.changed.until(lambda: swarm.chain.round >= round)
        case ("attest", int(round), Ref() as patch):
            version = Version(round=round, digest=patch.id, state=patch.id, base=round - 1, patch=patch)
            return swarm.presence.update(round=round, version=version)
        case ("follow", int(round)):
            await swarm.changed.until(lambda: swarm.chain.sealed_round >= round)
            heard = time.monotonic()
            await swarm.fetch_plan(plans(swarm.history, swarm.store, round - 1, round), round)
            swarm.presence.update(round=round)
            return heard, time.monotonic()
        case (step, *arguments) if callable(step):
            return await step(swarm, *arguments)
    raise PulseError(f"no such order: {order}")


async def member(orders: Orders, code: JoinCode, folder: Path, role: Role | None, options: Options) -> None:
    async with join(code, Home(folder), role, options) as swarm:
        if role != "bootstrap":
            await swarm.require_sync()
        swarm.presence.update(state="ready")
        orders.reply(None)
        async for order in orders:
            async with asyncio.timeout(PATIENCE_SECONDS):
                orders.reply(await obey(swarm, order))


def await_links(
    drivers: Sequence[Driver], enough: Callable[[list[dict[str, Any]]], object]
) -> list[dict[str, Any]]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not enough(found := ask(drivers, "links")):
        if time.monotonic() > deadline:
            raise PulseError(f"links are still missing: {[(one['nat'], len(one['links'])) for one in found]}")
        time.sleep(0.5)
    return found
