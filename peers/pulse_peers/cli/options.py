"""Arguments and options that several commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_swarm.net.options import Options
    from pulse_swarm.telemetry.metrics import Metrics

ORGANISE, TAKE_PART, WATCH = "Organise a run", "Take part", "Watch and plan"  # the panels of --help

join_argument = functools.partial(typer.Argument, metavar="[JOIN]", envvar="PULSE_SWARM_JOIN")
Join = Annotated[str, join_argument(metavar="JOIN", help="A join code, or a file that holds one.")]
RunFolder = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The run's folder.")]
HomeFolder = Annotated[Path | None, typer.Option("--home", help="Holds this peer's identity and state.")]
BorrowedHome = Annotated[
    Path | None, typer.Option(help="Join with this stopped peer's identity and payloads.")
]
Device = Annotated[
    str | None, typer.Option(help="Such as cpu or cuda:1. By default CUDA, where there is one.")
]
Out = Annotated[Path, typer.Option(help="The Hugging Face folder to write.")]
Round = Annotated[int | None, typer.Option("--round", min=0, help="A sealed round, in place of the newest.")]
MaxGpuMemory = Annotated[str | None, typer.Option(metavar="SIZE", help="Cap on GPU memory: 20GB.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_reporting = functools.partial(typer.Option, rich_help_panel="Reporting")
_network = functools.partial(typer.Option, rich_help_panel="Network and disk")

Command = Callable[..., None]


def grouped(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command the parameters of each group's function as options, and passes it the function's result."""

    def decorate(command: Command) -> Command:
        members = {name: inspect.signature(build).parameters for name, build in groups.items()}

        @functools.wraps(command)
        def wrapper(**given: Any) -> None:
            built = {name: groups[name](**{key: given.pop(key) for key in members[name]}) for name in groups}
            command(**given, **built)

        parameters = [
            member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
            for name, parameter in inspect.signature(command).parameters.items()
            for member in members.get(name, {name: parameter}).values()
        ]
        wrapper.__dict__["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def network(
    listen: Annotated[
        list[str] | None, _network(metavar="MULTIADDR", help="Where to listen, or `none` to dial out only.")
    ] = None,
    announce: Annotated[
        list[str] | None, _network(metavar="MULTIADDR", help="The address that others should dial.")
    ] = None,
    upnp: Annotated[bool, _network("--upnp", help="Ask the router to map the port.")] = False,
    no_direct_links: Annotated[
        bool, _network("--no-direct-links", help="Make no UDP links through NATs.")
    ] = False,
    max_upload: Annotated[
        str | None, _network(metavar="RATE", help="Cap on uploads a second: 10Mbit, 2MB.")
    ] = None,
    max_disk: Annotated[str | None, _network(metavar="SIZE", help="Cap on stored payloads: 20GB.")] = None,
) -> "Options":
    from pulse_swarm.node.flags import network_options

    return network_options(listen, announce, upnp, max_upload, max_disk, not no_direct_links)


def reporting(
    name: Annotated[str, _reporting(help="What `status` and the dashboard call this peer.")] = "",
    metrics: Annotated[Path | None, _reporting(help="Append each round's metrics as JSON lines.")] = None,
    prometheus: Annotated[
        str | None,
        _reporting(metavar="[HOST:]PORT", help="Serve Prometheus metrics, by default on loopback."),
    ] = None,
) -> "Metrics":
    from pulse_swarm.listening import Listener
    from pulse_swarm.protocol.presence import MAX_NAME, is_plain
    from pulse_swarm.telemetry.metrics import Metrics

    if len(name) > MAX_NAME or not all(map(is_plain, name)):
        raise PulseError(f"--name cannot be {name[:80]!r}; give up to {MAX_NAME} printable characters")
    return Metrics(name, metrics, None if prometheus is None else Listener.parse(prometheus, "--prometheus"))


class TaskChoices(NamedTuple):
    file: Path | None
    given: dict[str, Any]
    """The settings that flags gave, which override the file's."""


def task_choices(
    config: Annotated[Path | None, typer.Option(help="A run.toml; flags override it.")] = None,
    task: Annotated[
        str | None,
        typer.Option(
            help="A JSONL, CSV or Parquet file, a dataset, gym:NAME or external. By default the demo's."
        ),
    ] = None,
    reward: Annotated[
        str | None, typer.Option(help="exact, numeric, math, gym, or an installed one.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="The longest completion; 256 by default.")
    ] = None,
    skip_bad_rows: Annotated[
        bool, typer.Option("--skip-bad-rows", help="Leave out the task's unreadable rows, and count them.")
    ] = False,
) -> TaskChoices:
    rewards = None if reward is None else [{"name": reward}]
    data = {"skip_bad_rows": True} if skip_bad_rows else None
    given = {"task": task, "rewards": rewards, "max_new_tokens": max_new_tokens, "data": data}
    return TaskChoices(config, {key: value for key, value in given.items() if value is not None})


peer_options = grouped(network=network, metrics=reporting)
