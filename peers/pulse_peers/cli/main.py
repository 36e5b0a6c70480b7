"""The entry point: gathers the commands, and turns expected failures into one line."""

import io
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from pulse_peers.cli import options
from pulse_peers.client.exits import AS_SERVICE, NEEDS_A_PERSON
from pulse_swarm.errors import PulseError

# In the order in which --help lists their commands.
COMMAND_MODULES = "evaluate init bootstrap owner recovery train serve export watch doctor plan patch"

app = typer.Typer(
    help="Post-train a language model with RL on a peer-to-peer network of volunteers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        from pulse_swarm.protocol.requests import PROTOCOL_NUMBER
        from pulse_swarm.protocol.spec import CODEC

        print(
            f"pulse-swarm {version('pulse-swarm')}, protocol {PROTOCOL_NUMBER}, which opens files up to codec {CODEC}"
        )
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Typer takes the options that precede a command from this signature."""


@app.command()
def demo(
    rounds: Annotated[int, typer.Option(min=1, help="How many rounds to train.")] = 14,
    json_file: Annotated[Path | None, typer.Option("--json", help="Also write the metrics here.")] = None,
    model: Annotated[str | None, typer.Option(help="Another model than SmolLM2-135M-Instruct.")] = None,
    lr: Annotated[float, typer.Option(help="About three times a run's default, to be quick.")] = 1e-5,
    dashboard: Annotated[bool, typer.Option("--dashboard", help="Also show the run as a web page.")] = False,
    device: options.Device = None,
) -> None:
    """Train a real model with a whole swarm on this machine."""
    from pulse_peers.demo.running import run_demo
    from pulse_swarm.node import process

    process.completed(run_demo(rounds, model, lr, json_file, dashboard, device))


for module in COMMAND_MODULES.split():
    app.add_typer(import_module(f"pulse_peers.cli.{module}").app)


def main() -> None:
    if sys.platform == "win32":
        sys.exit("error: Hivemind does not run on Windows itself; install WSL and run pulse-swarm in it")
    if isinstance(sys.stdout, io.TextIOWrapper):  # prompts and names may be outside the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # importing Hivemind raises it
    try:
        app()
    except PulseError as error:
        if AS_SERVICE not in os.environ:
            sys.exit(f"error: {error}")
        print(f"error: {error}", file=sys.stderr)
        sys.exit(NEEDS_A_PERSON)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        sys.exit(f"error: {where}{error.strerror or error}")
