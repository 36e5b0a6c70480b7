"""Checking the network and disk options, which the command line and the Python API spell alike."""

import re

from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.protocol.addresses import Address

_QUANTITY = re.compile(r"(\d+(?:\.\d+)?) ?([kKmMgGtT]?)(i?)(bit|bps|B)(?:/s)?")


def parse_bytes(text: str | None, flag: str, example: str) -> int | None:
    if text is None:
        return None
    match = _QUANTITY.fullmatch(text.strip())
    if match:
        scale = (1024 if match[3] else 1000) ** " kmgt".index(match[2].lower() or " ")
        size = int(float(match[1]) * scale / (1 if match[4] == "B" else 8))
        if size >= 16_000:
            return size
    raise PulseError(f"{flag} cannot be {text!r}; give 16kB or more with its unit, like {example}")


def network_options(
    listen: list[str] | None,
    announce: list[str] | None,
    upnp: bool,
    max_upload: str | None,
    max_disk: str | None,
    direct_links: bool = True,
) -> Options:
    announced = tuple(Address.parse(text).of(None) for text in announce or ())
    if not all(address.port for address in announced):
        raise PulseError("--announce cannot have port 0; give the port that others should dial")
    return Options(
        listen=tuple(Address.parse(text).of(None) for text in listen if text != "none") if listen else None,
        announce=announced,
        max_upload=parse_bytes(max_upload, "--max-upload", "10Mbit or 2MB"),
        max_disk=parse_bytes(max_disk, "--max-disk", "20GB"),
        upnp=upnp,
        direct_links=direct_links,
    )


def split_devices(text: str) -> list[str]:
    devices = [name.strip() for name in text.split(",")]
    cards = ["cuda:0" if name == "cuda" else name for name in devices if name != "cpu"]
    if not all(devices) or len(set(cards)) < len(cards):
        raise PulseError(f"--device cannot be {text!r}; name each device once, like cuda:0,cuda:1")
    return devices
