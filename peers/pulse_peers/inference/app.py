"""The OpenAI-compatible HTTP API."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pulse_peers.inference.bodies import ChatBody, CompletionBody, json_object, parse
from pulse_peers.inference.errors import error_response, explain
from pulse_peers.inference.events import listen
from pulse_peers.inference.interface import (
    Piece,
    Relay,
    RequestError,
    Sampling,
    TextGenerator,
    UnavailableError,
)
from pulse_peers.inference.relaying import relay
from pulse_peers.inference.replies import STREAM_END, Json, Reply, describe, stream_event, version_headers
from pulse_swarm.errors import PulseError

MAX_BODY_BYTES = 1 << 20


def create_app(
    get_engine: Callable[[], TextGenerator | Relay | None],
    newest_round: Callable[[], int],
    model_name: str,
    api_key: str | None,
) -> FastAPI:
    """`get_engine` gives None while the model loads. `newest_round` is the round that should be served."""

    async def authorize(request: Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if api_key and not (scheme.lower() == b"bearer" and secrets.compare_digest(key, api_key.encode())):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def generate(request: Request, path: str, kind: type[ChatBody | CompletionBody]) -> Response:
        body, engine = await _read_body(request), get_engine()
        if engine is None:
            raise UnavailableError("The model is still loading. Try again shortly.")
        if isinstance(engine, Relay):
            return await relay(request, path, await asyncio.to_thread(json_object, body), engine, model_name)
        return await _respond(request, await asyncio.to_thread(parse, kind, body), engine, model_name)

    app = FastAPI(title="pulse-swarm", openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorize)])
    card = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "pulse-swarm"}

    def model_card() -> Json:
        engine = get_engine()
        return card | {"pulse": engine and describe(engine.version)}

    @app.get("/health")
    async def health() -> Response:
        engine, newest = get_engine(), newest_round()
        if engine is None:
            return JSONResponse(
                {"status": "loading", "round": None, "digest": None, "newest_round": newest}, 503
            )
        version = engine.version
        status = "current" if version.round >= newest else "lagging"
        return JSONResponse(
            {"status": status, **describe(version), "newest_round": max(newest, version.round)}
        )

    @v1.get("/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model_card()]})

    @v1.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != model_name:
            raise HTTPException(404, f"There is no model {name!r} here. This server has {model_name!r}.")
        return JSONResponse(model_card())

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, "/v1/completions", CompletionBody)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, "/v1/chat/completions", ChatBody)

    app.include_router(v1)
    for kind in (HTTPException, PulseError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, error_response)
    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise HTTPException(413, f"The body is over {MAX_BODY_BYTES} bytes. Send a shorter one.")
    return bytes(body)


def _encode(engine: TextGenerator, body: ChatBody | CompletionBody) -> list[list[int]]:
    if isinstance(body, CompletionBody):
        return [engine.encode(p, body.add_special_tokens) if isinstance(p, str) else p for p in body.prompt]
    try:
        return [engine.encode_chat(body.conversation(), body.continue_final_message, body.template_options())]
    except RequestError:
        raise
    except PulseError as error:
        raise RequestError(str(error), "messages") from None


async def _respond(
    request: Request, body: ChatBody | CompletionBody, engine: TextGenerator, model: str
) -> Response:
    prompts, sampling = await asyncio.to_thread(_encode, engine, body), body.sampling()
    pieces = (_as_given(piece, body) async for piece in _pieces(request, engine, prompts, sampling))
    # The first piece settles the version, and until it comes an error can still have its own status.
    first = await anext(pieces)
    chat, logprobs = isinstance(body, ChatBody), sampling.logprobs is not None
    reply = Reply(chat, model, first.version, sum(map(len, prompts)), logprobs)
    headers = version_headers(first.version)
    if not body.stream:
        return JSONResponse(reply.whole([first, *[piece async for piece in pieces]]), headers=headers)

    async def events() -> AsyncIterator[str]:
        try:
            yield stream_event(reply.chunk(first))
            async for piece in pieces:
                yield stream_event(reply.chunk(piece))
            if body.stream_options and body.stream_options.include_usage:
                yield stream_event(reply.usage_chunk())
        except Exception as error:
            yield stream_event(explain(error)[1])
        yield STREAM_END

    headers["Cache-Control"] = "no-cache"
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)


def _as_given(piece: Piece, body: ChatBody | CompletionBody) -> Piece:
    """Decoding a prompt's tokens need not give its text back, so an echo takes that from the request."""
    if piece.echoed is None or not isinstance(body, CompletionBody):
        return piece
    prompt = body.prompt[piece.choice // body.n]
    return replace(piece, text=prompt) if isinstance(prompt, str) else piece


def _pieces(
    request: Request, engine: TextGenerator, prompts: Sequence[Sequence[int]], sampling: Sampling
) -> AsyncIterator[Piece]:
    unfinished = len(prompts) * sampling.n

    def is_last(piece: Piece) -> bool:
        nonlocal unfinished
        unfinished -= piece.finish_reason is not None
        return not unfinished

    return listen(request, partial(engine.submit, prompts, sampling), is_last)
