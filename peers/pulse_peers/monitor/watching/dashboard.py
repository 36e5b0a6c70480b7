"""`dashboard`: one page that needs nothing from elsewhere, and the account of the run that it polls."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI, Request, Response

from pulse_peers.http_server import HttpServer
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.listening import is_loopback

if TYPE_CHECKING:
    from pulse_peers.monitor.watching.view import Status

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def create_app(current: Callable[[], "Status | None"], local: bool) -> FastAPI:
    app = FastAPI(openapi_url=None)
    page = {
        file.name: (file.read_bytes(), kind)
        for file in files(__package__).joinpath("page").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }

    @app.middleware("http")
    async def guard(request: Request, answer: Callable[[Request], Awaitable[Response]]) -> Response:
        # Otherwise any web site could read the run, by pointing a name of its own at 127.0.0.1.
        if local and not is_loopback(request.url.hostname):
            return Response(
                "this dashboard answers to localhost only; see --host\n", 403, _HEADERS, "text/plain"
            )
        response = await answer(request)
        response.headers.update(_HEADERS)
        return response

    @app.get("/status.json")
    async def status() -> Response:
        known = current()
        return Response(json.dumps(known), 200 if known else 503, media_type="application/json")

    @app.get("/{name:path}")
    async def file(name: str) -> Response:
        data, kind = page.get(name or "index.html", (b"", None))
        return Response(data, 200 if kind else 404, media_type=kind)

    return app


async def serve_dashboard(config: PeerConfig, listening: socket.socket) -> None:
    """Runs until it is cancelled. The page is up at once, and says so while the run is being reached."""
    status: Status | None = None
    app = create_app(lambda: status, is_loopback(listening.getsockname()[0]))
    server = HttpServer(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=2))
    http = asyncio.create_task(server.serve([listening]))
    try:
        async with config.join(None) as swarm:
            from pulse_peers.monitor.watching.view import View

            async for update in View(swarm).updates():
                status = update
    finally:
        server.should_exit = True
        await http
