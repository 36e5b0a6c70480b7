"""Real swarms on loopback, several to a test process."""

import asyncio
import random
import secrets
import socket
from contextlib import ExitStack
from dataclasses import replace

from pulse_swarm.net.options import Options
from pulse_swarm.net.transport.router import Router
from pulse_swarm.net.transport.rpc import PROTOCOL
from pulse_swarm.node.duties import start_duties
from pulse_swarm.node.joining import join
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.invites import Invite
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.presence import Offer, Presence, SignedPresence
from pulse_swarm.protocol.records import Amendment, SignedAmendment
from pulse_swarm.protocol.requests import Amend, Chunk, GetChunk, Have, Head
from pulse_swarm.protocol.spec import CODEC, Model, Run, RunSpec, Settings, SignedSpec
from pulse_swarm.storage.home import Home
from pulse_swarm.telemetry.metrics import Metrics
from tests.ports import use_own_ports

CHUNK = 128 * 1024
ANY_PORT = Address("ip4", "127.0.0.1", 0)
DIAL_OUT = Options(listen=())


async def eventually(condition, seconds=60):
    """The limit only ends a test that has failed."""
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def payload(chunks, seed=0):
    return random.Random(seed).randbytes(int(chunks * CHUNK))


def put(swarm, data):
    ref, _ = swarm.store.add(lambda file: file.write(data))
    swarm.store.in_use.append(lambda: [ref])
    return ref


async def fetch(swarm, ref, *donors, **options):
    await swarm.transfer.fetch(ref, [donor.identity.id for donor in donors], **options)
    return swarm.store.path(ref).read_bytes()


async def connect(dialler, listener):
    await dialler.daemon.connect(listener.identity.id, listener.mesh.own_addresses())
    dialler.mesh.note(listener.identity.id)
    async with asyncio.timeout(60):
        while dialler.identity.id not in await listener.daemon.connected():
            await asyncio.sleep(0.01)
    listener.mesh.note(dialler.identity.id)  # which it would see for itself within a second


def invented(net, identity=None, invited=True, **fields):
    """The presence of a peer that has no daemon."""
    identity = identity or Identity(secrets.token_bytes(32))
    shown = net.code.invite.pass_for(net.run.id, identity.id) if invited else None
    presence = Presence(**{"sequence": 1, "role": "inference", "shown": shown} | fields)
    return SignedPresence.by(identity, net.run.id, presence)


class Network:
    """A run whose one voter is its bootstrap."""

    def __init__(self, folder, dithered=False):
        use_own_ports()
        self.folder, self.owner = folder, Identity(secrets.token_bytes(32))
        self._tasks, self._sockets = {}, ExitStack()
        home = Home(folder / "bootstrap")
        with home.locked():
            voter = home.identity().id
            model = Model(name="none", revision=None, files=(), digest=bytes(32), parameters=10**7, tensors=1)
            spec = RunSpec(
                codec=CODEC,
                owner=self.owner.id,
                model=model,
                settings=Settings(slack_seconds=0.0, **({"exchange": "dither"} if dithered else {})),
                voters=(voter,),
                verifiers=(voter,) if dithered else (),
                max_contribution=10**7,
            )
            self.run = Run.open(SignedSpec.by(self.owner, spec))
            home.save("spec", self.run.signed)
        self.code = JoinCode(self.run.id, (ANY_PORT.of(voter),), None)
        self.code = self.invite("trainer", 0)

    def invite(self, grant, uses):
        return replace(
            self.code, invite=Invite.issue(self.owner, self.run.id, secrets.token_bytes(16), grant, uses)
        )

    def dead_address(self, silent=False):
        """A port of ours that refuses connections, or takes them and says nothing."""
        held = self._sockets.enter_context(socket.socket())
        held.bind(("127.0.0.1", 0))
        if silent:
            held.listen()
        return Address("ip4", *held.getsockname())

    async def start_bootstrap(self):
        self.bootstrap = await self.add("bootstrap", name="bootstrap")
        start_duties(self.bootstrap, Metrics())
        address = self.bootstrap.mesh.own_addresses()[0].of(self.bootstrap.identity.id)
        self.code = replace(self.code, addresses=(address,))

    async def add(self, role="inference", options=None, code=None, name=None):
        joined = asyncio.get_running_loop().create_future()

        async def stay():
            home = Home(self.folder / (name or secrets.token_hex(4)))
            async with join(code or self.code, home, role, options) as swarm:
                joined.set_result(swarm)
                await asyncio.Event().wait()

        task = asyncio.create_task(stay())
        await asyncio.wait([task, joined], return_when=asyncio.FIRST_COMPLETED)
        if not joined.done():
            task.result()
        self._tasks[joined.result()] = task
        return joined.result()

    async def several(self, count, *args):
        return await asyncio.gather(*(self.add(*args) for _ in range(count)))

    async def donor(self, *listeners):
        """A peer that only dials out, and whose answers pass through its `on_have` and `on_chunk` hooks."""
        swarm = await self.add(None)
        swarm.served, swarm.on_have, swarm.on_chunk = [], None, None
        router = Router(swarm.chain, swarm.client.traffic)

        async def answer_have(peer, request):
            reply = await swarm.transfer.answer_have(peer, request)
            return swarm.on_have(reply) if swarm.on_have else reply

        async def answer_chunk(peer, request):
            reply = await swarm.transfer.answer_chunk(peer, request)
            reply = await swarm.on_chunk(swarm, reply) if swarm.on_chunk else reply
            if isinstance(reply, Chunk):
                swarm.served.append(request.index)
            return reply

        router.route(Have, answer_have)
        router.route(GetChunk, answer_chunk)
        await swarm.daemon.handle(PROTOCOL, router.serve)
        for listener in (self.bootstrap, *listeners):
            await connect(swarm, listener)
        return swarm

    async def close_round(self, trainer):
        round = self.bootstrap.chain.round + 1
        trainer.presence.update(offer=Offer(round=round, payload=put(trainer, b"%d" % round), full=True))
        await eventually(lambda: self.bootstrap.chain.round == trainer.chain.round == round)

    async def amend(self, sender, **changes):
        number = self.bootstrap.chain.amendments + 1
        signed = SignedAmendment.by(self.owner, self.run.id, Amendment(number=number, **changes))
        await sender.client.call(self.bootstrap.identity.id, Amend(amendment=signed), Head)
        await eventually(lambda: self.bootstrap.chain.amendments == number)

    async def revoke(self, key, trainer):
        await self.amend(trainer, revoke=key)

    async def name_bootstraps(self, sender, *swarms):
        await eventually(lambda: self.bootstrap.identity.id in sender.mesh.connected)
        await self.amend(sender, bootstraps=tuple(swarm.identity.id for swarm in swarms))

    def peers(self):
        return set(self._tasks)

    async def remove(self, *swarms):
        tasks = [self._tasks.pop(swarm) for swarm in swarms]
        for task in tasks:
            task.cancel()
        for outcome in await asyncio.gather(*tasks, return_exceptions=True):
            if not isinstance(outcome, asyncio.CancelledError):
                raise outcome

    async def close(self):
        with self._sockets:
            await self.remove(*self._tasks)
