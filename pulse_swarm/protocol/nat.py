"""What peers and a bootstrap say to make direct links, and to report on them."""

import ipaddress
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import SignedPresence
from pulse_swarm.protocol.requests import MAX_ROSTER
from pulse_swarm.protocol.wire import Count, Message, PeerId

WANTED_LINKS = 6
MAX_LINKS = 12  # a peer that has this many is introduced to no more
MAX_HOLDER_LINKS = 64  # and in a sliced run, where trainers also want a link to every holder
MAX_REPORTED_LINKS = 96
MAX_LANS = 8

# What stands between a peer and the internet, for UDP over IPv4:
#   firewall  no NAT
#   stable    a NAT that shows every destination the same port
#   random    one that shows each another
#   unknown   one that changes the port, in a way that the bootstrap could not test
#   blocked   nothing gets through to the bootstrap
Nat = Literal["firewall", "stable", "random", "unknown", "blocked"]
Family = Literal["ip4", "ip6"]
Port = Annotated[int, Field(ge=1, le=65535)]


def _check_host(host: str) -> str:
    address = ipaddress.ip_address(host)
    if address.is_loopback or address.is_unspecified or address.is_multicast or "%" in host:
        raise ValueError("not the address of another machine")
    return host


Host = Annotated[str, Field(max_length=45), AfterValidator(_check_host)]


class Endpoint(Message):
    """A UDP address."""

    host: Host
    port: Port

    @property
    def address(self) -> Address:
        return Address("ip6" if ":" in self.host else "ip4", self.host, self.port)


class Lan(Message):
    """A peer's address on a private IPv4 network."""

    endpoint: Endpoint
    prefix: Annotated[int, Field(ge=8, le=32)]

    @property
    def network(self) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
        return ipaddress.ip_network((self.endpoint.host, self.prefix), strict=False)


class FindReflector(Message):
    family: Family


class FoundReflector(Message):
    """It listens for UDP at the bootstrap's own addresses and port numbers."""

    peer: PeerId
    second_port: Port | None  # for `ComparePorts`


class Locate(Message):
    """Where does my connection to the reflector come from?"""

    family: Family


class Located(Message):
    endpoint: Endpoint


class ComparePorts(Message):
    """I am now dialling the second port. Does that come from the same port of mine?"""


class Compared(Message):
    same: bool | None  # None if nothing arrived


class LinkState(Message):
    """A peer's claims. The byte counts are of payloads that it has received since it started."""

    links: Annotated[tuple[PeerId, ...], Field(max_length=MAX_REPORTED_LINKS)] = ()
    nat: Nat | None = None
    direct_bytes: Count = 0
    bootstrap_bytes: Count = 0


class ReportLinks(Message):
    state: LinkState
    seeking: bool = False  # it would be introduced to others
    lans: Annotated[tuple[Lan, ...], Field(max_length=MAX_LANS)] = ()


class Meet(Message):
    """Dial this peer now. It has been told to dial you."""

    presence: SignedPresence
    endpoints: Annotated[tuple[Endpoint, ...], Field(min_length=1, max_length=2 + MAX_LANS)]


class Advice(Message):
    meet: Meet | None = None
    lost: bool = False  # the bootstrap does not know where the peer is


class GetLinks(Message):
    pass


class LinkTable(Message):
    peers: Annotated[tuple[tuple[PeerId, LinkState], ...], Field(max_length=MAX_ROSTER)]


def most_links(chain: Chain) -> int:
    return MAX_HOLDER_LINKS if chain.slices else MAX_LINKS
