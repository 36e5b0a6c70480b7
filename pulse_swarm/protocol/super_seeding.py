"""Asking a bootstrap for chunks that it has given to no one else, to pass them on over direct links."""

from typing import Annotated

from pydantic import Field

from pulse_swarm.protocol.requests import Have, Holding
from pulse_swarm.protocol.wire import Extension, Message

MAX_DEAL = 64


class Deal(Extension):
    have: Have
    count: Annotated[int, Field(ge=1, le=MAX_DEAL)]


class Dealt(Message):
    holding: Holding
    chunks: bytes = b""  # a bitmap; fewer than `count` means that all others on offer have been dealt
