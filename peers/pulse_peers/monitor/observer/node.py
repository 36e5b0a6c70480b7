"""A libp2p host that only dials: GossipSub for new records, and a request stream for the spec and any gap."""

import logging
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio
from libp2p import new_host
from libp2p.crypto.ed25519 import create_new_key_pair
from libp2p.custom_types import TProtocol
from libp2p.exceptions import BaseLibp2pError
from libp2p.io.utils import read_exactly
from libp2p.network.swarm import Swarm
from libp2p.peer.id import ID
from libp2p.peer.peerinfo import PeerInfo
from libp2p.pubsub.gossipsub import GossipSub
from libp2p.pubsub.pubsub import Pubsub
from libp2p.tools.anyio_service import background_trio_service
from multiaddr import Multiaddr  # type: ignore[import-untyped]

from pulse_peers.monitor.observer.reader import RecordChecker
from pulse_swarm.concurrency import Notice
from pulse_swarm.errors import PulseError
from pulse_swarm.net.limits import GOSSIP_PER_SECOND, MAX_REPLY_BYTES, MAX_REQUEST_BYTES
from pulse_swarm.net.transport.rpc import PROTOCOL, PeerFailure, Refused, printable
from pulse_swarm.node.process import start_logging
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.identity import Identity, multihash
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.records import Certificate, Seal
from pulse_swarm.protocol.requests import PROTOCOL_NUMBER, GetLog, Hello, LogPage, Refusal, Welcome
from pulse_swarm.protocol.spec import Run, topic
from pulse_swarm.protocol.wire import BadMessage, M, Message, decode

CALL_SECONDS = 15.0
POLL_SECONDS = 10.0  # gossip can be lost, and a server that has restarted has to be dialled again
LAST_SEAL_SECONDS = 30.0
say = partial(print, flush=True)


