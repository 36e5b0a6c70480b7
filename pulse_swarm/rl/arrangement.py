"""Where a trainer with a GPU keeps its state. Only the model's BF16 weights have to be on the GPU."""

from typing import Literal

Arrangement = Literal["device", "split", "host", "disk"]

# The fastest comes first.
ARRANGEMENTS: dict[Arrangement, str] = {
    "device": "master weights, gradients and optimizer on the GPU",
    "split": "gradients on the GPU; master weights and optimizer in host memory",
    "host": "master weights, gradients and optimizer in host memory",
    "disk": "gradients in host memory; master weights and optimizer on disk",
}
