"""A round's figures and verdicts, as the messages that hubs take. Whatever the values, they fit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pulse_swarm.protocol import reports as r
from pulse_swarm.protocol.requests import MAX_REWARD
from pulse_swarm.rl.metrics.learning import Learning
from pulse_swarm.rl.metrics.samples import ScoredGroup

if TYPE_CHECKING:
    from pulse_swarm.loco import StepReport


def learning_report(
    round: int, steps: int, learning: Learning, groups: Sequence[ScoredGroup]
) -> r.TellLearning:
    """Its excerpts are the worst and the best completion of one of `groups`, where they differ if any do."""
    known = {
        key: _bounded(value) for key in r.LEARNING_FIGURES if (value := getattr(learning, key)) is not None
    }
    rewards = [(name[: r.MAX_REWARD_NAME], _bounded(mean)) for name, mean in learning.rewards.items()]
    figures = r.RoundLearning.model_validate(
        {"round": round, "rewards": tuple(rewards[: r.MAX_REWARDS]), **known}
    )
    group = max(groups, key=lambda group: group.has_signal, default=None)
    return r.TellLearning(learning=figures, steps=steps, excerpts=_excerpts(group) if group else ())


def _excerpts(group: ScoredGroup) -> tuple[r.Excerpt, ...]:
    example, ranked = group.example, sorted(group.samples, key=lambda sample: sample.reward)
    excerpts = [
        r.Excerpt(
            prompt=_passage(example.messages[-1]["content"]),
            completion=_passage(example.prefill + sample.text),
            answer=_passage(example.answer),
            reward=_bounded(sample.reward),
            cut_off=sample.cut_off,
        )
        for sample in (ranked[0], ranked[-1])
    ]
    return tuple(dict.fromkeys(excerpts))


def _bounded(value: float) -> float:
    return max(-MAX_REWARD, min(MAX_REWARD, float(value)))


def _passage(text: str) -> str:
    """The middle gives way, since an answer comes at the end."""
    half = r.MAX_EXCERPT // 2 - 2
    short = text if len(text) <= r.MAX_EXCERPT else f"{text[:half]} … {text[-half:]}"
    return short.encode(errors="replace").decode()


def verdict_report(round: int, report: "StepReport") -> r.TellVerdicts:
    # When a task is solved no one has anything to send, and that is no one's fault.
    empty = report.silent if 2 * len(report.silent) <= len(report.counted) else ()
    verdicts = [
        r.Verdict(
            peer=peer,
            left_out=report.left_out[peer][: r.MAX_REASON] if peer in report.left_out else None,
            clipped=peer in report.clipped,
            empty=peer in empty,
            agreement=report.agreement.get(peer),
        )
        for peer in sorted({*report.counted, *report.left_out})
    ]
    return r.TellVerdicts(round=round, verdicts=tuple(verdicts))