class Observer:
    def __init__(self, code: JoinCode) -> None:
        seed = secrets.token_bytes(32)
        self._code = code
        self._host = new_host(create_new_key_pair(seed), enable_mDNS=False, enable_upnp=False)
        shown = code.invite.pass_for(code.run, Identity(seed).id) if code.invite else None
        self._hello = Hello(protocol=PROTOCOL_NUMBER, run=code.run, shown=shown, need=None, spec=True)
        self._addresses = list(code.addresses)
        self._gap = trio.Event()
        self._silence = Notice("a bootstrap answers again")

    @asynccontextmanager
    async def _subscribed(self) -> AsyncIterator[Any]:
        router = GossipSub(
            [TProtocol("/meshsub/1.1.0")],
            degree=6,
            degree_low=4,
            degree_high=12,
            heartbeat_interval=1,  # the Go daemon's; py-libp2p's own would take two minutes to join the mesh
            max_messages_per_topic_per_second=GOSSIP_PER_SECOND,
        )
        pubsub = Pubsub(self._host, router)
        async with self._host.run([]), background_trio_service(pubsub), background_trio_service(router):
            await pubsub.wait_until_ready()
            yield await pubsub.subscribe(topic(self._code.run, "log"))

    async def run(self) -> None:
        async with self._subscribed() as subscription, trio.open_nursery() as nursery:
            reader = RecordChecker(await self._greet(), say)
            chain = reader.chain
            say(f"run {chain.run.id.hex()[:12]}, {printable(chain.run.spec.model.name)}")
            nursery.start_soon(self._overhear, subscription, reader)
            nursery.start_soon(self._poll, reader)
            while not chain.ended:
                await trio.sleep(0.2)
            with trio.move_on_after(LAST_SEAL_SECONDS):
                while not chain.seal:
                    await trio.sleep(0.2)
            nursery.cancel_scope.cancel()
        say(f"the run has ended at round {chain.round}")

    async def _overhear(self, subscription: Any, reader: RecordChecker) -> None:
        while True:
            data = (await subscription.get()).data
            with suppress(BadMessage):  # anyone can publish, so a forgery is no news
                record = decode(data[:MAX_REQUEST_BYTES], Certificate, Seal)
                assert isinstance(record, Certificate | Seal)
                reader.take(record, "gossip")
                if reader.is_behind(record):
                    self._gap.set()

    async def _poll(self, reader: RecordChecker) -> None:
        while True:
            self._gap = trio.Event()
            try:
                await self._greet()
                await self._catch_up(reader)
                self._silence.set(None)
            except PeerFailure as error:
                self._silence.set(str(error))
            await trio.sleep(1)
            with trio.move_on_after(0 if self._silence.text else POLL_SECONDS):
                await self._gap.wait()

    async def _catch_up(self, reader: RecordChecker) -> None:
        while True:
            before = reader.chain.round
            page = await self._call(self._addresses[0], GetLog(after=before), LogPage)
            try:
                for certificate in page.certificates:
                    reader.take(certificate, "the log")
                if page.seal:
                    reader.take(page.seal, "the log")
            except BadMessage as error:
                self._addresses.append(self._addresses.pop(0))
                raise PeerFailure(f"ignoring the log of a bootstrap: {error}") from None
            if not page.more or reader.chain.round == before:
                return

    async def _greet(self) -> Run:
        """Leaves the address that has answered first in the list."""
        for _ in self._addresses:
            try:
                if spec := (await self._call(self._addresses[0], self._hello, Welcome)).spec:
                    return Run.open(spec, self._code.run)
            except PeerFailure as error:
                if isinstance(error, Refused) and error.code in ("protocol", "malformed"):
                    raise PulseError(f"the bootstrap refuses us: {error}") from None
                if isinstance(error, Refused) and error.code == "denied":
                    raise PulseError(f"{error}; ask the organiser for a new join code") from None
            self._addresses.append(self._addresses.pop(0))
        where = ", ".join(str(address.of(None)) for address in self._code.addresses)
        raise PeerFailure(f"no bootstrap answers at {where}; `pulse-swarm doctor` tells why")

    async def _call(self, address: Address, request: Message, reply: type[M]) -> M:
        assert address.peer
        peer, data = ID(multihash(address.peer)), request.encode()
        network = self._host.get_network()
        assert isinstance(network, Swarm)
        network.unblock_peer(peer)  # after a failed dial it would be shunned for a minute
        try:
            with trio.fail_after(CALL_SECONDS):
                await self._host.connect(PeerInfo(peer, [Multiaddr(str(address.of(None)))]))
                stream = await self._host.new_stream(peer, [TProtocol(PROTOCOL)])
                try:
                    await stream.write(len(data).to_bytes(4) + data)
                    size = int.from_bytes(await read_exactly(stream, 4))
                    if size > MAX_REPLY_BYTES:
                        raise BadMessage("the reply is too long")
                    body = bytearray()
                    while len(body) < size:  # read_exactly gives up after a hundred reads
                        body += await read_exactly(stream, min(4096, size - len(body)))
                finally:
                    await stream.close()
            answer: Message = decode(bytes(body), reply, Refusal)
        except (BaseLibp2pError, BadMessage, OSError, trio.TooSlowError) as error:
            raise PeerFailure("a bootstrap has stopped answering") from error
        if isinstance(answer, Refusal):
            raise Refused(answer)
        assert isinstance(answer, reply)
        return answer


def observe(code: JoinCode) -> None:
    start_logging()
    logging.getLogger("libp2p").setLevel(logging.CRITICAL)  # it logs each failed dial
    try:
        trio.run(Observer(code).run)
    except (BaseExceptionGroup, KeyboardInterrupt) as raised:
        error: BaseException = raised
        while isinstance(error, BaseExceptionGroup):  # one layer for each of trio's nurseries
            error = error.exceptions[0]
        if not isinstance(error, KeyboardInterrupt):
            raise error from None
