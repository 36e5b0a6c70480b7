"""Passing a request on to another server, and tagging its reply with the version that wrote it."""

import json
from collections.abc import AsyncIterator
from functools import partial

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from pulse_peers.inference.errors import explain
from pulse_peers.inference.events import listen
from pulse_peers.inference.interface import Relay, Relayed, ReplyStart
from pulse_peers.inference.replies import STREAM_END, Json, stream_event, version_headers, version_keys


async def relay(request: Request, path: str, body: Json, engine: Relay, model: str) -> Response:
    events: AsyncIterator[Relayed] = listen(request, partial(engine.relay, path, body), lambda e: e is None)
    head = await anext(events)
    assert isinstance(head, ReplyStart)
    chunks = (event async for event in events if isinstance(event, bytes))
    tags, headers = {"model": model, **version_keys(head.version)}, version_headers(head.version)
    if not head.streaming:
        content = b"".join([chunk async for chunk in chunks])
        if head.status != 200:
            return Response(content, head.status, media_type="application/json")
        return JSONResponse(json.loads(content) | tags, headers=headers)

    async def tagged() -> AsyncIterator[str]:
        rest = b""
        try:
            async for chunk in chunks:
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        yield stream_event(json.loads(line.removeprefix(b"data: ")) | tags)
        except Exception as error:
            yield stream_event(explain(error)[1])
        yield STREAM_END

    headers["Cache-Control"] = "no-cache"
    return StreamingResponse(tagged(), media_type="text/event-stream", headers=headers)
