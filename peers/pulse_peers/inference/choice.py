"""One choice being generated: from tokens to text that is safe to send."""

import math
from collections.abc import Sequence
from typing import Literal

from pulse_peers.inference.interface import Logprob, Piece, Sampling
from pulse_peers.inference.sampler import Pick, Sampler, TokenLogprob
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.node.held_weights import HeldVersion

_NOT_FINITE = "the model's logits are not finite"


class Choice:
    def __init__(
        self, index: int, prompt: Sequence[int], sampling: Sampling, limit: int, tokenizer: ChatTokenizer
    ) -> None:
        self.prompt = prompt
        self.remaining = limit
        """The most tokens still to come; 0 once finished."""
        self.sampler = Sampler(sampling, index % sampling.n, prompt)
        self._index, self._sampling, self._tokenizer = index, sampling, tokenizer
        # Some tokenizers drop a text's leading space, so new tokens are decoded behind a letter. The prompt's
        # last tokens would not do: they may start within a character, which spoils the bytes that follow.
        self._lead = tokenizer.encode("a")
        self._lead_length = len(tokenizer.decode(self._lead))
        self._undecoded: list[int] = []
        self._held = ""

    def echo(self, scores: Sequence[TokenLogprob], version: HeldVersion) -> Piece:
        """The prompt as a piece. `scores` are of all its tokens but the first, if any were asked for."""
        if any(math.isnan(score.logprob) for score in scores):
            raise FloatingPointError(_NOT_FINITE)
        echoed = [Logprob(self._tokenizer.token_bytes(self.prompt[0]), None), *map(self._spelled, scores)]
        text = self._tokenizer.decode(self.prompt)
        return Piece(version, self._index, text, None, None if self.remaining else "length", echoed=echoed)

    def advance(self, pick: Pick, version: HeldVersion) -> tuple[int, Piece]:
        token, sampled, score = pick
        if math.isnan(sampled):
            raise FloatingPointError(_NOT_FINITE)
        self.remaining -= 1
        ended = token in self._tokenizer.end_tokens and not self._sampling.ignore_eos
        if not ended:
            self._undecoded.append(token)
        last = ended or not self.remaining
        text, stopped = self._until_stop(self._new_text(last), last)
        reason: Literal["stop", "length"] | None = "stop" if ended or stopped else "length" if last else None
        if reason:
            self.remaining = 0
        # After an echo, clients take the last entry for the generated token's, so it can't be left out.
        listed = score if self._sampling.echo or not ended else None
        logprob = self._spelled(listed) if listed else None
        return token, Piece(version, self._index, text, logprob, reason, token, sampled)

    def _spelled(self, score: TokenLogprob) -> Logprob:
        spell = self._tokenizer.token_bytes
        return Logprob(spell(score.token), score.logprob, [Logprob(spell(t), v) for t, v in score.top])

    def _new_text(self, last: bool) -> str:
        """The text of the tokens not yet decoded, or none while they end within a character."""
        text = self._tokenizer.decode([*self._lead, *self._undecoded])[self._lead_length :]
        if not last and text.endswith("\ufffd"):
            return ""
        self._undecoded = []
        return text

    def _until_stop(self, new: str, last: bool) -> tuple[str, bool]:
        """What may be sent, and whether a stop string ended it. The possible start of one is held back."""
        text, stops = self._held + new, self._sampling.stop
        if found := [text.find(stop) for stop in stops if stop in text]:
            return text[: min(found)], True
        starts = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops))
        cut = len(text) if last else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut], False
