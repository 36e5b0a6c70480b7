"""Peers that run the real swarm, voter and transfer, and offer given payloads rather than train."""

import asyncio
import random
import secrets
import time
from pathlib import Path

from network_lab import SERVER_IP, Orders

from pulse_swarm.loco import max_contribution_size
from pulse_swarm.net.options import Options
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.node.joining import join
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.invites import Invite
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.presence import Offer
from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.spec import CODEC, Model, Ref, Run, RunSpec, Settings, SignedSpec
from pulse_swarm.storage.catch_up import plans
from pulse_swarm.storage.home import Home

ADDRESS = Address("ip4", SERVER_IP, 4001)
TENSORS = 272


def found(folder: Path, parameters: int, trainers: int, **settings: float) -> JoinCode:
    """Make the bootstrap's home, for a run in which it is the one voter."""
    home, owner = Home(folder), Identity(secrets.token_bytes(32))
    with home.locked():
        voter = home.identity().id
        model = Model(
            name="none", revision=None, files=(), digest=bytes(32), parameters=parameters, tensors=TENSORS
        )
        spec = RunSpec(
            codec=CODEC,
            owner=owner.id,
            model=model,
            settings=Settings(start_trainers=trainers, **settings),
            voters=(voter,),
            verifiers=(),
            max_contribution=max_contribution_size(parameters, TENSORS, "pulse"),
        )
        run = Run.open(SignedSpec.by(owner, spec))
        home.save("spec", run.signed)
    return JoinCode(
        run.id, (ADDRESS.of(voter),), Invite.issue(owner, run.id, secrets.token_bytes(16), "trainer", 0)
    )


async def bootstrap(orders: Orders, code: JoinCode, folder: Path) -> None:
    async with join(code, Home(folder), "bootstrap", Options(listen=(ADDRESS,))) as swarm:
        SparseAverager(swarm).overhear_offers()
        orders.reply(None)
        async for _ in orders:
            pass


def _store(swarm: Swarm, source: Path | int, round: int) -> Ref:
    """A file's bytes or so many random ones, and then the round, so that no peer holds them already."""
    data = (
        random.Random(swarm.identity.id).randbytes(source) if isinstance(source, int) else source.read_bytes()
    )
    return swarm.store.add(lambda file: file.write(data + round.to_bytes(4)))[0]


async def trainer(orders: Orders, code: JoinCode, folder: Path, contribution: Path | int) -> None:
    async with join(code, Home(folder), "trainer") as swarm:
        averager = SparseAverager(swarm)
        averager.overhear_offers()
        await swarm.require_sync()
        swarm.presence.update(state="ready")
        orders.reply(None)
        async for order in orders:
            match order:
                case ("store", round, source):
                    ref = _store(swarm, source or contribution, round)
                    orders.reply(ref.size)
                case ("exchange", round):
                    commit = await averager.agree(Offer(round=round, payload=ref, full=True))
                    gathered = await averager.gather(commit)
                    orders.reply((time.monotonic(), len(gathered)))
                case ("attest", round):
                    version = Version(round=round, digest=ref.id, state=ref.id, base=round - 1, patch=ref)
                    swarm.presence.update(round=round, version=version)
                case "uploaded":
                    orders.reply(swarm.transfer.uploaded[ref] / ref.size)
                case "neighbours":
                    orders.reply(len(swarm.mesh.connected) - 1)
                case "sit out":
                    swarm.presence.update(state="catching up")


async def inference_peer(orders: Orders, code: JoinCode, folder: Path) -> None:
    async with join(code, Home(folder), "inference") as swarm:
        await swarm.require_sync()
        orders.reply(None)
        async for round in orders:
            await swarm.changed.until(lambda: swarm.chain.sealed_round >= round)  # noqa: B023
            await swarm.fetch_plan(plans(swarm.history, swarm.store, round - 1, round), round)
            orders.reply(time.monotonic())


async def sink(orders: Orders) -> None:
    """Takes plain TCP connections, and says when each has ended."""

    async def drain(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.read()
        orders.reply(time.monotonic())
        writer.close()

    async with await asyncio.start_server(drain, SERVER_IP, 4002):
        orders.reply(None)
        async for _ in orders:
            pass


async def source(orders: Orders) -> None:
    async for path in orders:
        _, writer = await asyncio.open_connection(SERVER_IP, 4002)
        writer.write(path.read_bytes())
        writer.close()
        await writer.wait_closed()
