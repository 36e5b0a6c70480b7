"""Running an HTTP app inside a peer's process: the inference API and the dashboard."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from fastapi import FastAPI, HTTPException, Request

from pulse_swarm.listening import is_loopback

GRACE_SECONDS = 5.0


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the peer handles Ctrl-C and SIGTERM itself


@asynccontextmanager
async def serve_http(
    app: FastAPI, listening: socket.socket, end_replies: Callable[[], None] = lambda: None
) -> AsyncIterator[None]:
    """Answers during the block. Running replies then get a moment to finish, before `end_replies` is called."""
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio skips it on such a socket
    server = _Server(uvicorn.Config(app, log_config=None, log_level="warning", lifespan="off"))
    running = asyncio.create_task(server.serve([listening]))
    try:
        yield
    finally:
        server.should_exit = True  # uvicorn's own time limit would end the replies with tracebacks
        await asyncio.wait([running], timeout=GRACE_SECONDS)
        await asyncio.to_thread(end_replies)
        await asyncio.wait([running], timeout=1)
        for connection in list(server.server_state.connections):  # of clients that neither read nor leave
            connection.transport.abort()
        await running


async def refuse_web_sites(request: Request) -> None:
    """A dependency for apps on loopback that have no password, which a page in the user's browser could reach.

    A site can read replies by pointing a name of its own at 127.0.0.1, and can post a form with no preflight.
    """
    is_json = request.headers.get("content-type", "").startswith("application/json")
    if not is_loopback(request.url.hostname):
        raise HTTPException(403, "This server answers only to localhost. Send that Host, or see --host.")
    if request.method == "POST" and "origin" in request.headers and not is_json:
        raise HTTPException(403, "A request from a web page must have the Content-Type application/json.")
