"""A volunteer's own network and disk choices."""

from dataclasses import dataclass

from pulse_swarm.protocol.addresses import Address


@dataclass(frozen=True)
class Options:
    listen: tuple[Address, ...] | None = None  # None chooses; empty means dial out only
    announce: tuple[Address, ...] = ()
    max_upload: float | None = None  # bytes a second
    max_disk: int | None = None
    upnp: bool = False
    direct_links: bool = True  # through NATs, over UDP
