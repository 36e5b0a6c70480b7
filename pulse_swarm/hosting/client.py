"""A trainer's or a scorer's side: having completions scored by the peer that hosts the reward."""

import asyncio
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, wait

from pulse_swarm.concurrency import Notice
from pulse_swarm.hosting.private import ROW
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.net.transport.rpc import PeerFailure, Refused
from pulse_swarm.protocol.hosted_rewards import (
    MAX_BATCH,
    MAX_BATCH_BYTES,
    MAX_BATCHES_PER_PEER,
    Attempt,
    GetHeldOutScores,
    GetScores,
    SignedScores,
)
from pulse_swarm.protocol.spec import TaskSpec
from pulse_swarm.tasks.task import Completion, Example, RewardFailed

CALL_SECONDS = 40.0  # the host says "busy" in half of that
PATIENCE_SECONDS = 900.0  # with a host that stays busy
BUSY_SECONDS = 1.0


class HostClient:
    """Make it on the peer's event loop, and call `score` from any other thread."""

    def __init__(self, swarm: Messaging, task: TaskSpec) -> None:
        assert task.hosting
        self._swarm, self._task, self._hosting = swarm, task, task.hosting
        self._loop, self._owner = asyncio.get_running_loop(), asyncio.current_task()
        self._slots = asyncio.Semaphore(MAX_BATCHES_PER_PEER)
        self._host = b""
        self._slow = Notice("the hosted reward has answered")

    def score(
        self, source: int, reward: int, examples: Sequence[Example], completions: Sequence[Completion]
    ) -> list[float | None]:
        attempts = list(map(_attempt, examples, completions))
        distinct = list(dict.fromkeys(attempts))
        is_held_out = all(attempt.row < self._task.parts[source].held_out for attempt in distinct)
        kind = GetHeldOutScores if is_held_out else GetScores
        requests = [
            kind(task=self._hosting.task, source=source, reward=reward, attempts=batch)
            for batch in _batches(distinct)
        ]
        asking = asyncio.run_coroutine_threadsafe(self._ask_all(requests), self._loop)
        # A peer that is told to stop lets its step finish, and that must not take as long as a slow judge does.
        while not wait([asking], 0.2).done and not asking.cancelled():
            if self._loop.is_closed() or (self._owner and self._owner.cancelling()):
                asking.cancel()
        try:
            scores = dict(zip(distinct, asking.result(), strict=True))
        except CancelledError:
            raise RewardFailed("this peer is stopping") from None
        return [scores[attempt] for attempt in attempts]

    async def require_host_among(self, peers: Iterable[bytes]) -> None:
        """Raise PeerFailure unless one of these peers scores a completion with each hosted reward."""
        failure, attempts = PeerFailure("none is connected"), (Attempt(row=0, text="I don't know."),)
        requests = [
            GetHeldOutScores(task=self._hosting.task, source=source, reward=place, attempts=attempts)
            for source, part in enumerate(self._task.parts)
            for place, reward in enumerate(part.rewards)
            if reward.hosted
        ]
        for peer in self._swarm.mesh.connected.intersection(peers):
            try:
                for request in requests:
                    await self._ask_of(peer, request)
                return
            except PeerFailure as error:
                failure = error
        raise failure

    async def _ask_all(self, requests: Sequence[GetScores]) -> list[float | None]:
        asked = [asyncio.create_task(self._ask(request)) for request in requests]
        try:
            batches = await asyncio.gather(*asked)
        finally:
            for task in asked:
                task.cancel()
        self._slow.set(None)
        return [score for batch in batches for score in batch]

    async def _ask(self, request: GetScores) -> Sequence[float | None]:
        """Any server may be the host, since only its signature counts."""
        async with self._slots:
            cause = "no bootstrap is connected"
            # The last host comes first, and its failure is the one to report.
            servers = sorted(self._swarm.mesh.connected_servers(), key=lambda peer: peer != self._host)
            for peer in servers:
                try:
                    scores = await self._ask_of(peer, request)
                except PeerFailure as error:
                    cause = str(error) if peer == servers[0] else cause
                else:
                    self._host = peer
                    return scores
        name = self._task.parts[request.source].rewards[request.reward].name
        raise RewardFailed(f"the reward {name!r}, which the organiser hosts, gives no scores ({cause})")

    async def _ask_of(self, peer: bytes, request: GetScores) -> Sequence[float | None]:
        started = time.monotonic()
        while True:
            try:
                signed = await self._swarm.client.call(peer, request, SignedScores, CALL_SECONDS)
                break
            except Refused as refusal:
                if refusal.code != "busy" or time.monotonic() - started > PATIENCE_SECONDS:
                    raise
            self._slow.set("waiting for the reward that the organiser hosts, which is busy")
            await asyncio.sleep(BUSY_SECONDS)
        if (
            signed.signer != self._hosting.key
            or (signed.body.request, len(signed.body.scores)) != (request.hash(), len(request.attempts))
            or not signed.holds(self._swarm.run.id)
        ):
            raise PeerFailure("the answer is not the organiser's to this request")
        return signed.body.scores


def _attempt(example: Example, completion: Completion) -> Attempt:
    """Of a completion that is too large for a request, only the end of the reply is sent."""
    row, episode = example.columns[ROW], ""
    if completion.episode:
        fields = ("messages", "transcript", "observation", "unfinished")
        episode = json.dumps({name: getattr(completion.episode, name) for name in fields})
    text, thought, tokens = completion.text, completion.opening + completion.thought, tuple(completion.tokens)
    whole = Attempt(row=row, text=text, thought=thought, tokens=tokens, episode=episode)
    if len(whole.encode()) <= MAX_BATCH_BYTES:
        return whole
    return Attempt(row=row, text=text.encode()[-MAX_BATCH_BYTES:].decode(errors="ignore"))


def _batches(attempts: Sequence[Attempt]) -> Iterator[tuple[Attempt, ...]]:
    batch, size = list[Attempt](), 0
    for attempt in attempts:
        added = len(attempt.encode())
        if batch and (len(batch) == MAX_BATCH or size + added > MAX_BATCH_BYTES):
            yield tuple(batch)
            batch, size = [], 0
        batch.append(attempt)
        size += added
    if batch:
        yield tuple(batch)
