"""What sampling asks of a GPU."""

import pytest
import torch

from pulse_swarm.models.loading import load_model
from pulse_swarm.rl.decoder import make_decoder, row_bytes
from pulse_swarm.rl.logprobs import LogprobReader
from pulse_swarm.rl.rollouts import sample
from tests.rl.architectures import save_architecture

SLOTS, LIMIT = 4, 4


class Counting:
    """Notes, for each token, how many rows got one and how many had joined by then."""

    def __init__(self, decoder):
        self._decoder, self.step = decoder, decoder.step
        self.batches, self._rows, self._joined = [], 0, 0

    def add(self, prompts):
        self._rows, self._joined = self._rows + len(prompts), self._joined + len(prompts)
        return self._decoder.add(prompts)

    def keep(self, rows):
        self.batches.append((self._rows, self._joined))
        self._rows = len(rows)
        self._decoder.keep(rows)


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_text", "lfm2", "gemma4_text"])
@torch.no_grad()
def test_a_token_costs_one_wait_and_the_batch_stays_full(kind, card, tmp_path):
    model = load_model(save_architecture(kind, tmp_path), torch.device("cuda"), torch.bfloat16)
    prompts = [list(range(10, 10 + length)) for length in (3, 9, 5) for _ in range(3)]
    decoder, generator = Counting(make_decoder(model)), torch.Generator().manual_seed(0)
    with card.counting() as counts:
        rollouts, _ = sample(decoder, prompts, LIMIT, range(0, 512, 3), 1.0, generator, lambda _: SLOTS)
    assert len({len(rollout.tokens) for rollout in rollouts}) > 2
    assert counts["syncs"] == len(decoder.batches)
    assert counts["bytes_down"] == 8 * sum(len(rollout.tokens) for rollout in rollouts)
    assert {rows for rows, joined in decoder.batches if joined < len(prompts)} == {SLOTS}
    sampled = torch.tensor([logprob for rollout in rollouts for logprob in rollout.logprobs])
    assert (LogprobReader(model, 1.0, 4096).logprobs(rollouts).cpu() - sampled).abs().mean() < 0.05


@torch.no_grad()
def test_rows_take_no_more_memory_than_is_set_aside_for_them(card, tmp_path):
    model = load_model(save_architecture("llama", tmp_path), torch.device("cuda"), torch.bfloat16)
    with card.leaving(int(16 * row_bytes(model, 30 + 34) / 0.9)):
        rollouts, _ = sample(make_decoder(model), [[5, 6, 7] * 10] * 16, 34, (), 1.0, torch.Generator())
    assert {len(rollout.tokens) for rollout in rollouts} == {34}
