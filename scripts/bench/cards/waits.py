"""Sampling 64 completions of mixed lengths in 16 rows, with a narrow model of 28 layers."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import torch

from pulse_swarm.models.loading import load_model
from pulse_swarm.rl.decoder import make_decoder
from pulse_swarm.rl.rollouts import sample
from scripts.gpu_check.machine import write_model
from scripts.gpu_check.sampling import END, Scripted, mixed_work
from tests.gpu.simulated.card import card

ROWS, LONGEST = 16, 16


@torch.no_grad()
def run(folder: Path) -> None:
    write_model(Namespace(model=folder, width=48, vocabulary=300, layers=28))
    model = load_model(folder, torch.device("cuda"), torch.bfloat16)
    prompts, lengths = mixed_work(range(1, 300), 8, 8, LONGEST)
    batches: list[tuple[int, bool]] = []

    class Counting(Scripted):
        def keep(self, rows: Sequence[int]) -> None:
            batches.append((len(self._left), bool(self._waiting)))
            super().keep(rows)

    decoder = Counting(make_decoder(model), lengths)
    with card.counting() as counts:
        sample(decoder, prompts, LONGEST, [END], 1.0, torch.Generator(), lambda _: ROWS)
    busy = [rows for rows, waiting in batches if waiting]
    print(f"- host syncs a token: {counts['syncs'] / len(batches):.2f}")
    print(f"- operator calls a token, reading prompts included: {counts['operators'] / len(batches):,.0f}")
    print(f"- useful slots while prompts wait: {sum(busy) / (ROWS * len(busy)):.0%}")
