"""The built-in engine: a transformers model whose weights are patched in place."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from pulse_peers.inference.batch import Batch, Job
from pulse_peers.inference.choice import Choice
from pulse_peers.inference.generation import answer
from pulse_peers.inference.interface import Listener, RequestError, Sampling
from pulse_peers.inference.scheduler import Limits, Scheduler
from pulse_peers.inference.swap import Swap
from pulse_swarm import sync
from pulse_swarm.models import adapters
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.models.loading import check_fit, compute_dtype, load_model
from pulse_swarm.node.held_weights import HeldVersion, read_anchor, require_digest
from pulse_swarm.node.memory import free_host_memory
from pulse_swarm.rl.decoder import row_bytes
from pulse_swarm.rl.linear import speed_up_decoding
from pulse_swarm.sync.checkpoint import map_patch
from pulse_swarm.tasks.task import Message, Task

# Room in the cache is set aside for a request's limit, so one that names none gets this.
DEFAULT_MAX_TOKENS = 1024
CACHE_SHARE = 0.7  # of free memory; the rest is for reading prompts and decoding patches
LEAST_CACHE_TOKENS = 2048
# A GPU takes about as long over a token for many rows as for few. 256 is all the groups that trainers may ask for.
GPU_LIMITS = Limits(batch=256, cache_tokens=1 << 19)
_SLICE_CHARACTERS = 16_384


class Engine:
    """Generates text, and moves from one version of the weights to the next. Any thread may call any method."""

    ready = True

    def __init__(
        self,
        folder: Path,
        weights: Mapping[str, Tensor],
        device: torch.device | str,
        round: int,
        digest: bytes,
        limits: Limits | None = None,
        free_memory: Callable[[], int] | None = None,
        adapter: Path | None = None,
    ) -> None:
        """`free_memory` is asked once the model is loaded, and batches are kept to what fits.

        If the run trains the LoRA `adapter`, then `weights` are that adapter's, and the model stays as it is.
        """
        device = torch.device(device)
        self._limits = limits or (GPU_LIMITS if device.type == "cuda" and free_memory else Limits())
        self._tokenizer = ChatTokenizer(folder)
        model = load_model(folder, device, compute_dtype(device))
        speed_up_decoding(model)
        trained = adapters.attach(model, adapter) if adapter else dict(model.named_parameters())
        self._parameters = {name: parameter.detach() for name, parameter in trained.items()}
        check_fit(self._parameters, weights)
        # Decoding and hashing run on the host. With a copy there, only changed entries go to a GPU.
        self._mirror: dict[str, Tensor] | None = None
        if compute_dtype(device) == torch.bfloat16:
            # Some models keep a few parameters in FP32, and those hold BF16 values too.
            self._mirror = {
                name: torch.empty(p.shape, dtype=torch.bfloat16) for name, p in self._parameters.items()
            }
        self._copy(weights)
        # Digests and patches work on the very memory that the model computes with.
        self._weights = {name: _bf16_view(parameter) for name, parameter in self._parameters.items()}
        require_digest(sync.digest(self._weights), HeldVersion(round, digest), "the weights given")

        if free_memory:
            per_row = row_bytes(model, 0)
            per_token = max(1, row_bytes(model, 1) - per_row)
            self._limits = _fitted(self._limits, CACHE_SHARE * free_memory(), per_row, per_token)

        config = model.config.get_text_config()
        self._vocabulary: int = config.vocab_size
        longest = min(self._limits.cache_tokens, Limits.cache_tokens)
        self._context = min(getattr(config, "max_position_embeddings", None) or longest, longest)
        self.last_pause = 0.0
        """Seconds for which the last update kept the model from running."""
        self._one_version = threading.Lock()
        self._scheduler = Scheduler(partial(Batch, model), HeldVersion(round, digest), self._limits)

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

    async def start(self) -> None:
        """Unlike vLLM, this engine answers from the moment that it is made."""

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        """Decode and verify the patches while requests go on, and then write their changes between two tokens."""
        version = HeldVersion(round, digest)
        with self._one_version:
            mapped = list(map(map_patch, patches))
            with nullcontext() if self._mirror else self._scheduler.holding_still():
                prepared = sync.prepare(self._weights, mapped, base_digest=self.digest, mirror=self._mirror)
            require_digest(prepared.result, version, "the patched weights")
            # Running requests finish on their old versions, whose entries may take up to a byte a parameter.
            room = min(sum(weight.numel() for weight in self._weights.values()), free_host_memory() // 2)
            swap = Swap.within(room, self._weights, prepared.changes())
            self.last_pause = self._scheduler.update(prepared.apply, version, swap, room)

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        version = HeldVersion(round, digest)
        with self._one_version:
            weights = read_anchor(anchor, self._weights)
            require_digest(sync.digest(weights), version, f"the weights in {anchor}")
            self.last_pause = self._scheduler.update(lambda: self._copy(weights), version)

    def evaluate(self, task: Task) -> tuple[int, bytes, dict[str, float]]:
        """Each source's accuracy, by greedy answers to its held-out set. Requests and updates go on meanwhile."""
        examples = task.held_out()
        with ExitStack() as stack:
            with self._one_version:
                batch = stack.enter_context(self._scheduler.pinned())
            submit = partial(self.submit, batch=batch)
            completions = answer(examples, task, self._tokenizer, self.batch_size, submit)
        return *batch.version, task.accuracies(examples, completions)

    def batch_size(self, tokens: int) -> int:
        """The most choices that one request may ask for, if each has so many tokens with its prompt."""
        return max(1, min(self._limits.batch, self._limits.cache_tokens // tokens))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._refuse_far_too_long(text)
        return self._tokenizer.encode(text, add_special_tokens)

    def encode_chat(
        self, messages: Sequence[Message], continue_final_message: bool, options: Mapping[str, object]
    ) -> list[int]:
        texts = (text for message in messages for text in message.values())
        self._refuse_far_too_long(" ".join([*texts, *map(str, options.values())]))
        return self._tokenizer.encode_chat(messages, continue_final_message, options)

    def submit(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: Sampling,
        listener: Listener,
        batch: Batch | None = None,
    ) -> Callable[[], None]:
        """Queue a request, for the newest version or else for that of `batch`. Returns a function that cancels it."""
        job = replace(self._job(prompts, sampling, listener), batch=batch)
        self._scheduler.submit(job)
        return partial(setattr, job, "cancelled", True)

    def close(self) -> None:
        """Stop after the current token. Unfinished requests and updates get an UnavailableError."""
        self._scheduler.close()

    def _copy(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self._parameters.items():
            parameter.copy_(weights[name].bfloat16())
        for name, copy in (self._mirror or {}).items():
            copy.copy_(weights[name])

    def _refuse_far_too_long(self, text: str) -> None:
        """Tokenizing takes hundreds of bytes a character, so a long text is first counted in slices."""
        if len(text) <= _SLICE_CHARACTERS:
            return
        count = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            count += len(self._tokenizer.encode(text[start : start + _SLICE_CHARACTERS]))
            if count > 2 * self._context:  # the count is rough, and a template may leave earlier thoughts out
                message = f"The prompt has far more than the {self._context} tokens that fit. Shorten it."
                raise RequestError(message, code="context_length_exceeded")

    def _job(self, prompts: Sequence[Sequence[int]], sampling: Sampling, listener: Listener) -> Job:
        count = len(prompts) * sampling.n
        if count > self._limits.batch:
            raise RequestError(f"{count} choices were asked for. Ask for at most {self._limits.batch}.", "n")
        if not prompts or not all(prompts):
            raise RequestError("A prompt is empty. Give at least one token.", "prompt")
        for param, ids in {"prompt": [*chain(*prompts)], "logit_bias": [*sampling.logit_bias]}.items():
            if ids and not 0 <= min(ids) <= max(ids) < self._vocabulary:
                raise RequestError(f"Token ids run from 0 to {self._vocabulary - 1} for this model.", param)
        longest, room = max(map(len, prompts)), min(self._context, self._limits.cache_tokens // count)
        limit = sampling.max_tokens
        if limit is None:
            limit = max(1, min(DEFAULT_MAX_TOKENS, room - longest))
        # lm-eval scores a prompt that fills the context, and the one token that follows is never read.
        if longest + limit > room + (sampling.echo and limit == 1):
            raise RequestError(
                f"The prompt has {longest} tokens and up to {limit} may follow, but a choice of this request "
                f"has room for {room} in all. Shorten the prompt or lower max_tokens.",
                code="context_length_exceeded",
            )
        rows = [prompt for prompt in prompts for _ in range(sampling.n)]
        choices = [Choice(i, prompt, sampling, limit, self._tokenizer) for i, prompt in enumerate(rows)]
        return Job(choices, sampling, limit, listener)


def _fitted(limits: Limits, room: float, per_row: int, per_token: int) -> Limits:
    """The limits, lowered to what so many bytes hold."""
    batch = min(limits.batch, max(Limits.batch, int(room / 4 / per_row)))
    tokens = max(LEAST_CACHE_TOKENS, int((room - batch * per_row) / per_token))
    return replace(limits, batch=batch, cache_tokens=min(limits.cache_tokens, tokens))


def _bf16_view(parameter: Tensor) -> Tensor:
    """An FP32 number that equals a BF16 one has that number as its high half, and zeros as its low half."""
    if parameter.dtype == torch.bfloat16:
        return parameter
    return parameter.unsqueeze(-1).view(torch.bfloat16)[..., 1]
