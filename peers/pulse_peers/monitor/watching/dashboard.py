"""`dashboard`: a web page that loads nothing from elsewhere, and the status.json that it polls."""

import json
import socket
from collections.abc import Callable
from importlib.resources import files
from typing import TYPE_CHECKING

from fastapi import Depends, FastAPI, Response

from pulse_peers.http_server import refuse_web_sites, serve_http
from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.listening import is_loopback
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.storage.home import Home
from pulse_swarm.telemetry.trackers import Trackers

if TYPE_CHECKING:
    from pulse_peers.monitor.watching.summary import Status

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(current: Callable[[], "Status | None"], on_loopback: bool) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(refuse_web_sites)] if on_loopback else [])
    page = {
        file.name: (file.read_bytes(), kind)
        for file in files(__package__).joinpath("page").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }

    @app.get("/status.json")
    async def status() -> Response:
        if known := current():  # the whole run id would admit a visitor to an open run
            known = known | {"run": known["run"][:12]}
        return Response(json.dumps(known), 200 if known else 503, _HEADERS, "application/json")

    @app.get("/{name:path}")
    async def file(name: str) -> Response:
        data, kind = page.get(name or "index.html", (b"", None))
        return Response(data, 200 if kind else 404, _HEADERS, kind)

    return app


async def serve_dashboard(
    config: PeerConfig, listening: socket.socket, home: Home | None = None, trackers: Trackers | None = None
) -> None:
    """Runs until it is cancelled. The page is up at once, and says so while the run is being reached.

    Until then it shows what is stored in `home`, the folder of a voter or bootstrap.
    """
    status: Status | None = None
    outage = Notice("the run answers")

    def show(update: "Status") -> None:
        nonlocal status
        status = update

    async def follow() -> None:
        try:
            async with config.join(None) as swarm:
                await retry(lambda: swarm.sync(15), until=bool)
                outage.set(None)
                await View(swarm, track).follow(show)
        except Unreachable as error:
            if home and not outage.text and (stored := await stored_status(home, config.code.run, track)):
                show(stored)
            outage.set(f"{error}; the dashboard keeps trying")
            raise

    async with serve_http(create_app(lambda: status, is_loopback(listening.getsockname()[0])), listening):
        # These take seconds to import.
        from pulse_peers.monitor.watching.stored import stored_status
        from pulse_peers.monitor.watching.view import View
        from pulse_swarm.node.joining import Unreachable

        if home and (stored := await stored_status(home, config.code.run)) and stored["ended"]:
            show(stored)  # its bootstrap is likely to be off, which takes long to find out
        with (trackers or Trackers()).opened(config.code.run, "run", whole=True) as track:
            await retry(follow, Unreachable)
