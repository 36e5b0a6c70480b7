"""The OpenAI-compatible HTTP API."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pulse_peers.http_server import refuse_web_sites
from pulse_peers.inference.bodies import ChatBody, CompletionBody, json_object, parse
from pulse_peers.inference.interface import UnavailableError
from pulse_peers.inference.replies import Json, describe, explain
from pulse_peers.inference.responding import relay, respond
from pulse_peers.inference.vllm.engine import VllmEngine
from pulse_swarm.errors import PulseError

if TYPE_CHECKING:
    from pulse_peers.inference.engine import Engine

MAX_BODY_BYTES = 1 << 20


def create_app(
    get_engine: Callable[[], "Engine | VllmEngine | None"],
    newest_round: Callable[[], int],
    model_name: str,
    api_key: str | None,
    on_loopback: bool = True,
) -> FastAPI:
    """`get_engine` gives None while the model loads. `newest_round` is the round that should be served."""

    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if api_key and not (scheme.lower() == b"bearer" and secrets.compare_digest(key, api_key.encode())):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def generate(request: Request) -> Response:
        path = request.scope["path"]
        kind: type[ChatBody | CompletionBody] = ChatBody if "/chat/" in path else CompletionBody
        body, engine = await _read_body(request), get_engine()
        if engine is None:
            raise UnavailableError("The model is still loading. Try again shortly.")
        if isinstance(engine, VllmEngine):
            return await relay(request, path, await asyncio.to_thread(json_object, body), engine, model_name)
        return await respond(request, await asyncio.to_thread(parse, kind, body), engine, model_name)

    guards = [Depends(refuse_web_sites)] if on_loopback and not api_key else []
    app = FastAPI(title="pulse-swarm", openapi_url=None, dependencies=guards)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "pulse-swarm"}

    def model_card() -> Json:
        engine = get_engine()
        return card | {"pulse": engine and describe(engine.version)}

    @app.get("/health")
    async def health() -> Response:
        engine, newest = get_engine(), newest_round()
        if engine is None:
            loading = {"status": "loading", "round": None, "digest": None, "newest_round": newest}
            return JSONResponse(loading, 503)
        version = engine.version
        status = {"status": "current" if version.round >= newest else "lagging"}
        return JSONResponse(status | describe(version) | {"newest_round": max(newest, version.round)})

    @v1.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != model_name:
            raise HTTPException(404, f"There is no model {name!r} here. This server has {model_name!r}.")
        return JSONResponse(model_card())

    v1.add_api_route("/completions", generate, methods=["POST"])
    v1.add_api_route("/chat/completions", generate, methods=["POST"])
    app.include_router(v1)
    for kind in (HTTPException, PulseError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over {MAX_BODY_BYTES} bytes. Send a shorter one.")
    return bytes(body)


async def _error_response(_: Request, error: Exception) -> Response:
    status, content = explain(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else getattr(error, "headers", None)
    return JSONResponse(content, status, headers)
