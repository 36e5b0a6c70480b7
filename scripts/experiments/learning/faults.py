"""Trainers that do not help: what each kind does in place of honest steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, get_args

import torch
from torch import Tensor

from pulse_swarm.loco.header import FRAME, HEADER, Header

Fault = Literal["idles", "noise", "resends", "copies", "negates"]
FAULTS: tuple[Fault, ...] = get_args(Fault)
# An honest step moves a typical weight by about this share of the learning rate.
USUAL_STEP = 0.25


def add_noise(weights: Mapping[str, Tensor], lr: float, inner_steps: int, claims: int) -> None:
    """About as large as a round's movement would be, had the trainer taken the steps that it claims."""
    for weight in weights.values():
        weight.add_(torch.randn_like(weight), alpha=USUAL_STEP * lr * (inner_steps * claims) ** 0.5)


def add_patch(
    weights: Mapping[str, Tensor], patch: Mapping[str, Tensor], inner_steps: int, claims: int
) -> None:
    """The last patch, once for every round's worth of steps that the trainer claims, and up to 8 times."""
    for name, moved in patch.items():
        weights[name].add_(moved, alpha=min(8, max(1, claims // inner_steps)))


def negate(weights: Mapping[str, Tensor], train: Callable[[], None]) -> None:
    """Train, and then move the weights just as far the other way."""
    before = {name: weight.clone() for name, weight in weights.items()}
    train()
    for name, weight in weights.items():
        weight.lerp_(before[name], 2.0)


def copy(originals: Sequence[Path], number: int, path: Path, claims: int) -> None:
    """Write another's contribution with its own claim, and without the last block so that the entries differ too."""
    data = originals[number % len(originals)].read_bytes()
    starts = [HEADER.size]
    while (end := starts[-1] + FRAME.size + FRAME.unpack_from(data, starts[-1])[0]) < len(data):
        starts.append(end)
    blocks = data[HEADER.size : starts[-1]] + FRAME.pack(0) if starts[1:] else data[HEADER.size :]
    path.write_bytes(replace(Header.unpack(data[: HEADER.size]), steps=claims).pack() + blocks)
