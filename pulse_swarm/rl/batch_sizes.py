"""Batches that shrink when memory runs out, and grow back when it has not for a while."""

import logging
from functools import partial

from pulse_swarm.rl.logprobs import LogprobReader

log = logging.getLogger(__name__)

FIRST_PATIENCE = 4  # in steps


class BatchSizes:
    def __init__(self, rows: int, reader: LogprobReader) -> None:
        self.rows = rows
        """The most completions that are sampled at once."""
        self._reader = reader
        self._undoing: list[partial[None]] = []
        self._calm_steps, self._patience, self._just_grew = 0, FIRST_PATIENCE, False

    def set_rows(self, rows: int) -> None:
        self.rows, self._undoing = rows, [undo for undo in self._undoing if undo.args[0] is not self]

    def shrink_sampling(self, rows: int) -> None:
        self._change(self, "rows", rows)

    def shrink_reading(self) -> None:
        """Turn on gradient checkpointing, or if it is on already, halve the micro-batch."""
        if self._reader.checkpointing:
            self._change(self._reader, "micro_batch_tokens", self._reader.micro_batch_tokens // 2)
        else:
            self._change(self._reader, "checkpointing", True)

    def stepped(self) -> None:
        """Count a finished step. After enough with no shortage, each further step undoes one shrinking."""
        self._calm_steps += 1
        self._just_grew = bool(self._undoing) and self._calm_steps > self._patience
        if self._just_grew:
            self._undoing.pop()()
            log.info("memory has not run out for a while; trying %s", self)

    def __str__(self) -> str:
        recomputed = ", with activations recomputed" if self._reader.checkpointing else ""
        return f"{self.rows} samples at once and micro-batches of {self._reader.micro_batch_tokens} tokens{recomputed}"

    def _change(self, owner: object, name: str, value: int) -> None:
        self._undoing.append(partial(setattr, owner, name, getattr(owner, name)))
        setattr(owner, name, value)
        # If growing back is what failed, the shortage is lasting, so wait twice as long before the next try.
        self._patience *= 2 if self._just_grew else 1
        self._calm_steps, self._just_grew = 0, False
        log.warning("memory ran out; going on with %s", self)
