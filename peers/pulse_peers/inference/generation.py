"""Whole replies from an engine, for callers in the same process: evaluation and rollouts."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

from pulse_peers.inference.interface import Listener, Piece, Sampling
from pulse_swarm.tasks.task import Completion, Example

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
    max_tokens: int,
    tokenizer: "ChatTokenizer",
    batch_size: Callable[[int], int],
    submit: Submit,
) -> list[Completion]:
    """A greedy answer to each example. They take half a batch at a time, and leave the rest to clients."""
    prompts = [tokenizer.encode_example(example) for example in examples]
    size = max(1, batch_size(max(map(len, prompts)) + max_tokens) // 2)
    sampling = Sampling(max_tokens, temperature=0)
    parts = (prompts[start : start + size] for start in range(0, len(prompts), size))
    choices = [pieces for part in parts for pieces in generate(submit, part, sampling).result()]
    return list(map(tokenizer.completion, examples, ([p.token for p in pieces] for pieces in choices)))
