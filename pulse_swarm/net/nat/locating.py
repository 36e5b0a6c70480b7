"""Finding out, with a bootstrap's reflector, what a peer's NAT allows."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pulse_swarm.net.transport.daemon import START_SECONDS, Daemon
from pulse_swarm.net.transport.interfaces import interfaces
from pulse_swarm.net.transport.rpc import Client, PeerFailure, Refused
from pulse_swarm.protocol import nat
from pulse_swarm.protocol.addresses import Address

COMPARE_SECONDS = 2
_KINDS: dict[nat.Nat, str] = {
    "firewall": "this machine has a public address",
    "stable": "this NAT keeps one port for all destinations",
    "random": "this NAT picks a new port for each destination",
    "unknown": "this NAT changes ports, perhaps for each destination",
    "blocked": "UDP over IPv4 does not get through to the bootstrap",
}


@dataclass(frozen=True)
class Location:
    reflectors: frozenset[bytes]  # those that see the peer
    nat: nat.Nat
    ipv6: bool  # whether UDP gets through over IPv6, where there is no NAT to be in the way

    @property
    def allows_links(self) -> bool:
        return self.ipv6 or self.nat in ("firewall", "stable")

    def describe(self) -> str:
        if self.nat in ("firewall", "stable"):
            meaning = "so direct links to other peers work" + ", over IPv6 too" * self.ipv6
        elif self.ipv6:
            meaning = "but direct links work over IPv6"
        elif self.nat == "unknown":
            meaning = "so direct links may fail; payloads then go by way of the bootstrap"
        else:
            meaning = "so payloads go by way of the bootstrap and of peers with an open port"
        return f"{_KINDS[self.nat]}, {meaning}"


def own_lans(port: int) -> tuple[nat.Lan, ...]:
    return tuple(
        nat.Lan(endpoint=nat.Endpoint(host=str(own.ip), port=port), prefix=own.network.prefixlen)
        for own in interfaces()
        if own.version == 4 and own.ip.is_private and not own.ip.is_loopback and own.network.prefixlen >= 8
    )[: nat.MAX_LANS]


def _of_version(addresses: Sequence[Address], version: str) -> list[Address]:
    return [
        replace(address, family=f"dns{version}") if address.family == "dns" else address
        for address in addresses
        if address.family == "dns" or address.family.endswith(version)
    ]


async def _show(
    daemon: Daemon, client: Client, server: bytes, addresses: Sequence[Address], family: nat.Family
) -> tuple[nat.FoundReflector, nat.Endpoint] | None:
    """None if UDP does not get through."""
    if not addresses or not any(
        f"ip{own.version}" == family for own in interfaces() if not own.ip.is_loopback
    ):
        return None
    reflector = await client.call(
        server, nat.FindReflector(family=family), nat.FoundReflector, 2 * START_SECONDS
    )
    with suppress(PeerFailure):
        await daemon.disconnect(reflector.peer)
        await daemon.dial_udp(reflector.peer, addresses)
        return reflector, (await client.call(server, nat.Locate(family=family), nat.Located)).endpoint
    return None


async def locate(daemon: Daemon, client: Client, server: bytes, addresses: Sequence[Address]) -> Location:
    """The daemon stays connected to the reflectors, which keeps the NAT from forgetting what they saw.

    Raises PeerFailure if the bootstrap offers none.
    """
    over4, over6 = _of_version(addresses, "4"), _of_version(addresses, "6")
    seen4 = await _show(daemon, client, server, over4, "ip4")
    try:
        seen6 = await _show(daemon, client, server, over6, "ip6")
    except Refused as refusal:
        if not seen4 or refusal.code != "missing":
            raise
        seen6 = None
    kind = await _classify(daemon, client, server, over4, *seen4) if seen4 else "blocked"
    return Location(frozenset(seen[0].peer for seen in (seen4, seen6) if seen), kind, seen6 is not None)


async def _classify(
    daemon: Daemon,
    client: Client,
    server: bytes,
    addresses: Sequence[Address],
    reflector: nat.FoundReflector,
    seen: nat.Endpoint,
) -> nat.Nat:
    if any(str(own.ip) == seen.host for own in interfaces()):
        return "firewall"
    if seen.port == daemon.udp[0].port:
        return "stable"
    second = [replace(address, port=reflector.second_port or 0) for address in addresses]
    same = await _compare(daemon, client, server, second) if reflector.second_port else None
    return "unknown" if same is None else "stable" if same else "random"


async def _compare(daemon: Daemon, client: Client, server: bytes, second: Sequence[Address]) -> bool | None:
    """Only the daemon can send from its port, so it dials a peer that does not exist."""
    dialled = daemon.dial_udp(secrets.token_bytes(32), second, COMPARE_SECONDS)
    asked = client.attempt(server, nat.ComparePorts(), nat.Compared)
    _, compared = await asyncio.gather(dialled, asked, return_exceptions=True)
    return compared.same if isinstance(compared, nat.Compared) else None
