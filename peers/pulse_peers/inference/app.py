"""The OpenAI-compatible HTTP API."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pulse_peers.inference.bodies import ChatBody, CompletionBody, parse
from pulse_peers.inference.errors import error_response, explain
from pulse_peers.inference.interface import Piece, RequestError, Sampling, TextGenerator, UnavailableError
from pulse_peers.inference.replies import Json, Reply, describe, stream_event, version_headers
from pulse_swarm.errors import PulseError

MAX_BODY_BYTES = 1 << 20

# The event loop holds its tasks only weakly.
_watchers: set[asyncio.Task[None]] = set()


def create_app(
    get_engine: Callable[[], TextGenerator | None],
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

    async def generate(request: Request, kind: type[ChatBody | CompletionBody]) -> Response:
        body = await asyncio.to_thread(parse, kind, await _read_body(request))
        if (engine := get_engine()) is None:
            raise UnavailableError("The model is still loading. Try again shortly.")
        return await _respond(request, body, engine, model_name)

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
        return await generate(request, CompletionBody)

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        return await generate(request, ChatBody)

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
        yield "data: [DONE]\n\n"

    headers["Cache-Control"] = "no-cache"
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)


def _as_given(piece: Piece, body: ChatBody | CompletionBody) -> Piece:
    """Decoding a prompt's tokens need not give its text back, so an echo takes that from the request."""
    if piece.echoed is None or not isinstance(body, CompletionBody):
        return piece
    prompt = body.prompt[piece.choice // body.n]
    return replace(piece, text=prompt) if isinstance(prompt, str) else piece


async def _pieces(
    request: Request, engine: TextGenerator, prompts: Sequence[Sequence[int]], sampling: Sampling
) -> AsyncIterator[Piece]:
    events: asyncio.Queue[Piece | Exception] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def listener(event: Piece | Exception) -> None:
        loop.call_soon_threadsafe(events.put_nowait, event)

    cancel = engine.submit(prompts, sampling, listener)

    async def watch() -> None:
        # This arrives when the client leaves, whether the request is queued, running or streaming.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        cancel()
        events.put_nowait(ClientDisconnect())

    watcher = asyncio.create_task(watch())
    _watchers.add(watcher)
    watcher.add_done_callback(_watchers.discard)
    unfinished = len(prompts) * sampling.n
    try:
        while unfinished:
            event = await events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= event.finish_reason is not None
            yield event
    finally:
        cancel()
        watcher.cancel()
