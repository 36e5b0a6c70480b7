"""One choice being generated: from logits to a token, and from tokens to text that is safe to send."""

import hashlib
import math
import secrets
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from pulse_peers.inference.interface import Logprob, Piece, Sampling
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.rl.rollouts import draw

# Dividing FP32 logits by less would overflow, and the result is greedy anyway.
_GREEDY_BELOW = 1e-5
# Some tokenizers drop a text's leading space, so new tokens are decoded behind a few old ones.
_CONTEXT_TOKENS = 4
_LOWEST_LOGPROB = -9999.0


class Choice:
    def __init__(
        self, index: int, prompt: Sequence[int], sampling: Sampling, limit: int, tokenizer: ChatTokenizer
    ) -> None:
        self.remaining = limit
        """The most tokens still to come; 0 once finished."""
        self._index, self._sampling, self._tokenizer = index, sampling, tokenizer
        # Its own generator makes a seeded choice independent of what else is in the batch.
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed
        key = hashlib.blake2b(f"{seed}:{index % sampling.n}".encode(), digest_size=8).digest()
        self._generator = torch.Generator().manual_seed(int.from_bytes(key))
        self._window = list(prompt[-_CONTEXT_TOKENS:])
        self._decoded = len(self._window)
        self._held = ""

    def advance(self, logits: Tensor, version: HeldVersion) -> tuple[int, Piece]:
        token, sampled = self._pick(logits)
        self.remaining -= 1
        ended = token in self._tokenizer.end_tokens and not self._sampling.ignore_eos
        if not ended:
            self._window.append(token)
        last = ended or not self.remaining
        text, stopped = self._until_stop(self._new_text(last), last)
        reason: Literal["stop", "length"] | None = "stop" if ended or stopped else "length" if last else None
        if reason:
            self.remaining = 0
        logprob = None if ended else self._logprob(logits, token)
        return token, Piece(version, self._index, text, logprob, reason, token, sampled)

    def _pick(self, logits: Tensor) -> tuple[int, float]:
        best, token = logits.max(0)
        if not best.isfinite():
            raise FloatingPointError("the model's logits are not finite")
        if self._sampling.temperature < _GREEDY_BELOW:
            return int(token), 0.0
        probabilities = ((logits - best) / self._sampling.temperature).softmax(0)
        if self._sampling.top_p >= 1:
            token = draw(probabilities[None], self._generator)
        else:
            ranked, tokens = probabilities.sort(descending=True)
            count = int((ranked.cumsum(0) < self._sampling.top_p).sum()) + 1
            token = tokens[draw(ranked[None, :count], self._generator)]
        return int(token), math.log(probabilities[int(token)])

    def _logprob(self, logits: Tensor, token: int) -> Logprob | None:
        if self._sampling.logprobs is None:
            return None
        # JSON has no infinity.
        logprobs = logits.log_softmax(0).clamp(min=_LOWEST_LOGPROB)
        values, tokens = logprobs.topk(min(self._sampling.logprobs, len(logprobs)))
        spell = self._tokenizer.token_bytes
        top = [Logprob(spell(t), value) for t, value in zip(tokens.tolist(), values.tolist(), strict=True)]
        return Logprob(spell(token), float(logprobs[token]), top)

    def _new_text(self, last: bool) -> str:
        """The text of the tokens not yet decoded, or none while they end within a character."""
        before = self._tokenizer.decode(self._window[: self._decoded])
        after = self._tokenizer.decode(self._window)
        if not last and (len(after) <= len(before) or after.endswith("\ufffd")):
            return ""
        self._window = self._window[self._decoded :]
        self._decoded = len(self._window)
        return after[len(before) :]

    def _until_stop(self, new: str, last: bool) -> tuple[str, bool]:
        """What may be sent, and whether a stop string ended it. The possible start of one is held back."""
        text, stops = self._held + new, self._sampling.stop
        if found := [text.find(stop) for stop in stops if stop in text]:
            return text[: min(found)], True
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        cut = len(text) if last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut], False
