"""Whole replies from an engine, for callers in the same process: evaluation and rollouts."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

from pulse_peers.inference.interface import Listener, Piece, Sampling
from pulse_swarm.tasks.task import Completion, Example, Task

if TYPE_CHECKING:
    from pulse_swarm.models.chat import ChatTokenizer

Submit = Callable[[Sequence[Sequence[int]], Sampling, Listener], Callable[[], object]]


def generate(
    submit: Submit, prompts: Sequence[Sequence[int]], sampling: Sampling
) -> Future[list[list[Piece]]]:
    """The pieces of each choice, once all have finished. Cancelling the future cancels the request."""
    choices: list[list[Piece]] = [[] for _ in range(len(prompts) * sampling.n)]
    result = Future[list[list[Piece]]]()

    def listener(event: Piece | Exception) -> None:
        with suppress(InvalidStateError):  # it has been cancelled
            if isinstance(event, Exception):
                return result.set_exception(event)
            choices[event.choice].append(event)
            if event.finish_reason and all(pieces and pieces[-1].finish_reason for pieces in choices):
                result.set_result(choices)

    cancel = submit(prompts, sampling, listener)
    result.add_done_callback(lambda _: cancel())
    return result


def answer(
    examples: Sequence[Example],
    task: Task,
    tokenizer: "ChatTokenizer",
    batch_size: Callable[[int], int],
    submit: Submit,
) -> list[Completion]:
    """A greedy answer to each example. They take half a batch at a time, and leave the rest to clients."""
    from pulse_swarm.rl.episodes import completion_of, play
    from pulse_swarm.rl.rollouts import Rollout

    def turns(prompts: Sequence[Sequence[int]], limits: Sequence[int]) -> list[Rollout]:
        size = max(1, batch_size(max(map(len, prompts)) + max(limits)) // 2)
        rollouts = list(map(Rollout, prompts))
        for start in range(0, len(prompts), size):
            by_limit: dict[int, list[Rollout]] = {}  # a request has one limit, and later turns have many
            for rollout, limit in zip(rollouts[start : start + size], limits[start:], strict=False):
                by_limit.setdefault(limit, []).append(rollout)
            requests = [
                generate(submit, [rollout.prompt for rollout in part], Sampling(limit, temperature=0))
                for limit, part in by_limit.items()
            ]
            for part, request in zip(by_limit.values(), requests, strict=True):
                for rollout, pieces in zip(part, request.result(), strict=True):
                    rollout.tokens = [piece.token for piece in pieces]
        return rollouts

    rollouts = play(task, tokenizer, examples, 1, turns)
    return [completion_of(tokenizer, *pair) for pair in zip(examples, rollouts, strict=True)]
