"""The server's sampler, against transformers' logits processors."""

import math

import pytest
import torch
import transformers as hf

from pulse_peers.inference.interface import Sampling
from pulse_peers.inference.sampler import Sampler, pick

SIZE, DRAWS = 5000, 200
CASES = [
    Sampling(temperature=0.8),
    Sampling(top_k=3),
    Sampling(top_k=300, temperature=2),
    Sampling(top_k=10**30, top_p=0.5),
    Sampling(top_p=0),
    Sampling(top_p=0.9, temperature=0.3),
    Sampling(top_p=0.999, temperature=2),
    Sampling(top_p=0.7, top_k=400, temperature=1.5),
    Sampling(min_p=0.2),
    Sampling(min_p=0.001, top_p=0.8, top_k=4500),
    Sampling(repetition_penalty=1.7, top_p=0.9),
    Sampling(temperature=0, repetition_penalty=3),
]


def allowed(logits, s, prompt):
    steps = [hf.RepetitionPenaltyLogitsProcessor(float(s.repetition_penalty))]
    if not s.temperature:
        steps.append(hf.TopKLogitsWarper(1))
    else:
        steps += [hf.TemperatureLogitsWarper(float(s.temperature)), hf.MinPLogitsWarper(s.min_p)]
        steps += [hf.TopKLogitsWarper(s.top_k or SIZE), hf.TopPLogitsWarper(s.top_p)]
    return hf.LogitsProcessorList(steps)(torch.tensor([prompt]), logits[None].double())[0].softmax(0)


def test_each_row_of_a_mixed_batch_draws_from_its_own_distribution():
    logits = 2 * torch.randn(len(CASES), SIZE, generator=torch.Generator().manual_seed(0))
    prompts = logits.topk(5).indices.tolist()
    expected = [allowed(*row) for row in zip(logits, CASES, prompts, strict=True)]
    drawn = []
    # Even steps in place of random numbers give each token its share to within one draw.
    for step in range(DRAWS):
        samplers = [Sampler(s, 0, prompt) for s, prompt in zip(CASES, prompts, strict=True)]
        for sampler in samplers:
            sampler.uniform = lambda step=step: (step + 0.5) / DRAWS
        drawn.append([picked.token for picked in pick(logits, samplers)])
    for case, shares, tokens in zip(CASES, expected, torch.tensor(drawn).T, strict=True):
        counts = tokens.bincount(minlength=SIZE)
        assert not counts[shares == 0].any(), case
        assert (counts - DRAWS * shares).abs().max() <= 1.01, case


def test_penalties_count_what_was_written_and_a_bias_adds():
    logits = torch.tensor([[3.0, 2.2, 1.2, 0.0]])
    sampling = Sampling(temperature=0, presence_penalty=0.5, frequency_penalty=0.4, logit_bias={3: 1.5})
    sampler = Sampler(sampling, 0, [0, 0, 0])
    # Token 0 falls to 2.1, 1.7 and 1.3, token 1 to 1.3, and token 3 stands at 1.5.
    assert [pick(logits, [sampler])[0].token for _ in range(5)] == [0, 1, 0, 0, 3]


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(), Sampling(top_p=0.9, logprobs=2)])
def test_a_row_of_nan_is_marked_and_spoils_no_other(sampling):
    logits = torch.full((2, 300), math.nan)
    logits[1] = 100 * (torch.arange(300) == 7)
    bad, good = pick(logits, [Sampler(sampling, 0, [1]) for _ in range(2)])
    assert math.isnan(bad.sampled_logprob) and good[:2] == (7, 0)
