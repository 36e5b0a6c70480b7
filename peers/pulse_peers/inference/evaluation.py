"""An engine's greedy answers to a task's examples."""

import queue
from collections.abc import Callable, Sequence

from pulse_peers.inference.interface import Listener, Piece, Sampling
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.tasks.task import Completion, Example

Submit = Callable[[Sequence[Sequence[int]], Sampling, Listener], object]


def answer(
    examples: Sequence[Example],
    max_tokens: int,
    tokenizer: ChatTokenizer,
    batch_size: Callable[[int], int],
    submit: Submit,
) -> list[Completion]:
    prompts = [tokenizer.encode_example(example) for example in examples]
    # Half a batch at a time leaves the other half to clients.
    size = max(1, batch_size(max(map(len, prompts)) + max_tokens) // 2)
    sampling = Sampling(max_tokens, temperature=0)
    parts = (prompts[start : start + size] for start in range(0, len(prompts), size))
    rows = [row for part in parts for row in _generate(part, sampling, submit)]
    return list(map(tokenizer.completion, examples, rows))


def _generate(prompts: Sequence[Sequence[int]], sampling: Sampling, submit: Submit) -> list[list[int]]:
    events: queue.SimpleQueue[Piece | Exception] = queue.SimpleQueue()
    submit(prompts, sampling, events.put)
    rows: list[list[int]] = [[] for _ in prompts]
    unfinished = len(prompts)
    while unfinished:
        event = events.get()
        if isinstance(event, Exception):
            raise event
        rows[event.choice].append(event.token)
        unfinished -= event.finish_reason is not None
    return rows
