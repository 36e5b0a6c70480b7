"""Reading a server's metrics and credits, a page at a time."""

from collections.abc import AsyncIterator
from typing import Protocol

from pulse_swarm.protocol import reports as r
from pulse_swarm.protocol.wire import M, Message
from pulse_swarm.telemetry.rounds import KEPT_ROUNDS

MAX_PAGES = max(64, KEPT_ROUNDS // r.MAX_ROWS + 1)  # so that a server cannot keep a reader for ever


class Ask(Protocol):
    """Puts a request to one server, and raises PeerFailure if it does not answer."""

    async def __call__(self, request: Message, reply: type[M], /) -> M: ...


async def metric_pages(ask: Ask, after: int) -> AsyncIterator[tuple[r.RoundMetrics, ...]]:
    for _ in range(MAX_PAGES):
        page = await ask(r.GetMetrics(after=after), r.MetricsPage)
        yield page.rounds
        if not (page.more and page.rounds):
            return
        after = page.rounds[-1].round


async def credit_pages(ask: Ask) -> AsyncIterator[tuple[r.CreditRecord, ...]]:
    after = b""
    for _ in range(MAX_PAGES):
        page = await ask(r.GetCredits(after=after), r.CreditPage)
        yield page.records
        if not (page.more and page.records):
            return
        after = page.records[-1].credit.peer
