"""Builds the reports that go to the servers, cutting values and texts down to what the messages allow."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pulse_swarm.protocol import reports as r
from pulse_swarm.rl.metrics.samples import ScoredGroup

if TYPE_CHECKING:
    from pulse_swarm.loco import StepReport


def trainer_report(values: Mapping[str, Any], groups: Sequence[ScoredGroup]) -> r.TrainerReport:
    """From a "trained" event. The excerpts are the worst and the best completion of one of `groups`."""
    known = {
        key: _bounded(values[key]) for key in ("reward", *r.LEARNING_METRICS) if values.get(key) is not None
    }
    rewards = [(name[: r.MAX_REWARD_NAME], _bounded(mean)) for name, mean in values["rewards"].items()]
    spent = (min(r.MAX_MILLISECONDS, round(1000 * values["phase_seconds"][phase])) for phase in r.PHASES)
    metrics = r.RoundMetrics.model_validate(
        {
            "round": values["round"],
            "sent": values["sent"] if values["contribution_bytes"] else None,
            "milliseconds": tuple(spent),
            "rewards": tuple(rewards[: r.MAX_REWARDS]),
            "sources": tuple((name, _bounded(mean)) for name, mean in values.get("sources", {}).items()),
            **known,
        }
    )
    group = max(groups, key=lambda group: group.has_signal, default=None)
    return r.TrainerReport(metrics=metrics, steps=values["steps"], excerpts=_excerpts(group) if group else ())


def _excerpts(group: ScoredGroup) -> tuple[r.Excerpt, ...]:
    example, ranked = group.example, sorted(group.samples, key=lambda sample: sample.reward)
    excerpts = [
        r.Excerpt(
            prompt=_passage(example.messages[-1]["content"] + sample.observation),
            completion=_passage(example.prefill + sample.text),
            answer=_passage(example.answer),
            reward=_bounded(sample.reward),
            cut_off=sample.cut_off,
        )
        for sample in (ranked[0], ranked[-1])
    ]
    return tuple(dict.fromkeys(excerpts))


def _bounded(value: float) -> float:
    return max(-r.MAX_VALUE, min(r.MAX_VALUE, float(value)))


def _passage(text: str) -> str:
    """The middle gives way, since an answer comes at the end."""
    half = r.MAX_EXCERPT // 2 - 2
    short = text if len(text) <= r.MAX_EXCERPT else f"{text[:half]} … {text[-half:]}"
    return short.encode(errors="replace").decode()


def verdict_report(round: int, report: "StepReport") -> r.VerdictReport:
    # When a task is solved no one has anything to send, and that is no one's fault.
    empty = report.silent if 2 * len(report.silent) <= len(report.counted) else ()
    verdicts = [
        r.Verdict(
            peer=peer,
            left_out=report.left_out[peer][: r.MAX_REASON] if peer in report.left_out else None,
            clipped=peer in report.clipped,
            empty=peer in empty,
            agreement=report.agreement.get(peer),
            steps=report.work.get(peer, 0),
        )
        for peer in sorted({*report.counted, *report.left_out})
    ]
    return r.VerdictReport(round=round, verdicts=tuple(verdicts))
