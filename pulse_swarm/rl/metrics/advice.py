"""Why a model may have nothing to learn from, and what to do about it."""

from collections.abc import Sequence
from statistics import fmean

from pulse_swarm.rl.metrics.learning import Learning

QUIET_ROUNDS = 3  # in a row with no signal, before a run says so
REMEMBERED_ROUNDS = 100  # in which a collapse is looked for
_QUIET_SIGNAL = 0.03  # among several trainers, some group now and then has a little by chance
_COLLAPSED_ENTROPY = 0.02


def _first_reward(learning: Learning) -> float:
    """It says whether a completion is right. The others only shape training."""
    return next(iter(learning.rewards.values()), learning.reward or 0.0)


def likely_cause(learning: Learning) -> str:
    """Sentences to follow the news that no group's rewards differ."""
    first = _first_reward(learning)
    if first >= 0.97:
        return (
            "Every completion earns the full reward. Either the task is solved and needs harder prompts, "
            "or the reward pays for something that you did not mean: read some completions."
        )
    if (learning.cut_off or 0) >= 0.5 and first <= 0.01 and (learning.length or 0) > 2:
        return (
            "Most completions are cut off at max_new_tokens, probably before their answer. Raise it, ask for "
            "shorter answers, or turn the model's thinking off."
        )
    if learning.entropy is not None and learning.entropy < _COLLAPSED_ENTROPY:
        return (
            "The model writes the same completion every time. Raise the temperature; if training led here, "
            "go back to an earlier round and lower the learning rate."
        )
    if first <= 0.01:
        return (
            "No completion earns a reward. Read some: if they are right, the reward does not fit their "
            "format; if they are wrong, use easier prompts or a larger model."
        )
    return (
        "All completions of a prompt score the same, so each prompt is too easy or too hard, or the reward "
        "ignores the completion. Try a larger group_size, a higher temperature or other prompts."
    )


def no_signal(rounds: Sequence[Learning]) -> str | None:
    """A warning, if the last few of these rounds, which are of one task, gave the model nothing to learn from."""
    known = [learning for learning in rounds if learning.signal is not None]
    signals = [learning.signal or 0.0 for learning in known[-QUIET_ROUNDS:]]
    if len(signals) < QUIET_ROUNDS or fmean(signals) > _QUIET_SIGNAL:
        return None
    best, now = max(map(_first_reward, known)), _first_reward(known[-1])
    cause = likely_cause(known[-1])
    if now < best - max(0.2, abs(best) / 2):
        cause = (
            f"The reward has fallen from {best:.2f} to {now:.2f}, so training has collapsed. Go back to an earlier "
            "round with a lower learning rate: `pulse-swarm amend --rollback ROUND --lr LR`."
        )
    little = "next to " * any(signals)
    return (
        f"The rewards gave {little}no gradient in the last {QUIET_ROUNDS} rounds, because they differed in "
        f"{little}no group. {cause}"
    )
