"""Answering one request to generate: from the built-in engine's tokens, or by passing it on to vLLM."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from pulse_peers.inference.bodies import ChatBody, CompletionBody
from pulse_peers.inference.interface import Piece, Relayed, ReplyStart
from pulse_peers.inference.replies import Json, Reply, explain, version_headers, version_keys
from pulse_peers.inference.vllm.engine import VllmEngine
from pulse_swarm.node.held_weights import HeldVersion

if TYPE_CHECKING:
    from pulse_peers.inference.engine import Engine

T = TypeVar("T")

_watchers: set[asyncio.Task[None]] = set()  # the event loop holds its tasks only weakly


async def respond(
    request: Request, body: ChatBody | CompletionBody, engine: "Engine", model: str
) -> Response:
    prompts, sampling = await asyncio.to_thread(body.encode, engine), body.sampling()

    async def generated() -> AsyncIterator[Piece]:
        unfinished = len(prompts) * sampling.n
        events = _listen(request, partial(engine.submit, prompts, sampling), lambda: not unfinished)
        async for piece in events:
            unfinished -= piece.finish_reason is not None
            yield _with_prompt_as_given(piece, body)

    # The first piece settles the version, and until it comes an error can still have its own status.
    first = await anext(pieces := generated())
    chat, logprobs = isinstance(body, ChatBody), sampling.logprobs is not None
    reply = Reply(chat, model, first.version, sum(map(len, prompts)), logprobs)
    if not body.stream:
        whole = reply.whole([first, *[piece async for piece in pieces]])
        return JSONResponse(whole, headers=version_headers(first.version))

    async def chunks() -> AsyncIterator[Json]:
        yield reply.chunk(first)
        async for piece in pieces:
            yield reply.chunk(piece)
        if body.stream_options and body.stream_options.include_usage:
            yield reply.usage_chunk()

    return _stream(chunks(), first.version)


async def relay(request: Request, path: str, body: Json, engine: VllmEngine, model: str) -> Response:
    """vLLM's own reply, with our name for the model and the version that wrote it."""
    events: AsyncIterator[Relayed] = _listen(request, partial(engine.relay, path, body))
    start = await anext(events)
    assert isinstance(start, ReplyStart)
    lines = (event async for event in events if isinstance(event, bytes))
    tags = {"model": model, **version_keys(start.version)}
    if start.streaming:
        data = (line.removeprefix(b"data: ") async for line in lines if line.startswith(b"data: {"))
        return _stream((json.loads(chunk) | tags async for chunk in data), start.version)
    content = b"".join([line async for line in lines])
    if start.status != 200:
        return Response(content, start.status, media_type="application/json")
    return JSONResponse(json.loads(content) | tags, headers=version_headers(start.version))


def _with_prompt_as_given(piece: Piece, body: ChatBody | CompletionBody) -> Piece:
    """Decoding a prompt's tokens need not give its text back, so an echo takes that from the request."""
    if piece.echoed is None or not isinstance(body, CompletionBody):
        return piece
    prompt = body.prompt[piece.choice // body.n]
    return replace(piece, text=prompt) if isinstance(prompt, str) else piece


def _stream(chunks: AsyncIterator[Json], version: HeldVersion) -> Response:
    """Server-sent events. The status has gone out by the time of an error, so that becomes the last event."""

    async def events() -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                yield f"data: {json.dumps(chunk)}\n\n"
        except Exception as error:
            yield f"data: {json.dumps(explain(error)[1])}\n\n"
        yield "data: [DONE]\n\n"

    headers = version_headers(version) | {"Cache-Control": "no-cache"}
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)


async def _listen(
    request: Request,
    submit: Callable[[Callable[[T | Exception | None], object]], Callable[[], object]],
    is_over: Callable[[], bool] = lambda: False,
) -> AsyncIterator[T]:
    """An engine's events, until one is None or the request `is_over`. If the client leaves, it is cancelled.

    `submit` takes a listener, which any thread may call, and returns a function that cancels.
    """
    events: asyncio.Queue[T | Exception | None] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    cancel = submit(lambda event: loop.call_soon_threadsafe(events.put_nowait, event))

    async def watch() -> None:
        # This arrives when the client leaves, whether the request is queued, running or streaming.
        while (await request.receive())["type"] != "http.disconnect":
            pass
        cancel()
        events.put_nowait(ClientDisconnect())

    _watchers.add(watcher := asyncio.create_task(watch()))
    watcher.add_done_callback(_watchers.discard)
    try:
        while not is_over() and (event := await events.get()) is not None:
            if isinstance(event, Exception):
                raise event
            yield event
    finally:
        cancel()
        watcher.cancel()
