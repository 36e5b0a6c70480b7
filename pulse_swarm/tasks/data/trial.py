"""Trying a task's rewards on right and wrong replies, before anyone trains on it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import Reward
from pulse_swarm.tasks.data.numbers import looks_numeric
from pulse_swarm.tasks.data.task_file import DataTask
from pulse_swarm.tasks.rewards import code
from pulse_swarm.tasks.rewards.checks import COMPARING
from pulse_swarm.tasks.rewards.scoring import Score
from pulse_swarm.tasks.task import Completion, Example

# How a model may give an answer, in the order in which they are tried.
_FORMS = ("The answer is {}.", r"\boxed{{{}}}", "{}", "<answer>{}</answer>", "#### {}", "Answer: {}")
_FEW_ANSWERS = 20
_REWORDED_ROWS = 32


class Written(NamedTuple):
    place: str
    example: Example
    solution: str | None
    """The data's worked solution, from which the answer was taken."""


class Trial(NamedTuple):
    reward: str
    tried: int
    """How many of the data's own answers or solutions were tried."""
    unpaid: list[Written]
    worded: tuple[int, int]
    """Of right replies as a model would word them: how many were paid, and how many were tried."""
    wrong: tuple[int, int]
    """The same of wrong replies."""
    echoed: bool = False
    """Whether a copy of the prompt was paid on nearly every row."""
    cause: str = ""
    """Why the first unpaid solution fails its tests."""


def try_rewards(task: DataTask, rewards: Sequence[Reward], rows: Sequence[Written]) -> Trial | None:
    """Score right and wrong replies, and refuse a reward that mostly fails to tell them apart.

    Returns None if no built-in reward looks at the answer or the tests.
    """
    sample = task.held_out()[:2]
    task.rewards(sample, [Completion(example.answer) for example in sample])  # a broken one fails here
    place = next((i for i, reward in enumerate(rewards) if reward.name in (*COMPARING, "gym", "code")), None)
    if place is not None and rewards[place].name == "code":
        return _try_programs(rows[:: len(rows) // _REWORDED_ROWS + 1])
    rows = [row for row in rows if row.example.answer]
    return (
        _try_answers(rewards[place], task.scorers[place].score, rows) if place is not None and rows else None
    )


def _try_answers(reward: Reward, score: Score, rows: Sequence[Written]) -> Trial:
    def pays(row: Written, *texts: str) -> bool:
        example = replace(row.example, prefill="")  # the texts are whole replies
        return any(score([example], [Completion(text)])[0] >= 1 for text in texts)

    def forms(answer: str) -> list[str]:
        """A pattern asks for one form. Otherwise a model that was not told is likely to write a sentence."""
        shown = f"${answer}$" if reward.name == "math" and "$" not in answer else answer
        worded = [f"Let me see. The answer is {shown}."]
        return [form.format(answer) for form in _FORMS] if reward.pattern else worded

    def own(row: Written) -> list[str]:
        bare = [form.format(row.example.answer) for form in _FORMS]
        return [row.solution, *bare * bool(reward.pattern)] if row.solution else bare

    unpaid = [row for row in rows if not pays(row, *own(row))]
    if 2 * len(unpaid) > len(rows) and reward.name in COMPARING and not reward.pattern:
        raise PulseError(
            f"{unpaid[0].place}: the {reward.name} reward pays only {len(rows) - len(unpaid)} of {len(rows)} of "
            f"the data's own answers, and not {(unpaid[0].solution or unpaid[0].example.answer)[-80:]!r}; "
            "choose another with --reward, or give it a pattern that picks the answer out of a completion"
        )
    few = rows[:: len(rows) // _REWORDED_ROWS + 1]
    worded = [pays(row, *forms(row.example.answer)) for row in few]
    wrong = [pays(row, "I don't know.") for row in few]
    for place, row in enumerate(few):
        others = (other.example.answer for other in (*few[place:], *rows))
        if other := next((answer for answer in others if answer.lower() != row.example.answer.lower()), None):
            wrong.append(pays(row, *forms(other)))
    echoes = sum(pays(row, row.example.messages[-1]["content"]) for row in few)
    counts = (sum(worded), len(worded)), (sum(wrong), len(wrong))
    return Trial(reward.name, len(rows), unpaid, *counts, echoed=echoes > 0.9 * len(few))


def _try_programs(rows: Sequence[Written]) -> Trial:
    solved, failures, passing = [row for row in rows if row.solution], list[tuple[Written, str]](), []
    for row in solved:
        if why := code.failure(code.tests_of(row.example), f"Here it is.\n```python\n{row.solution}\n```"):
            failures.append((row, why.splitlines()[-1][:200]))
    if 2 * len(failures) > len(solved):
        raise PulseError(
            f"{failures[0][0].place}: {len(failures)} of {len(solved)} of the data's own solutions fail their tests "
            f"({failures[0][1]}); the sandbox has only Python's standard library, and data.fuel limits the time"
        )
    for row in rows:
        tests = code.tests_of(row.example)
        why = code.failure(tests, "\n".join(f"def {name}(*_, **__): pass" for name in tests.names))
        if why in ("", code.NEVER_CALLED):
            passing.append(row)
    if 2 * len(passing) > len(rows):
        raise PulseError(
            f"{passing[0].place}: the tests find no fault in a program that does nothing; "
            "write them as asserts, as check(candidate), or as inputs with expected outputs"
        )
    unpaid, cause = [row for row, _ in failures], failures[0][1] if failures else ""
    return Trial("code", len(solved), unpaid, (0, 0), (len(passing), len(rows)), cause=cause)


def cautions(
    rewards: Sequence[Reward],
    answers: Sequence[str],
    rows: Sequence[Written],
    conflicts: int,
    trial: Trial | None,
) -> list[str]:
    """Warnings about the data: things that often keep a run from learning, but not always."""
    names, labels, notes = {reward.name for reward in rewards}, set(answers), []
    if trial and 2 * trial.worded[0] < trial.worded[1]:
        notes.append(
            f"The {trial.reward} reward seldom pays a right answer in a sentence. "
            "Say in data.instruction what form it needs, or choose another reward."
        )
    if trial and (trial.echoed or 4 * trial.wrong[0] > trial.wrong[1]):
        what = "a copy of the prompt" if trial.echoed else "many wrong replies"
        notes.append(f"The {trial.reward} reward pays {what}, so the model may learn to write that.")
    if conflicts:
        notes.append(f"{conflicts:,} rows repeat a prompt with another answer.")
    if names & {*COMPARING} - {"choice"} and 1 < len(labels) <= min(_FEW_ANSWERS, len(answers) // 10):
        shown = sum(all(label.lower() in _prompt(row).lower() for label in labels) for row in rows)
        if 2 * shown < len(rows):
            notes.append(
                f"The prompts do not say that the answer is one of {', '.join(sorted(labels))[:200]}. "
                "Say so with data.instruction; data.labels turns codes into words."
            )
    others = [answer for answer in answers if not looks_numeric(answer)]
    if names & {"exact", "text"} and 0 < 2 * len(others) < len(answers):
        notes.append(
            f"Most answers are numbers, but {len(others):,} are not, such as {others[0][:60]!r}, so they are "
            "scored as text. To score only the numbers, give --reward numeric --skip-bad-rows."
        )
    return notes


def _prompt(row: Written) -> str:
    return " ".join(message["content"] for message in row.example.messages)
