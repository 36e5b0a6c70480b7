"""vLLM behind the same interface as the built-in engine. Requests from any thread run on the event loop."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_peers.inference.generation import answer
from pulse_peers.inference.interface import (
    CLOSED,
    OUTLIVED,
    Listener,
    Piece,
    Relayed,
    ReplyStart,
    RequestError,
    Sampling,
    UnavailableError,
)
from pulse_peers.inference.vllm.process import MODEL
from pulse_peers.inference.vllm.supervisor import Supervisor
from pulse_peers.inference.vllm.weights import HostCopy
from pulse_swarm import sync
from pulse_swarm.node.held_weights import HeldVersion, read_anchor, require_digest
from pulse_swarm.sync.checkpoint import map_patch
from pulse_swarm.tasks.task import Task

if TYPE_CHECKING:  # transformers takes seconds to import, and /health should answer meanwhile
    from pulse_swarm.models.chat import ChatTokenizer

_BATCH = 256  # vLLM queues what it has no room for


class VllmEngine:
    """Make it, start it and relay on the event loop. Its blocking methods are for other threads."""

    def __init__(
        self, copy: HostCopy, tokenizer: "ChatTokenizer", options: Sequence[str], frozen: Path | None = None
    ) -> None:
        self.supervisor = Supervisor(copy, options, frozen)
        self.failure: BaseException | None = None
        self._copy, self._tokenizer = copy, tokenizer
        self._loop, self._tasks = asyncio.get_running_loop(), set[asyncio.Task[Any]]()
        self._closed = False
        self._one_version = threading.Lock()

    @property
    def ready(self) -> bool:
        return self.supervisor.version is not None

    @property
    def version(self) -> HeldVersion:
        return self.supervisor.version or self._copy.version

    @property
    def round(self) -> int:
        return self._copy.version.round

    @property
    def digest(self) -> bytes:
        return self._copy.version.digest

    async def start(self) -> None:
        """Until this is called, updates move the host's copy alone."""
        await self.supervisor.start()
        self._spawn(self.supervisor.supervise, partial(setattr, self, "failure"))

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        version = HeldVersion(round, digest)
        with self._one_version:
            prepared = sync.prepare(self._copy.weights, [*map(map_patch, patches)], base_digest=self.digest)
            require_digest(prepared.result, version, "the patched weights")
            self._wait(partial(self.supervisor.update, version, prepared.apply, prepared))

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        def write() -> None:
            for name, tensor in self._copy.weights.items():
                tensor.copy_(weights[name])

        version = HeldVersion(round, digest)
        with self._one_version:
            weights = read_anchor(anchor, self._copy.weights)
            require_digest(sync.digest(weights), version, f"the weights in {anchor}")
            self._wait(partial(self.supervisor.update, version, write, None))

    def evaluate(self, task: Task) -> tuple[int, bytes, dict[str, float]]:
        """Each source's accuracy, by greedy answers to its held-out set. Requests go on meanwhile; updates wait."""
        examples = task.held_out()
        with self._one_version:
            completions = answer(examples, task, self._tokenizer, self.batch_size, self.submit)
            version = self._copy.version
        return *version, task.accuracies(examples, completions)

    def batch_size(self, tokens: int) -> int:
        return _BATCH

    def submit(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, listener: Listener
    ) -> Callable[[], object]:
        """For rollouts and evaluation: only the limit, `n` and the temperature count, and pieces have no text."""
        return self._spawn(partial(self._generate, prompts, sampling, listener), listener)

    def relay(
        self, path: str, body: dict[str, Any], listener: Callable[[Relayed | Exception | None], object]
    ) -> Callable[[], object]:
        """Pass a client's request on. Returns a function that cancels it."""

        async def work() -> None:
            # The reply is read as it comes, so a client that reads slowly holds no update back.
            async with self.supervisor.request() as (client, version):
                async with client.stream("POST", path, json=body | {"model": MODEL}) as response:
                    streaming = response.headers.get("content-type", "").startswith("text/event-stream")
                    listener(ReplyStart(version, response.status_code, streaming))
                    rest = b""
                    async for chunk in response.aiter_bytes():  # httpx's own lines also end at U+2028
                        *lines, rest = (rest + chunk).split(b"\n")
                        for line in lines:
                            listener(line)
                    listener(rest)
                listener(None)

        return self._spawn(work, listener)

    def close(self) -> None:
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()

    async def _close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.supervisor.stop()
        self._copy.remove()

    async def _generate(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, listener: Listener
    ) -> None:
        body = {
            "model": MODEL,
            "prompt": prompts,
            "max_tokens": sampling.max_tokens,
            "n": sampling.n,
            "temperature": sampling.temperature,
            "stop_token_ids": sorted(self._tokenizer.end_tokens),
            "logprobs": 0,
            "return_token_ids": True,
            # Trainers need the policy's own distribution, whatever defaults the server was given.
            **{"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1},
            **{"presence_penalty": 0, "frequency_penalty": 0},
        }
        async with self.supervisor.request() as (client, version):
            response = await client.post("/v1/completions", json=body)
        if not response.is_success:
            raise RequestError(f"vLLM answered with {response.status_code}: {response.text[:300]}")
        for choice in response.json()["choices"]:
            tokens, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
            if choice["finish_reason"] not in ("stop", "length") or not tokens:
                raise UnavailableError("vLLM left a reply unfinished.")
            for count, (token, logprob) in enumerate(zip(tokens, logprobs, strict=True), 1):
                reason = choice["finish_reason"] if count == len(tokens) else None
                listener(Piece(version, choice["index"], "", None, reason, token, logprob))

    def _spawn(
        self, work: Callable[[], Coroutine[Any, Any, None]], on_error: Callable[[Exception], object]
    ) -> Callable[[], object]:
        """Run `work` on the loop, from any thread. Returns a function that cancels it."""

        async def run() -> None:
            task = asyncio.current_task()
            assert task
            self._tasks.add(task)
            try:
                if self._closed:
                    raise UnavailableError(CLOSED)
                await work()
            except asyncio.CancelledError:
                on_error(UnavailableError(CLOSED if self._closed else OUTLIVED))
            except Exception as error:
                on_error(error)
            finally:
                self._tasks.remove(task)

        return asyncio.run_coroutine_threadsafe(run(), self._loop).cancel

    def _wait(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        done = concurrent.futures.Future[None]()

        async def run() -> None:
            await work()
            done.set_result(None)

        self._spawn(run, done.set_exception)
        done.result()
