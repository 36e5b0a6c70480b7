"""This machine's own IP addresses."""

import socket
from collections.abc import Iterable
from dataclasses import replace
from ipaddress import IPv4Interface, IPv6Interface, ip_address, ip_interface

import psutil

from pulse_swarm.protocol.addresses import Address

WILDCARDS = {"ip4": "0.0.0.0", "ip6": "::"}


def interfaces() -> list[IPv4Interface | IPv6Interface]:
    """Link-local addresses are left out, since no one can dial one without naming a device."""
    found = [
        ip_interface((entry.address.partition("%")[0], int(ip_address(entry.netmask)).bit_count()))
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6) and entry.netmask
    ]
    return [interface for interface in found if not interface.ip.is_link_local]


def spelled_out(listen: Iterable[Address]) -> list[Address]:
    """The addresses, with one for each interface in place of a wildcard."""
    addresses = []
    for address in listen:
        if address.host in WILDCARDS.values():
            hosts = [own.ip for own in interfaces() if f"ip{own.version}" == address.family]
            addresses += [replace(address, host=str(host)) for host in hosts]
        else:
            addresses.append(address)
    return addresses


def spare_udp_port() -> Address:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind((WILDCARDS["ip4"], 0))
        return Address("ip4", *probe.getsockname())


def for_udp(listen: Iterable[Address]) -> list[Address]:
    """Where to listen for UDP beside these TCP addresses. A wildcard stands for both IP versions."""
    addresses = []
    for address in listen:
        if address.host in WILDCARDS.values():
            addresses += [Address(family, host, address.port) for family, host in WILDCARDS.items()]
        elif not address.is_loopback:
            addresses.append(address)
    return list(dict.fromkeys(addresses))
