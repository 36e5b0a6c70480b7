"""The shapes of OpenAI's responses: whole, streamed, and errors."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from pulse_peers.inference.interface import Logprob, Piece, QueueFullError, RequestError, UnavailableError
from pulse_swarm.node.held_weights import HeldVersion

Json = dict[str, Any]


def describe(version: HeldVersion) -> Json:
    return {"round": version.round, "digest": version.digest.hex()}


def version_keys(version: HeldVersion) -> Json:
    return {"system_fingerprint": f"round-{version.round}-{version.digest.hex()}", "pulse": describe(version)}


def version_headers(version: HeldVersion) -> dict[str, str]:
    return {"X-Pulse-Round": str(version.round), "X-Pulse-Digest": version.digest.hex()}


def explain(error: Exception) -> tuple[int, Json]:
    """The HTTP status and the body that report an error."""
    message, kind, param, code = str(error), "invalid_request_error", None, None
    match error:
        case RequestError():
            status, param, code = 400, error.param, error.code
        case HTTPException():
            status, message = error.status_code, error.detail
            code = {401: "invalid_api_key", 413: "request_too_large"}.get(status)
        case QueueFullError():
            status, kind, code = 429, "rate_limit_error", "rate_limit_exceeded"
        case UnavailableError():
            status, kind = 503, "server_error"
        case ClientDisconnect():
            status, message = 499, "The client closed the connection."
        case _:
            status, kind = 500, "server_error"
            message = "The server failed on this request. Its log has the cause."
    return status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Reply:
    """One response. Give each piece to `chunk`, or all of them to `whole`."""

    def __init__(
        self, chat: bool, model: str, version: HeldVersion, prompt_tokens: int, logprobs: bool
    ) -> None:
        self._chat, self._prompt_tokens, self._logprobs = chat, prompt_tokens, logprobs
        self._completion_tokens = 0
        self._offsets: dict[int, int] = {}
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": "chat.completion.chunk" if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            **version_keys(version),
        }

    def whole(self, pieces: Sequence[Piece]) -> Json:
        by_choice = defaultdict(list)
        for piece in pieces:
            by_choice[piece.choice].append(piece)
        choices = [self._choice(parts, "message") for _, parts in sorted(by_choice.items())]
        kind = "chat.completion" if self._chat else "text_completion"
        return self.usage_chunk() | {"object": kind, "choices": choices}

    def chunk(self, piece: Piece) -> Json:
        return self._head | {"choices": [self._choice([piece], "delta")]}

    def usage_chunk(self) -> Json:
        usage = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        return self._head | {"choices": [], "usage": usage}

    def _choice(self, pieces: Sequence[Piece], message_key: str) -> Json:
        index, text = pieces[0].choice, "".join(piece.text for piece in pieces)
        role = {} if index in self._offsets else {"role": "assistant"}
        self._completion_tokens += sum(piece.echoed is None for piece in pieces)
        self._offsets.setdefault(index, 0)
        entries = [entry for piece in pieces for entry in (*(piece.echoed or ()), piece.logprob) if entry]
        choice: Json = {"index": index, "finish_reason": pieces[-1].finish_reason, "logprobs": None}
        if self._logprobs:
            choice["logprobs"] = (
                _chat_logprobs(entries) if self._chat else self._text_logprobs(index, entries)
            )
        return choice | ({message_key: role | {"content": text}} if self._chat else {"text": text})

    def _text_logprobs(self, index: int, entries: Sequence[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            # In UTF-8 a character starts at every byte that is not 10xxxxxx.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.token)
        return {
            "tokens": [_spelling(entry) for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [None if entry.logprob is None else _alternatives(entry) for entry in entries],
            "text_offset": offsets,
        }


def _alternatives(entry: Logprob) -> Json:
    return {_spelling(other): other.logprob for other in (*entry.top, entry)}


def _chat_logprobs(entries: Sequence[Logprob]) -> Json:
    def one(entry: Logprob) -> Json:
        return {"token": _spelling(entry), "logprob": entry.logprob, "bytes": list(entry.token)}

    return {"content": [one(entry) | {"top_logprobs": list(map(one, entry.top))} for entry in entries]}


def _spelling(entry: Logprob) -> str:
    try:
        return entry.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)
