"""Trying a task's rewards on the data's own answers, before anyone trains on it."""

from collections.abc import Sequence
from typing import NamedTuple

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data.numbers import looks_numeric
from pulse_swarm.tasks.data.task_file import DataTask
from pulse_swarm.tasks.rewards.checks import COMPARING
from pulse_swarm.tasks.task import Completion, Example

# How a model may give an answer, in the order in which they are tried.
_FORMS = ("The answer is {}.", r"\boxed{{{}}}", "{}", "<answer>{}</answer>", "#### {}", "Answer: {}")
_FEW_ANSWERS = 20


class Written(NamedTuple):
    place: str
    example: Example
    solution: str | None
    """The data's worked solution, from which the answer was taken."""


class Trial(NamedTuple):
    reward: str
    tried: int
    unpaid: list[Written]


def try_rewards(task: DataTask, rewards: Sequence[Reward], rows: Sequence[Written]) -> Trial | None:
    """Score the data's own answers, and refuse a reward with no pattern that pays under half of them.

    Returns None if no built-in reward looks at the answer.
    """
    sample = task.held_out()[:2]
    task.rewards(sample, [Completion(example.answer) for example in sample])  # a broken one fails here
    place = next((i for i, reward in enumerate(rewards) if reward.name in (*COMPARING, "gym")), None)
    rows = [row for row in rows if row.example.answer]
    if place is None or not rows:
        return None
    reward, score = rewards[place], task.scorers[place].score

    def is_paid(row: Written) -> bool:
        texts = [row.solution] if row.solution else []
        if reward.pattern or not texts:
            texts += (form.format(row.example.answer) for form in _FORMS)
        return any(score([row.example], [Completion(text)])[0] >= 1 for text in texts)

    unpaid = [row for row in rows if not is_paid(row)]
    if 2 * len(unpaid) > len(rows) and reward.name in COMPARING and not reward.pattern:
        raise PulseError(
            f"{unpaid[0].place}: the {reward.name} reward pays only {len(rows) - len(unpaid)} of {len(rows)} of "
            f"the data's own answers, and not {(unpaid[0].solution or unpaid[0].example.answer)[-80:]!r}; "
            "choose another with --reward, or give it a pattern that picks the answer out of a completion"
        )
    return Trial(reward.name, len(rows), unpaid)


def cautions(
    rewards: Sequence[Reward], answers: Sequence[str], rows: Sequence[Written], conflicts: int
) -> list[str]:
    """Warnings about the data: things that often keep a run from learning, but not always."""
    names, labels, notes = {reward.name for reward in rewards}, set(answers), []
    if conflicts:
        notes.append(f"{conflicts:,} rows repeat a prompt with another answer.")
    if names & {*COMPARING} and 1 < len(labels) <= min(_FEW_ANSWERS, len(answers) // 10):
        shown = sum(all(label.lower() in _prompt(row).lower() for label in labels) for row in rows)
        if 2 * shown < len(rows):
            notes.append(
                f"The prompts do not say that the answer is one of {', '.join(sorted(labels))[:200]}. "
                "Say so with data.instruction; data.labels turns codes into words."
            )
    others = [answer for answer in answers if not looks_numeric(answer)]
    if "exact" in names and 0 < 2 * len(others) < len(answers):
        notes.append(
            f"Most answers are numbers, but {len(others):,} are not, such as {others[0][:60]!r}, so all must "
            "match as text. To score numbers, give --reward numeric --skip-bad-rows."
        )
    return notes


def _prompt(row: Written) -> str:
    return " ".join(message["content"] for message in row.example.messages)
