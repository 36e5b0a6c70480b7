"""The choices that one version of the weights is generating together."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pulse_peers.inference import sampler
from pulse_peers.inference.choice import Choice
from pulse_peers.inference.interface import Listener, Piece, Sampling, UnavailableError
from pulse_swarm.models.devices import is_out_of_memory
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.rl.decoder import make_decoder
from pulse_swarm.rl.logprobs import LogprobReader

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Job:
    """A request. Its choices start together, which is what keeps them on one version."""

    choices: Sequence[Choice]
    sampling: Sampling
    max_tokens: int
    listener: Listener
    batch: "Batch | None" = None
    """The batch that must run it, if that is not to be the newest version's."""
    cancelled: bool = False

    @property
    def width(self) -> int:
        return max(len(choice.prompt) for choice in self.choices) + self.max_tokens

    def tell(self, event: Piece | Exception) -> None:
        if self.cancelled:
            return
        self.cancelled = isinstance(event, Exception)
        try:
            self.listener(event)
        except RuntimeError:  # The listener's event loop has closed.
            self.cancelled = True


@dataclass
class BatchRow:
    job: Job
    choice: Choice
    token: int = 0

    @property
    def live(self) -> bool:
        return self.choice.remaining > 0 and not self.job.cancelled


class Batch:
    """Call `start` and `step` only while the model holds `version`."""

    def __init__(self, model: Any, version: HeldVersion) -> None:
        self.version = version
        self.rows: list[BatchRow] = []
        self.pins = 0
        """How many callers, such as an evaluation, will submit further jobs for this version."""
        self._model, self._decoder = model, make_decoder(model)
        self._reader = LogprobReader(model, temperature=1.0, micro_batch_tokens=0)

    @property
    def in_use(self) -> bool:
        return bool(self.rows or self.pins)

    @property
    def width(self) -> int:
        return max((row.job.width for row in self.rows), default=0)

    def start(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            try:
                if job.sampling.echo:
                    self._echo(job)
            except Exception as error:
                _fail([job], error)
        rows = [row for job in jobs for choice in job.choices if (row := BatchRow(job, choice)).live]
        if not rows:
            return
        try:
            logits = self._decoder.add([row.choice.prompt for row in rows])
            self.rows += rows
            self._advance(rows, logits)
        except Exception as error:
            _fail(jobs, error)

    def step(self) -> None:
        try:
            if self._drop_finished():
                self._advance(self.rows, self._decoder.step([row.token for row in self.rows]))
                self._drop_finished()
        except Exception as error:
            _fail([row.job for row in self.rows], error)
            self.rows, self._decoder = [], make_decoder(self._model)

    def _echo(self, job: Job) -> None:
        count = job.sampling.logprobs
        for choice in job.choices:
            if count is None or job.cancelled:
                job.tell(choice.echo([], self.version))
                continue
            scores, last = self._score(choice.prompt, count)
            job.tell(choice.echo(scores, self.version))
            if choice.remaining == 1:  # as evaluation harnesses ask; the prompt need not be read again
                self._advance([BatchRow(job, choice)], last)

    def _score(self, prompt: Sequence[int], count: int) -> tuple[list[sampler.TokenLogprob], Tensor]:
        """The scores of all tokens but the first, and the logits that follow the last."""
        scores: list[sampler.TokenLogprob] = []
        for logits in self._reader.logits(prompt):
            following = prompt[len(scores) + 1 : len(scores) + 1 + len(logits)]
            tokens = torch.tensor(following, dtype=torch.long, device=logits.device)
            scores += sampler.score(logits[: len(tokens)], tokens, [count] * len(tokens))
        return scores, logits[-1:]

    def _advance(self, rows: Sequence[BatchRow], logits: Tensor) -> None:
        for row, pick in zip(rows, sampler.pick(logits, [row.choice.sampler for row in rows]), strict=True):
            try:
                row.token, piece = row.choice.advance(pick, self.version)
            except Exception as error:
                _fail([row.job], error)
            else:
                row.job.tell(piece)

    def _drop_finished(self) -> bool:
        live = [i for i, row in enumerate(self.rows) if row.live]
        self._decoder.keep(live)
        self.rows = [self.rows[i] for i in live]
        return bool(live)


def _fail(jobs: Sequence[Job], error: Exception) -> None:
    if is_out_of_memory(error):
        error = UnavailableError("The server ran out of memory. Try again with a shorter request.")
    else:
        logger.error("Generation failed", exc_info=error)
    for job in jobs:
        job.tell(error)
    if isinstance(error, torch.AcceleratorError):
        raise error  # the GPU's context is lost for good, and every later request would fail too
