"""The owner's changes that explain a turn in a run's curves."""

from collections.abc import Iterator
from typing import Any

from pulse_peers.monitor.watching.text import line
from pulse_swarm.protocol.records import Commit

MAX_EVENTS = 200  # the newest


def events_of(commit: Commit) -> Iterator[dict[str, Any]]:
    """Each has the first round that it affects."""
    if not commit.amendment:
        return
    change, round = commit.amendment.body, commit.round
    if change.rollback:
        yield {
            "round": round,
            "kind": "rollback",
            "text": f"back to the weights of round {change.rollback.round}",
        }
    if change.lr is not None:
        yield {"round": round + 1, "kind": "rate", "text": f"lr {change.lr:g}"}
    if change.rule:
        yield {
            "round": round + 1,
            "kind": "rate",
            "text": f"it follows a crowd of up to {change.rule.max_crowd}",
        }
    if task := change.task_change:
        weights = ", ".join(f"{name} {weight:g}" for name, weight in task.weights)
        text = task.name or (f"weights {weights}" if weights else "a new batch")
        yield {"round": max(task.start, round + 1), "kind": "task", "text": line(text)}
