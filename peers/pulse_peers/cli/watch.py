"""The commands that look at a run, and change nothing."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from pulse_peers.cli import options as o
from pulse_peers.cli.tracking import ReportDir, ReportTo
from pulse_swarm.errors import PulseError

app = typer.Typer()


@app.command(rich_help_panel=o.WATCH)
def status(
    join: o.Join,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it current until Ctrl-C.")] = False,
    as_json: o.AsJson = False,
) -> None:
    """Show a run's rounds, voters and peers."""
    from pulse_peers.monitor.watching import table
    from pulse_swarm.node import process
    from pulse_swarm.node.config import PeerConfig, named_home, read_join_to_look

    config = PeerConfig(read_join_to_look(join), None)
    if watch:
        process.run(table.watch(config, as_json))
    else:
        process.completed(table.show(config, as_json, named_home(join)))


@app.command(rich_help_panel=o.WATCH)
def dashboard(
    join: o.Join,
    host: Annotated[str, typer.Option(help="Where the page listens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="Its port; 0 takes a free one.")] = 8080,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the page as static files for the public, and stop."),
    ] = None,
    report_to: ReportTo = None,
    report_dir: ReportDir = Path("reports"),
) -> None:
    """Show a run as a live web page."""
    from pulse_peers.monitor.watching.dashboard import serve_dashboard
    from pulse_swarm.listening import Listener, is_loopback, url_of
    from pulse_swarm.node import process
    from pulse_swarm.node.config import PeerConfig, named_home, read_join_to_look
    from pulse_swarm.telemetry.trackers import Trackers

    config, trackers = PeerConfig(read_join_to_look(join), None), Trackers(report_to or (), report_dir)
    if out:
        from pulse_peers.monitor.watching import publishing, table

        if report_to:
            raise PulseError("--report-to follows a run, and --out stops at once; give one of them")
        publishing.require_own(out)
        publishing.write_page(process.completed(table.look(config, named_home(join), any_state=True)), out)
        print(
            f"Wrote {out / 'index.html'}. Put the folder on any web host, and run this again to refresh it."
        )
        return
    trackers.check()
    with Listener(host, port, "--host or --port").bind() as listening:
        print(f"The dashboard is at {url_of(listening)}", flush=True)
        if not is_loopback(listening.getsockname()[0]):
            print(
                "It has no password: anyone who can reach that port sees the run and some prompts.",
                flush=True,
            )
        process.run(serve_dashboard(config, listening, named_home(join), trackers))


@app.command(rich_help_panel=o.WATCH)
def observe(join: o.Join) -> None:
    """Print each commit and seal, checked by a light peer on py-libp2p."""
    from pulse_swarm.node.config import read_join_to_look

    code = read_join_to_look(join)
    if not find_spec("libp2p"):
        raise PulseError(
            "observe needs py-libp2p; install the observer extra, as `scripts/setup observer` does"
        )
    from pulse_peers.monitor.observer.node import observe

    observe(code)
