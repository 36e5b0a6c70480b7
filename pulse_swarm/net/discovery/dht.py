"""Presences in Hivemind's DHT, under the run id with each peer as a subkey. They are only hints."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from hivemind.dht.node import DHTNode
from hivemind.dht.protocol import DHTProtocol
from hivemind.dht.routing import DHTID
from hivemind.dht.validation import RecordValidatorBase
from hivemind.p2p import P2PDaemonError, PeerID
from hivemind.p2p.p2p_daemon_bindings.utils import ControlFailure
from hivemind.proto.dht_pb2 import NodeInfo

from pulse_swarm.concurrency import keeping_cancellation
from pulse_swarm.net.discovery.roster import FRESH_SECONDS, Members
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.protocol.identity import multihash
from pulse_swarm.protocol.presence import SignedPresence
from pulse_swarm.protocol.wire import BadMessage, decode, pack, unpack

MAX_RECORD_BYTES = 8192
REPLICAS = 5
# A reading holds every peer's presence, so at a fixed period the nodes' traffic would grow with the square
# of the run's size.
READ_BYTES_PER_SECOND = 4000

# Hivemind answers requests before it has set this, and one that comes in between would raise. An empty one only
# keeps the node out of the asker's routing table until the next request.
DHTProtocol.node_info = NodeInfo()


def _parse(value: object) -> SignedPresence | None:
    with suppress(BadMessage):
        if isinstance(value, bytes) and len(value) <= MAX_RECORD_BYTES:
            return decode(value, SignedPresence)
    return None


class _PresencesOnly(RecordValidatorBase):  # type: ignore[misc]
    """Without it, anyone could fill a node's memory, or replace the whole dictionary with one value."""

    def __init__(self, run: bytes, roster: Members, stores: bool) -> None:
        self._key, self._roster, self._stores = DHTID.generate(source=run).to_bytes(), roster, stores

    def validate(self, record: Any) -> bool:
        with suppress(BadMessage):
            signed = _parse(unpack(record.value))
            if signed is None or record.key != self._key or unpack(record.subkey) != signed.signer:
                return False
            # Hivemind drops a whole reading for one bad record, and a mere reader's log may be behind.
            # Its roster checks each presence.
            return not self._stores or (
                record.expiration_time < time.time() + 4 * FRESH_SECONDS and not self._roster.refusal(signed)
            )
        return False


class Dht:
    """Runs in this process on the peer's one daemon; `hivemind.DHT` would fork a child that outlives it.
    Only peers that are meant to be reachable are nodes, so volunteers who vanish slow no look-up."""

    def __init__(self, daemon: Daemon, peer: bytes, run: bytes, roster: Members) -> None:
        self._daemon, self._peer, self._run, self._roster = daemon, peer, run, roster
        self._node: Any = None
        self._found: list[SignedPresence] = []
        self._read_again = 0.0

    async def exchange(
        self, own: SignedPresence, nodes: Iterable[bytes], offset: float
    ) -> list[SignedPresence]:
        """Post our presence and read everyone's. `offset` is how far the nodes' clocks are ahead of ours."""
        with keeping_cancellation(), suppress(OSError, EOFError, P2PDaemonError, ControlFailure):
            async with asyncio.timeout(10):
                node = await self._current_node()
                peers = [PeerID(multihash(peer)) for peer in nodes]
                unknown = [peer for peer in peers if peer not in node.protocol.routing_table]
                await asyncio.gather(*map(node.protocol.call_ping, unknown))
                await asyncio.sleep(0)  # the routing table is updated by a task
                await self._post(node, own, time.time() + offset + FRESH_SECONDS)
                if self._daemon.server or time.monotonic() >= self._read_again:
                    await self._read(node)
                return self._found
        return []

    async def _post(self, node: Any, own: SignedPresence, expiry: float) -> None:
        if self._daemon.server:
            # A search that is cancelled leaves tasks that wait for ever. Left alone, it ends by its own timeouts.
            await asyncio.shield(node.store(self._run, own.encode(), expiry, subkey=self._peer))
            return
        # `store` starts with a look-up, which brings the whole dictionary from every node.
        key, value = DHTID.generate(source=self._run), pack(own.encode())
        nearest = node.protocol.routing_table.get_nearest_neighbors(key, REPLICAS)
        await asyncio.gather(
            *(node.protocol.call_store(peer, [key], [value], expiry, [self._peer]) for _, peer in nearest)
        )

    async def _read(self, node: Any) -> None:
        found = await node.get(self._run, latest=True)
        values = (
            [item.value for item in found.value.values()] if found and isinstance(found.value, dict) else []
        )
        self._found = [signed for value in values if (signed := _parse(value))]
        self._read_again = time.monotonic() + min(
            4 * FRESH_SECONDS, sum(map(len, values)) / READ_BYTES_PER_SECOND
        )

    async def _current_node(self) -> Any:
        p2p = self._daemon.node
        if p2p is None:
            raise P2PDaemonError("the daemon is being started again")
        if self._node is None or self._node.p2p is not p2p:
            self._node = await DHTNode.create(
                p2p=p2p,
                num_replicas=REPLICAS,
                node_id=DHTID.generate(source=self._peer),
                client_mode=not self._daemon.server,
                record_validator=_PresencesOnly(self._run, self._roster, self._daemon.server),
                cache_locally=False,
                cache_on_store=False,
                cache_nearest=0,
                cache_refresh_before_expiry=0,
                blacklist_time=0,
            )
        return self._node
