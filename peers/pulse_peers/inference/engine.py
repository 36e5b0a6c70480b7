"""The built-in engine: a transformers model whose weights are patched in place."""

import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from pulse_peers.inference.choice import Choice
from pulse_peers.inference.interface import Listener, Piece, RequestError, Sampling
from pulse_peers.inference.scheduler import Job, Limits, Scheduler
from pulse_swarm import sync
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.loading import check_fit, compute_dtype, load_model
from pulse_swarm.node.held_weights import HeldVersion, read_anchor, require_digest
from pulse_swarm.rl.decoder import make_decoder, row_bytes
from pulse_swarm.rl.linear import speed_up_decoding
from pulse_swarm.sync.checkpoint import map_patch
from pulse_swarm.tasks.task import Completion, Message, Task

# An update waits for running requests, so one that names no limit must still end soon.
DEFAULT_MAX_TOKENS = 1024
CACHE_SHARE = 0.7  # of free memory; the rest is for reading prompts and decoding patches
LEAST_CACHE_TOKENS = 2048


class Engine:
    """A `Follower` and a `Generator`. Every method may be called from any thread."""

    def __init__(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device | str,
        round: int,
        digest: bytes,
        limits: Limits | None = None,
        free_memory: Callable[[], int] | None = None,
    ) -> None:
        """`free_memory` is asked once the model is loaded, and batches are kept to what fits."""
        device = torch.device(device)
        self._limits = limits or Limits()
        self._tokenizer = ChatTokenizer(folder)
        model = load_model(folder, device, compute_dtype(device))
        speed_up_decoding(model)
        self._parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}
        check_fit(self._parameters, weights)
        # Decoding and hashing run on the host. With a copy there, only changed entries go to a GPU.
        self._mirror: dict[str, Tensor] | None = None
        if compute_dtype(device) == torch.bfloat16:
            self._mirror = {name: torch.empty_like(p, device="cpu") for name, p in self._parameters.items()}
        self._copy(weights)
        # Digests and patches work on the very memory that the model computes with.
        self._weights = {name: _bf16_view(parameter) for name, parameter in self._parameters.items()}
        require_digest(sync.digest(self._weights), HeldVersion(round, digest), "the weights given")

        if free_memory:
            per_row = row_bytes(model, 0)
            room = CACHE_SHARE * free_memory() - self._limits.batch * per_row
            fitting = max(LEAST_CACHE_TOKENS, int(room / max(1, row_bytes(model, 1) - per_row)))
            self._limits = replace(self._limits, cache_tokens=min(self._limits.cache_tokens, fitting))

        config = model.config.get_text_config()
        self._vocabulary: int = config.vocab_size
        longest = self._limits.cache_tokens
        self._context = min(getattr(config, "max_position_embeddings", None) or longest, longest)
        self.last_pause = 0.0
        """Seconds for which the last update kept the model from running."""
        self._one_version = threading.Lock()
        self._scheduler = Scheduler(lambda: make_decoder(model), HeldVersion(round, digest), self._limits)

    @property
    def version(self) -> HeldVersion:
        return self._scheduler.version

    @property
    def failure(self) -> Exception | None:
        """What has stopped the engine for good, such as a write that left the weights of no version."""
        return self._scheduler.failure

    @property
    def round(self) -> int:
        return self.version.round

    @property
    def digest(self) -> bytes:
        return self.version.digest

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        """Decode and verify a chain while requests go on, then scatter it between them."""
        version = HeldVersion(round, digest)
        with self._one_version:
            chain = list(map(map_patch, patches))
            prepared = sync.prepare(self._weights, chain, base_digest=self.digest, mirror=self._mirror)
            require_digest(prepared.result, version, "the patched weights")
            self.last_pause = self._scheduler.update(prepared.apply, version)

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        version = HeldVersion(round, digest)
        with self._one_version:
            weights = read_anchor(anchor, self._weights)
            require_digest(sync.digest(weights), version, f"the weights in {anchor}")
            self.last_pause = self._scheduler.update(lambda: self._copy(weights), version)

    def evaluate(self, task: Task) -> tuple[int, bytes, float]:
        """The accuracy of greedy answers on the held-out set. Requests go on meanwhile; updates wait."""
        examples = task.held_out()
        prompts = [self._tokenizer.encode_example(example) for example in examples]
        width = max(map(len, prompts)) + task.max_new_tokens
        # Half a batch at a time leaves the other half to clients.
        size = max(1, self.batch_size(width) // 2)
        sampling = Sampling(max_tokens=task.max_new_tokens, temperature=0)
        with self._one_version:
            completions = [
                completion
                for start in range(0, len(prompts), size)
                for completion in self._generate(prompts[start : start + size], sampling)
            ]
            return self.round, self.digest, task.accuracy(examples, completions)

    def batch_size(self, tokens: int) -> int:
        return max(1, min(self._limits.batch, self._limits.cache_tokens // tokens))

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def encode_chat(self, messages: Sequence[Message], continue_final_message: bool) -> list[int]:
        return self._tokenizer.encode_chat(messages, continue_final_message)

    def submit(
        self, prompts: Sequence[Sequence[int]], sampling: Sampling, listener: Listener
    ) -> Callable[[], None]:
        job = self._job(prompts, sampling, listener)
        self._scheduler.submit(job)

        def cancel() -> None:
            job.cancelled = True

        return cancel

    def close(self) -> None:
        """Stop after the current token. Unfinished requests and updates get an UnavailableError."""
        self._scheduler.close()

    def _copy(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name].bfloat16())
        for name, copy in (self._mirror or {}).items():
            copy.copy_(weights[name])

    def _generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        events: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
        self._scheduler.submit(self._job(prompts, sampling, events.put), always_queue=True)
        pieces: list[list[Piece]] = [[] for _ in prompts]
        unfinished = len(prompts)
        while unfinished:
            event = events.get()
            if isinstance(event, Exception):
                raise event
            pieces[event.choice].append(event)
            unfinished -= event.finish_reason is not None
        return [Completion("".join(p.text for p in row), [p.token for p in row]) for row in pieces]

    def _job(self, prompts: Sequence[Sequence[int]], sampling: Sampling, listener: Listener) -> Job:
        count = len(prompts) * sampling.n
        if count > self._limits.batch:
            raise RequestError(f"{count} choices were asked for. Ask for at most {self._limits.batch}.", "n")
        if not prompts or not all(prompts):
            raise RequestError("A prompt is empty. Give at least one token.", "prompt")
        if not all(min(prompt) >= 0 and max(prompt) < self._vocabulary for prompt in prompts):
            raise RequestError(f"Token ids run from 0 to {self._vocabulary - 1} for this model.", "prompt")
        longest, room = max(map(len, prompts)), min(self._context, self._limits.cache_tokens // count)
        limit = sampling.max_tokens or max(1, min(DEFAULT_MAX_TOKENS, room - longest))
        if longest + limit > room:
            raise RequestError(
                f"The prompt has {longest} tokens and up to {limit} may follow, but a choice of this request "
                f"has room for {room} in all. Shorten the prompt or lower max_tokens.",
                code="context_length_exceeded",
            )
        rows = [prompt for prompt in prompts for _ in range(sampling.n)]
        choices = [Choice(i, prompt, sampling, limit, self._tokenizer) for i, prompt in enumerate(rows)]
        return Job(rows, choices, limit, listener)


def _bf16_view(parameter: Tensor) -> Tensor:
    """An FP32 number that equals a BF16 one has that number as its high half, and zeros as its low half."""
    if parameter.dtype == torch.bfloat16:
        return parameter
    return parameter.unsqueeze(-1).view(torch.bfloat16)[..., 1]
