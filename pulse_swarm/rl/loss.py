"""The GRPO objective: group-normalised advantages and a clipped, token-level loss."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from pulse_swarm.rl.logprobs import LogprobReader
from pulse_swarm.rl.rollouts import Rollout

# The clip leaves a ratio free where the advantage is negative, so one stale or forged token could
# outweigh a whole step. Past this it has no gradient.
MAX_RATIO = 3.0
# Keeps an exponential, and the square of its gradient, finite.
_MAX_EXPONENT = 20.0


def group_advantages(rewards: Sequence[float], group_size: int) -> list[float]:
    """Each reward's distance from its group's mean, in standard deviations. Exactly 0 where all agree.

    NaN stands for a completion that no reward scored. It is left out of its group, and its advantage is 0.
    """
    groups = torch.tensor(rewards, dtype=torch.float64).view(-1, group_size)
    scored = ~groups.isnan()
    groups = groups - groups.gather(1, scored.int().argmax(1, keepdim=True))
    gaps = (groups - groups.nanmean(1, keepdim=True)).nan_to_num()
    deviations = (gaps.square().sum(1, keepdim=True) / (scored.sum(1, keepdim=True) - 1).clamp(min=1)).sqrt()
    return (gaps / (deviations + 1e-4)).flatten().tolist()


def entropy(rollouts: Sequence[Rollout]) -> float:
    """Estimate the entropy from the sampled tokens, which is unbiased and needs no pass over the vocabulary."""
    return 0.0 - fmean(logprob for rollout in rollouts for logprob in rollout.logprobs)


def mean_kl(rollouts: Sequence[Rollout], base: Tensor) -> float:
    """The sampling policy's KL from the base model, given the tokens' log-probabilities under that model."""
    sampled = base.new_tensor([logprob for rollout in rollouts for logprob in rollout.logprobs])
    return _kl(sampled, base).mean().item()


def _kl(logprobs: Tensor, base: Tensor) -> Tensor:
    gap = (base - logprobs).clamp(max=_MAX_EXPONENT)
    return gap.exp() - gap - 1


@dataclass(frozen=True)
class Objective:
    clip_low: float = 0.2
    clip_high: float = 0.28
    kl_coefficient: float = 0.0

    def losses(
        self, logprobs: Tensor, sampled: Tensor, advantages: Tensor, base: Tensor | None = None
    ) -> Tensor:
        """Each token's loss, from its log-probability now, when it was sampled, and under the base model."""
        ratio = (logprobs - sampled).clamp(max=_MAX_EXPONENT).exp().clamp(max=MAX_RATIO)
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        losses = -torch.minimum(ratio * advantages, clipped * advantages)
        if base is None:
            return losses
        return losses + self.kl_coefficient * _kl(logprobs, base)

    def backward_on_policy(
        self, logprobs: Tensor, rollouts: Sequence[Rollout], advantages: Sequence[float]
    ) -> float:
        """As `backward`, through the very forward passes that sampled the rollouts."""
        lengths = torch.tensor([len(rollout.tokens) for rollout in rollouts], device=logprobs.device)
        losses = self.losses(logprobs, logprobs.detach(), logprobs.new_tensor(advantages)[:, None])
        loss = losses[torch.arange(logprobs.shape[1], device=logprobs.device) < lengths[:, None]].mean()
        if any(advantages):
            loss.backward()
        return loss.item()

    def backward(
        self,
        reader: LogprobReader,
        rollouts: Sequence[Rollout],
        advantages: Sequence[float],
        base: Tensor | None,
    ) -> float:
        """Add the gradient of the mean loss over all completion tokens to the parameters'. Returns that loss."""
        token_count = sum(len(rollout.tokens) for rollout in rollouts)
        # A rollout with no advantage counts in the mean, but with no KL its loss and gradient are exactly zero.
        useful = [pair for pair in zip(rollouts, advantages, strict=True) if pair[1] or base is not None]
        tokens = torch.tensor(
            [(logprob, advantage) for rollout, advantage in useful for logprob in rollout.logprobs]
        )
        total = 0.0
        for places, logprobs in reader.chunks([rollout for rollout, _ in useful]):
            tokens = tokens.to(places.device)
            losses = self.losses(
                logprobs, tokens[places, 0], tokens[places, 1], None if base is None else base[places]
            )
            loss = losses.sum() / token_count
            loss.backward()
            total += loss.item()
        return total
