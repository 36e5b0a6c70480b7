"""Estimates of the GPU memory, host memory and disk that each kind of peer needs."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

from pulse_swarm.models.driver import CONTEXT_BYTES, SPARE_BYTES
from pulse_swarm.node.disk_needs import VERIFIER_BYTES_PER_PARAMETER
from pulse_swarm.protocol.exchanges import ExchangeRules
from pulse_swarm.rl.arrangement import Arrangement

Place = Literal["device", "host", "disk"]

# In bytes a parameter.
BF16, FP32 = 2, 4
OPTIMIZER = {"adamw": 8, "adamw8bit": 2}
REPLICA, ERROR_BUFFER = 8, 4
BF16_COPIES = 4  # the current and the last sealed BF16 weights, which are never on a GPU
CODING = 1  # decoded contributions and a patch, always in host memory; a dithered trainer needs half

# For blocks under way, and on a GPU a chunk of logits and one sequence's activations.
WORKING_BYTES = 10**9

PROMPT_TOKENS = 256
ENOUGH_ROWS = 128  # to keep a GPU busy


class MemoryNeeds(NamedTuple):
    gpu: int
    host: int
    disk: int


@dataclass(frozen=True)
class Workload:
    """The sizes of a model and of a training step that decide how much memory a trainer needs."""

    parameters: int
    exchange: ExchangeRules
    embeddings: int
    """The parameters in tables of embeddings, whose optimizer state is always FP32."""
    largest: int
    """The largest tensor's parameters."""
    token_bytes: int
    """The KV cache's bytes for one token."""
    rows: int = 64
    new_tokens: int = 1024

    @classmethod
    def guess(cls, parameters: int, exchange: ExchangeRules) -> Self:
        """From the parameter count alone, assuming the shape and the vocabulary of a Qwen model."""
        width = 1536 * math.sqrt(parameters / 1.54e9)
        table = int(min(152_000 * width, 0.3 * parameters))
        return cls(parameters, exchange, table, table, int(32 * width))

    def measured(self, shapes: Mapping[str, Sequence[int]], tied: Collection[str] = ()) -> Self:
        """Replace the guessed sizes by those of the model's real tensors."""
        sizes = {name: math.prod(shape) for name, shape in shapes.items() if name not in tied}
        tables = sum(size for name, size in sizes.items() if "embed" in name or "wte" in name)
        cached = sum(
            shape[0] for name, shape in shapes.items() if name.endswith(("k_proj.weight", "v_proj.weight"))
        )
        return replace(
            self,
            embeddings=tables,
            largest=max(sizes.values()),
            token_bytes=BF16 * cached or self.token_bytes,
        )

    def needs(self, arrangement: Arrangement | None, optimizer: str, place: Place) -> MemoryNeeds:
        """`arrangement` is None on a CPU. `place` is where the exchange keeps its state."""
        half, whole = BF16 * self.parameters, FP32 * self.parameters
        state = whole + OPTIMIZER[optimizer] * self.parameters
        state += (OPTIMIZER["adamw"] - OPTIMIZER[optimizer]) * self.embeddings
        # The output layer's gradient, and the one from a chunk of logits that is being added to it.
        model = half + WORKING_BYTES + 2 * BF16 * self.largest
        learner = {
            None: (0, half + whole + state, 0),  # a CPU sets aside the half that rounding takes off
            "device": (model + whole + state, 0, 0),
            "split": (model + whole, half + state, 0),
            "host": (model, half + state, 0),
            "disk": (model, half, state),
        }[arrangement]
        gpu, host, disk = exchange_needs(self.parameters, self.exchange)[place]
        return MemoryNeeds(gpu + learner[0], host + learner[1], disk + learner[2])

    def sampling_bytes(self, arrangement: Arrangement, optimizer: str, place: Place) -> int:
        """The GPU memory needed to sample a whole step at once. No gradients are held meanwhile."""
        gradients = FP32 * self.parameters if arrangement in ("device", "split") else 0
        caches = min(self.rows, ENOUGH_ROWS) * (PROMPT_TOKENS + self.new_tokens) * self.token_bytes
        return (
            self.needs(arrangement, optimizer, place).gpu
            - gradients
            - 2 * BF16 * self.largest
            + int(1.25 * caches)
        )


def outer_state_needs(parameters: int, state: int = REPLICA) -> dict[Place, MemoryNeeds]:
    """What each place needs, fastest first, for `state` bytes a parameter of FP32 state."""
    host, fp32, bf16 = CODING * parameters + WORKING_BYTES, state * parameters, BF16_COPIES * parameters
    return {
        "device": MemoryNeeds(fp32, host + bf16, 0),
        "host": MemoryNeeds(0, host + bf16 + fp32, 0),
        "disk": MemoryNeeds(0, host, bf16 + fp32),
    }


def exchange_needs(parameters: int, exchange: ExchangeRules) -> dict[Place, MemoryNeeds]:
    """The same for a trainer. A dithered one keeps only the sealed BF16 weights, and never on the GPU."""
    if exchange.trainers_step:
        return outer_state_needs(parameters, REPLICA + ERROR_BUFFER)
    host, sealed = CODING * parameters // 2 + WORKING_BYTES, BF16 * parameters
    return {"host": MemoryNeeds(0, host + sealed, 0), "disk": MemoryNeeds(0, host, sealed)}


def serving_needs(parameters: int, on_gpu: bool) -> MemoryNeeds:
    """A CPU holds FP32 weights. A GPU holds BF16 ones, and the host a copy of them."""
    size = (BF16 if on_gpu else FP32) * parameters + WORKING_BYTES
    return MemoryNeeds(size if on_gpu else 0, size, 0)


def verifying_needs(parameters: int) -> MemoryNeeds:
    """What verifying adds to a peer of another role, which keeps the verifier's state on disk."""
    return MemoryNeeds(0, CODING * parameters + WORKING_BYTES, VERIFIER_BYTES_PER_PARAMETER * parameters)


def card_bytes(needed: int) -> int:
    """The size of the smallest GPU on which torch can allocate `needed` bytes."""
    return needed + CONTEXT_BYTES + SPARE_BYTES
