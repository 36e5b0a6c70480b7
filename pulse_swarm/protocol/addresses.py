"""The multiaddresses that peers listen on and dial: TCP over IPv4, IPv6 or a DNS name."""

import ipaddress
import re
from dataclasses import dataclass, replace
from typing import Self

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.identity import parse_peer, peer_name

_PATTERN = re.compile(r"/(ip4|ip6|dns|dns4|dns6)/([\w.:-]{1,253})/tcp/(\d{1,5})(?:/p2p/(\w+))?", re.ASCII)


@dataclass(frozen=True)
class Address:
    family: str
    host: str
    port: int
    peer: bytes | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _PATTERN.fullmatch(text)
        try:
            if match is None or int(match[3]) > 65535:
                raise ValueError
            if match[1].startswith("ip") and f"ip{ipaddress.ip_address(match[2]).version}" != match[1]:
                raise ValueError
        except ValueError:
            raise PulseError(
                f"{text[:100]!r} is not an address; write it like /ip4/203.0.113.7/tcp/4001 "
                "or /dns4/example.org/tcp/4001"
            ) from None
        return cls(match[1], match[2], int(match[3]), parse_peer(match[4]) if match[4] else None)

    def __str__(self) -> str:
        return f"/{self.family}/{self.host}/tcp/{self.port}" + (
            f"/p2p/{peer_name(self.peer)}" if self.peer else ""
        )

    def of(self, peer: bytes | None) -> Self:
        return replace(self, peer=peer)

    @property
    def is_loopback(self) -> bool:
        if self.family.startswith("dns"):
            return self.host == "localhost"
        return ipaddress.ip_address(self.host).is_loopback

    @property
    def is_elsewhere(self) -> bool:
        """False for each spelling of the dialler's own machine or link. What a name resolves to is not looked at."""
        try:
            ip = ipaddress.ip_address(self.host)
        except ValueError:
            last = self.host.lower().rstrip(".").rpartition(".")[2]
            return not re.fullmatch(r"localhost|\d*|0x\w*", last)  # a resolver reads 127.1 as an address
        ip = getattr(ip, "ipv4_mapped", None) or ip
        return not (ip.is_loopback or ip.is_unspecified or ip.is_link_local or ip.is_multicast)
