"""Failures in the shape of OpenAI's errors."""

from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pulse_peers.inference.interface import QueueFullError, RequestError, UnavailableError
from pulse_peers.inference.replies import Json


def explain(error: Exception) -> tuple[int, Json]:
    message, param, code = str(error), None, None
    match error:
        case RequestError():
            status, param, code = 400, error.param, error.code
        case HTTPException():
            status, message = error.status_code, error.detail
            code = {401: "invalid_api_key", 413: "request_too_large"}.get(status)
        case QueueFullError():
            status, code = 429, "rate_limit_exceeded"
        case UnavailableError():
            status = 503
        case ClientDisconnect():
            status, message = 499, "The client closed the connection."
        case _:
            status, message = 500, "The server failed on this request. Its log has the cause."
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


async def error_response(_: Request, error: Exception) -> Response:
    status, content = explain(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else getattr(error, "headers", None)
    return JSONResponse(content, status, headers)
