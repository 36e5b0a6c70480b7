"""Arguments and options that several commands share."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options
    from pulse_swarm.node.config import PeerConfig
    from pulse_swarm.node.metrics import Metrics

Join = Annotated[str, typer.Argument(metavar="JOIN", help="A join code, or a file that holds one.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")]
HomeFolder = Annotated[Path | None, typer.Option("--home", help="Holds this peer's identity and state.")]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. By default CUDA, where there is one.")
]
Out = Annotated[Path, typer.Option(help="The Hugging Face folder to write.")]

_REPORTING = "Reporting"
Name = Annotated[
    str, typer.Option(help="What `status` and the dashboard call this peer.", rich_help_panel=_REPORTING)
]
MetricsFile = Annotated[
    Path | None,
    typer.Option("--metrics", help="Append each round's figures as JSON lines.", rich_help_panel=_REPORTING),
]
Prometheus = Annotated[
    str | None,
    typer.Option(
        metavar="[HOST:]PORT",
        help="Serve Prometheus metrics, on loopback unless a host is given.",
        rich_help_panel=_REPORTING,
    ),
]

_NETWORK = "Network and disk"
Listen = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MULTIADDR", help="Where to listen, or `none` to dial out only.", rich_help_panel=_NETWORK
    ),
]
Announce = Annotated[
    list[str] | None,
    typer.Option(metavar="MULTIADDR", help="The address that others should dial.", rich_help_panel=_NETWORK),
]
Upnp = Annotated[
    bool, typer.Option("--upnp", help="Ask the router to map the port.", rich_help_panel=_NETWORK)
]
MaxUpload = Annotated[
    str | None,
    typer.Option(metavar="RATE", help="Cap on uploads a second: 10Mbit, 2MB.", rich_help_panel=_NETWORK),
]
MaxDisk = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Cap on stored payloads: 20GB.", rich_help_panel=_NETWORK)
]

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


def network(
    listen: list[str] | None,
    announce: list[str] | None,
    upnp: bool,
    max_upload: str | None,
    max_disk: str | None,
) -> "Options":
    from pulse_swarm.net.options import Options
    from pulse_swarm.protocol.addresses import Address

    announced = tuple(Address.parse(text).of(None) for text in announce or ())
    if not all(address.port for address in announced):
        raise PulseError("--announce cannot have port 0; give the port that others should dial")
    return Options(
        listen=tuple(Address.parse(text).of(None) for text in listen if text != "none") if listen else None,
        announce=announced,
        max_upload=parse_bytes(max_upload, "--max-upload", "10Mbit or 2MB"),
        max_disk=parse_bytes(max_disk, "--max-disk", "20GB"),
        upnp=upnp,
    )


def reporting(name: str, path: Path | None, prometheus: str | None) -> "Metrics":
    from pulse_swarm.node.listening import Listener
    from pulse_swarm.node.metrics import Metrics
    from pulse_swarm.protocol.presence import MAX_NAME

    if len(name) > MAX_NAME or not name.isprintable():
        raise PulseError(f"--name cannot be {name[:80]!r}; give up to {MAX_NAME} printable characters")
    return Metrics(name, path, None if prometheus is None else Listener.parse(prometheus, "--prometheus"))


def peer_config(
    join: str, home: Path | None, name: str, options: "Options", metrics: "Metrics"
) -> "PeerConfig":
    from pulse_swarm.node.config import PeerConfig, default_home, read_join

    code = read_join(join)
    if code.is_loopback and (
        options.upnp or not all(address.is_loopback for address in options.listen or ())
    ):
        raise PulseError(
            "this join code is for one machine only, so the peer stays on loopback; drop --listen and --upnp"
        )
    return PeerConfig(code, home or default_home(code, name), options, metrics)
