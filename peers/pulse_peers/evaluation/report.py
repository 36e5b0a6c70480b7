"""What `evaluate` prints."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean, harmonic_mean
from typing import Any

from pulse_peers.evaluation.measuring import Measurements, accuracy
from pulse_peers.evaluation.subject import Subject
from pulse_peers.terminal import quoted
from pulse_swarm.rl.metrics.advice import likely_cause
from pulse_swarm.rl.metrics.learning import Learning, StepStats

WEAK_SIGNAL = 0.1
_Z = 1.96


def as_json(subject: Subject, measured: Measurements) -> dict[str, Any]:
    config, sampled = subject.config, Learning.of([measured.sampled])
    has_tools = any(task.toolbox and task.toolbox.functions for task in subject.task.sources.values())
    return {
        "version": 1,
        "model": subject.name,
        "task": subject.task.name,
        "max_new_tokens": subject.task.max_new_tokens,
        "held_out": _held_out(measured.held_out),
        "sampled": {
            "prompts": len(measured.sampled.groups),
            "group_size": config.group_size,
            "temperature": config.temperature,
            **_known(sampled),
            "longest": max(sample.length for group in measured.sampled.groups for sample in group.samples),
        },
        "completions": list(_completions(measured.sampled)),
        "lr": config.lr,
        "steps": list(map(_known, measured.steps)),
        "held_out_after": measured.after and _held_out(measured.after),
        "advice": list(_advice(sampled, measured.thinks, has_tools)),
    }


def _known(learning: Learning) -> dict[str, Any]:
    return {key: value for key, value in asdict(learning).items() if value is not None}


def _held_out(stats: StepStats) -> dict[str, Any]:
    learning, by_source = Learning.of([stats]), defaultdict(list)
    for group in stats.groups:
        by_source[group.example.source].append(group)
    accuracies = {name: accuracy(groups) for name, groups in by_source.items()}
    # A plain mean of the sources is as precise as the accuracy on so many prompts.
    share, count = fmean(accuracies.values()), len(by_source) * harmonic_mean(map(len, by_source.values()))
    # Wilson's interval, which stays honest at 0 of 24.
    middle = (share * count + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(share * (1 - share) * count + _Z**2 / 4) / (count + _Z**2)
    interval = [max(0.0, middle - half), min(1.0, middle + half)]
    rest = {key: getattr(learning, key) for key in ("reward", "rewards", "length", "cut_off")}
    sources = {name: value for name, value in accuracies.items() if name}
    return {"prompts": len(stats.groups), "accuracy": share, "interval": interval, "sources": sources, **rest}


def _completions(stats: StepStats) -> Iterator[dict[str, Any]]:
    """Of two prompts, if possible with signal: the best completion, and the worst if it differs."""
    for group in sorted(stats.groups, key=lambda group: not group.has_signal)[:2]:
        best, *_, worst = sorted(group.samples, key=lambda sample: -sample.reward)
        shown = [best, worst] if worst.text != best.text else [best]
        yield {
            "prompt": group.example.messages[-1]["content"] + best.observation,
            "answer": group.example.answer,
            "samples": [{"completion": s.text, "reward": s.reward, "cut_off": s.cut_off} for s in shown],
        }


def _advice(sampled: Learning, thinks: bool, has_tools: bool) -> Iterator[str]:
    signal, cut_off = sampled.signal or 0.0, sampled.cut_off or 0.0
    # A task whose answers are a token or two cuts every completion off on purpose.
    is_cut = cut_off >= 0.25 and (sampled.length or 0) > 8
    if not signal:
        yield f"There is no learning signal: no prompt's completions differ in reward. {likely_cause(sampled)}"
    elif signal < WEAK_SIGNAL:
        yield (
            f"Only {signal:.0%} of groups give a gradient, so most sampling is wasted. "
            "Try a larger group_size, or prompts that the model sometimes gets right and sometimes wrong."
        )
    if has_tools and sampled.tool_calls == 0:
        yield "The model never called a tool. Ask for that in data.instruction, or use a larger model."
    if is_cut and signal:
        yield f"{cut_off:.0%} of completions are cut off. Raise max_new_tokens, or ask for shorter answers."
    if is_cut and thinks:
        yield (
            "This model thinks before it answers, and a thought that is cut off earns nothing. "
            "To turn that off, set chat_template_kwargs = { enable_thinking = false }."
        )


def as_text(report: dict[str, Any]) -> Iterator[str]:
    sampled = report["sampled"]
    yield f"{report['model']!r} on {report['task']!r}"
    for shown in report["completions"]:
        yield ""
        yield quoted("prompt", shown["prompt"])
        yield quoted("answer", shown["answer"])
        yield from (quoted(f"earns {s['reward']:.2g}", s["completion"]) for s in shown["samples"])
    yield ""
    yield f"Held-out accuracy {_accuracy(report['held_out'])}."
    yield from (quoted(name, f"{share:.3f}") for name, share in report["held_out"]["sources"].items())
    yield f"Sampled {sampled['group_size']} completions of each of {sampled['prompts']} training prompts:"
    named = ", ".join(f"{name} {mean:.3f}" for name, mean in sampled["rewards"].items())
    yield quoted("reward", f"{sampled['reward']:.3f} ({named})")
    if "tool_calls" in sampled:
        yield quoted("tools", f"{sampled['tool_calls']:.2f} calls an episode")
    yield quoted("signal", f"rewards differ in {sampled['signal']:.0%} of groups")
    yield quoted(
        "tokens",
        f"{sampled['length']:.1f} on average, {sampled['longest']} at most; "
        f"{sampled['cut_off']:.0%} cut off at {report['max_new_tokens']}",
    )
    if after := report["held_out_after"]:
        yield f"After {len(report['steps'])} steps at lr {report['lr']:g}, held-out accuracy {_accuracy(after)}."
    yield from report["advice"]


def _accuracy(held_out: dict[str, Any]) -> str:
    low, high = held_out["interval"]
    return f"{held_out['accuracy']:.3f} on {held_out['prompts']} prompts, greedy (95% interval {low:.2f} to {high:.2f})"
