"""Our sampler beside transformers' `generate`, on the same prompts. Both are made to end at the same lengths."""

import copy
import math
import random
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from pulse_swarm.models.devices import upload
from pulse_swarm.models.loading import compute_dtype, load_model
from pulse_swarm.rl.decoder import Decoder, make_decoder
from pulse_swarm.rl.linear import speed_up_decoding
from pulse_swarm.rl.logprobs import LogprobReader
from pulse_swarm.rl.rollouts import Rollout, sample
from scripts.gpu_check.outcome import require

END = 0
MAX_MEAN_GAP = 0.1  # in nats a token


def ending(logits: Tensor, due: Sequence[bool]) -> Tensor:
    """The end token becomes certain in the rows that are due, and impossible in the others."""
    logits[:, END] = upload([1e4 if row else -1e4 for row in due], logits.device)
    return logits


class Scripted:
    """A decoder whose rows end after given numbers of tokens, in the order in which they join."""

    def __init__(self, decoder: Decoder, lengths: Sequence[int]) -> None:
        self._decoder, self._waiting, self._left = decoder, deque(lengths), list[int]()

    def add(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        new = [self._waiting.popleft() for _ in prompts]
        self._left += new
        return ending(self._decoder.add(prompts), [left == 1 for left in new])

    def keep(self, rows: Sequence[int]) -> None:
        self._left = [self._left[row] for row in rows]
        self._decoder.keep(rows)

    def step(self, tokens: Sequence[int]) -> Tensor:
        self._left = [left - 1 for left in self._left]
        return ending(self._decoder.step(tokens), [left == 1 for left in self._left])


def ours(model: PreTrainedModel, prompts: list[list[int]], lengths: list[int], slots: int) -> list[Rollout]:
    decoder, generator = Scripted(make_decoder(model), lengths), torch.Generator().manual_seed(0)
    return sample(decoder, prompts, max(lengths), [END], 1.0, generator, lambda _: slots)[0]


def theirs(model: PreTrainedModel, prompts: list[list[int]], lengths: list[int], slots: int) -> list[int]:
    """The lengths of its completions."""
    if not prompts:
        return []
    batch, width = prompts[:slots], max(map(len, prompts[:slots]))
    ids = torch.tensor([[END] * (width - len(prompt)) + prompt for prompt in batch], device=model.device)
    written = model.generate(
        ids,
        attention_mask=ids != END,
        do_sample=True,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        max_new_tokens=max(lengths[:slots]),
        eos_token_id=END,
        pad_token_id=END,
        logits_processor=[
            lambda so_far, logits: ending(logits, [so_far.shape[1] - width + 1 >= n for n in lengths[:slots]])
        ],
    )
    own = [row.index(END) + 1 for row in written[:, width:].tolist()]
    return own + theirs(model, prompts[slots:], lengths[slots:], slots)


def mixed_work(
    vocabulary: Sequence[int], groups: int, size: int, longest: int
) -> tuple[list[list[int]], list[int]]:
    """Prompts of 30 to 100 tokens, and for each a completion's length, log-uniform over a factor of 16."""
    draw = random.Random(0)
    distinct = [draw.choices(vocabulary, k=draw.randint(30, 100)) for _ in range(groups)]
    prompts = [prompt for prompt in sorted(distinct, key=len, reverse=True) for _ in range(size)]
    return prompts, [max(2, math.ceil(longest * 16 ** -draw.random())) for _ in prompts]


def timed(work: Callable[..., list], *arguments: object) -> tuple[list, float, float]:
    wall, busy = time.perf_counter(), time.process_time()
    return work(*arguments), time.perf_counter() - wall, time.process_time() - busy


@torch.no_grad()
def run(options: Namespace) -> None:
    device = torch.device(options.device)
    stock = load_model(options.model, device, compute_dtype(device))
    model = copy.deepcopy(stock) if device.type == "cpu" else stock
    speed_up_decoding(model)  # as trainers and servers do; it changes only a model on a CPU
    vocabulary = range(1, model.config.get_text_config().vocab_size)
    prompts, lengths = mixed_work(vocabulary, options.prompts, options.group, options.new_tokens)
    for warm_up, own in (ours, model), (theirs, stock):
        warm_up(own, [[1, 2]] * 2, [2] * 2, 2)
    print(
        f"{len(prompts)} completions of {min(lengths)} to {max(lengths)} tokens, {sum(lengths):,} in all.\n"
    )
    print(
        "| rows at once | ours, tokens/s | `generate`, tokens/s | speed-up | in the host's CPU time |\n"
        + "| --- " * 5
        + "|"
    )
    for slots in len(prompts), len(prompts) // 2:
        rollouts, *our_times = timed(ours, model, prompts, lengths, slots)
        written, *their_times = timed(theirs, stock, prompts, lengths, slots)
        require([len(rollout.tokens) for rollout in rollouts] == written == lengths, "the lengths differ")
        rates = [f"{sum(lengths) / times[0]:.0f}" for times in (our_times, their_times)]
        ratios = [f"{slow / fast:.1f}x" for fast, slow in zip(our_times, their_times, strict=True)]
        print(f"| {slots}", *rates, " | ".join(ratios) + " |", sep=" | ")
    unforced = [Rollout(r.prompt, r.tokens[:-1], r.logprobs[:-1]) for r in rollouts[-4:]]
    sampled = torch.tensor([logprob for rollout in unforced for logprob in rollout.logprobs])
    gap = (LogprobReader(model, 1.0, 1024).logprobs(unforced).cpu() - sampled).abs().mean()
    print(f"\nSampling and scoring differ by {gap:.3f} nats a token.")
    require(gap < MAX_MEAN_GAP, "that is too much")
    if device.type == "cuda":
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB.")
