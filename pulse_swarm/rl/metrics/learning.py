"""The metrics of one step, and their means over a round."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from pulse_swarm.rl.metrics.samples import ScoredGroup, mean_reward


@dataclass(frozen=True)
class StepStats:
    reward: float
    loss: float
    groups: Sequence[ScoredGroup] = ()
    entropy: float | None = None
    kl: float | None = None
    grad_norm: float | None = None


@dataclass(frozen=True)
class Learning:
    """Means over some steps. None where the steps did not measure it."""

    reward: float | None = None
    rewards: Mapping[str, float] = field(default_factory=dict)
    """Each by name, before its weight."""
    signal: float | None = None
    """The share of groups whose rewards differ."""
    length: float | None = None
    """Of a completion, in tokens."""
    cut_off: float | None = None
    """The share of completions that reached `max_new_tokens`."""
    entropy: float | None = None
    """In nats a token."""
    kl: float | None = None
    """From the base model, in nats a token."""
    grad_norm: float | None = None
    """Before clipping."""
    tool_calls: float | None = None
    """In an episode."""
    sources: Mapping[str, float] = field(default_factory=dict)
    """In a mix, the reward on each source that was drawn."""

    @classmethod
    def of(cls, steps: Sequence[StepStats]) -> "Learning":
        groups = [group for step in steps for group in step.groups]
        samples = [sample for group in groups for sample in group.samples]
        names = dict.fromkeys(name for sample in samples for name in sample.rewards)
        sources = sorted({group.example.source for group in groups} - {""})
        return cls(
            reward=_mean(step.reward for step in steps),
            rewards={name: _named_reward(groups, name) for name in names},
            signal=_mean(group.has_signal for group in groups),
            length=_mean(sample.length for sample in samples),
            cut_off=_mean(sample.cut_off for sample in samples),
            entropy=_mean(step.entropy for step in steps),
            kl=_mean(step.kl for step in steps),
            grad_norm=_mean(step.grad_norm for step in steps),
            tool_calls=_mean(sample.tool_calls for sample in samples),
            sources={
                name: mean_reward([group for group in groups if group.example.source == name])
                for name in sources
            },
        )

    def describe(self) -> str:
        """All but the total reward, for a line of a log."""
        named = [f"{name} {mean:.2f}" for name, mean in self.rewards.items()] if len(self.rewards) > 1 else []
        metrics = (
            ("signal in {:.0%} of groups", self.signal),
            ("length {:.1f}", self.length),
            ("{:.2f} tool calls", self.tool_calls),
            ("{:.0%} cut off", self.cut_off),
            ("entropy {:.3g}", self.entropy),
            ("KL {:.3g}", self.kl),
            ("gradient norm {:.3g}", self.grad_norm),
        )
        return ", ".join(named + [form.format(value) for form, value in metrics if value is not None])


def _named_reward(groups: Sequence[ScoredGroup], name: str) -> float:
    known = [
        (s.rewards[name], group.stands_for) for group in groups for s in group.samples if name in s.rewards
    ]
    return fmean([reward for reward, _ in known], [weight for _, weight in known])


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
