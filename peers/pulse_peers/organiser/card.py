"""What an export's model card says of its run: the task, the score and the contributors."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile

from pulse_peers.monitor.watching.contributors import Contributors
from pulse_peers.monitor.watching.text import line
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.reports import MAX_ROWS, GetMetrics, MetricsPage
from pulse_swarm.protocol.retention import BestScore
from pulse_swarm.protocol.spec import EXTERNAL, RunSpec
from pulse_swarm.storage.history import History
from pulse_swarm.telemetry.reading import Ask


async def about_run(
    history: History, servers: Iterable[Ask], round: int, trusted: Sequence[BestScore] = ()
) -> str:
    """Markdown. Names and scores come from the servers; if none answers, the card does without them.

    Any member may claim a score, so those that are `trusted` come first.
    """
    contributors, scores = Contributors(), dict[int, float]()
    for commit in takewhile(lambda commit: commit.round <= round, history.commits(0)):
        contributors.count(commit)
    for ask in servers:
        with suppress(PeerFailure):
            scores = await _scores(ask, round) | scores
            await contributors.read(ask)
            break
    scores |= {
        best.score.round: best.score.accuracy for best in reversed(trusted) if best.score.round <= round
    }
    text = f"- Task: {_task(history.chain.spec_at(round))}\n- Held-out accuracy: {_score(scores, round)}\n"
    if rows := contributors.rows(None):
        text += "\n## Contributors\n\nNames are the trainers' own choice.\n\n"
        text += "| name | peer | contributions | rounds |\n| --- | --- | ---: | --- |\n"
    for row in rows:
        rounds = f"{row['first_round']} to {row['last_round']}"
        text += f"| {_literal(row['name'])} | `{row['id']}` | {row['contributions']} | {rounds} |\n"
    return text


async def _scores(ask: Ask, round: int) -> dict[int, float]:
    """Of the base model, and of the rounds that lead up to this one."""
    pages = [await ask(GetMetrics(after=after), MetricsPage) for after in {-1, max(-1, round - MAX_ROWS)}]
    figures = [each for page in pages for each in page.rounds if each.round <= round]
    return {each.round: each.accuracy for each in figures if each.accuracy is not None}


def _score(scores: dict[int, float], round: int) -> str:
    base = f"; the base model's is {scores[0]:.3f}" if round and 0 in scores else ""
    if round in scores:
        return f"{scores[round]:.3f}{base}"
    last = max(scores, default=0)
    return (
        "not known for this round" + (f"; it was {scores[last]:.3f} at round {last}" if last else "") + base
    )


def _task(spec: RunSpec) -> str:
    if spec.settings.task == EXTERNAL:
        return "the organiser's own training loop"
    names = dict.fromkeys(r.name for part in (spec.task.parts if spec.task else ()) for r in part.rewards)
    rewards = f", rewarded by {', '.join(names)}" if names else ""
    return _literal(spec.settings.task + rewards)


def _literal(text: str) -> str:
    """Markdown that shows the text, and makes no link, image or tag of it."""
    return re.sub(r"[\\`*_\[\]<>|&~$@:]|(?<=www)\.", r"\\\g<0>", line(text), flags=re.IGNORECASE)
