"""The log-probabilities of given completions, and their gradients, in bounded memory."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from pulse_swarm.models.devices import is_out_of_memory
from pulse_swarm.rl.rollouts import Rollout
from pulse_swarm.rl.tree import PrefixTree, pack, short_context, tree_depth

# 128 MiB in FP32. A vocabulary of 152,000 would take 2.5 GB for each copy of 4,096 tokens' logits.
CHUNK_LOGITS = 1 << 25


class LogprobReader:
    """Runs a model over rollouts. A token's *place* is its index among all their completions' tokens."""

    def __init__(self, model: PreTrainedModel, temperature: float, micro_batch_tokens: int) -> None:
        self.micro_batch_tokens = micro_batch_tokens
        self.checkpointing = False
        """Whether all layers' activations are recomputed. Those of a sequence over the micro-batch always are."""
        self._model, self._temperature = model, temperature
        self._config, self._head = model.config.get_text_config(), model.get_output_embeddings()

    @torch.no_grad()
    def logprobs(self, rollouts: Sequence[Rollout]) -> Tensor:
        result = torch.empty(sum(len(rollout.tokens) for rollout in rollouts), device=self._model.device)
        for places, logprobs in self.chunks(rollouts):
            result[places] = logprobs
        return result

    @torch.no_grad()
    def logits(self, tokens: Sequence[int]) -> Iterator[Tensor]:
        """The FP32 logits that follow each of the tokens, some rows at a time."""
        with self._headless() if self._is_separable else nullcontext():
            states = PrefixTree([tokens]).run(self._model, range(len(tokens)))
        for part in states.split(max(1, CHUNK_LOGITS // self._config.vocab_size)):
            yield self._logits(part) if self._is_separable else part

    def chunks(self, rollouts: Sequence[Rollout]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield tokens' places and their log-probabilities. With gradients on, call backward on each chunk's loss.

        That call stops below the output layer. The layers under it run backward once for a whole micro-batch.
        """
        limit = short_context(self._model)
        pieces = [piece for rollout in rollouts for piece in _split_at(limit, rollout)]
        sequences = [whole[: positions[-1]] for whole, positions in pieces]
        starts = list(accumulate((len(positions) for _, positions in pieces), initial=0))
        for group in pack(sequences, self.micro_batch_tokens, tree_depth(self._model)):
            tree, row_of_node = PrefixTree([sequences[i] for i in group]), dict[int, int]()
            entries = [
                (
                    starts[i] + offset,
                    row_of_node.setdefault(path[position - 1], len(row_of_node)),
                    pieces[i][0][position],
                )
                for i, path in zip(group, tree.paths, strict=True)
                for offset, position in enumerate(pieces[i][1])
            ]
            yield from self._micro_batch(
                tree, list(row_of_node), torch.tensor(entries, device=self._model.device)
            )

    def _micro_batch(
        self, tree: PrefixTree, nodes: list[int], entries: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        learning, size = torch.is_grad_enabled(), max(1, CHUNK_LOGITS // self._config.vocab_size)
        with ExitStack() as stack:
            if self._is_separable:
                stack.enter_context(self._headless())
            if learning and (self.checkpointing or len(tree) > self.micro_batch_tokens):
                for layer in self._model.modules():
                    if isinstance(layer, GradientCheckpointingLayer):
                        again = partial(
                            checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False
                        )
                        stack.enter_context(_forward_of(layer, again))
            states = tree.run(self._model, nodes)
        parts = [part.requires_grad_(learning) for part in states.detach().split(size)]
        for index, part in enumerate(parts):
            places, rows, tokens = entries[entries[:, 1] // size == index].T
            logits = self._logits(part) if self._is_separable else part
            yield places, (logits / self._temperature).log_softmax(-1)[rows % size, tokens]
        if learning:
            states.backward(torch.cat([part.grad for part in parts if part.grad is not None]))

    @cached_property
    def _is_separable(self) -> bool:
        """Whether `_logits` is all that the model does to its last hidden states. If not, it runs whole."""
        try:
            with torch.no_grad():
                whole = PrefixTree([[1, 2]]).run(self._model, [0, 1])
                with self._headless():
                    states = PrefixTree([[1, 2]]).run(self._model, [0, 1])
                return torch.equal(self._logits(states), whole)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return False

    def _logits(self, states: Tensor) -> Tensor:
        logits: Tensor = self._head(states.to(self._head.weight.dtype))
        cap = getattr(self._config, "final_logit_softcapping", None)
        return ((logits / cap).tanh() * cap if cap else logits).float()

    @contextmanager
    def _headless(self) -> Iterator[None]:
        """Within the block, the model gives its last hidden states in place of logits."""
        with ExitStack() as stack:
            if cap := getattr(self._config, "final_logit_softcapping", None):
                self._config.final_logit_softcapping = None
                stack.callback(setattr, self._config, "final_logit_softcapping", cap)
            stack.enter_context(_forward_of(self._head, lambda states: states))
            yield


def _split_at(limit: float, rollout: Rollout) -> list[tuple[list[int], list[int]]]:
    """Its sequence, with the positions of the sampled tokens that follow at most `limit` others, then of the rest."""
    whole, positions = rollout.sequence(), rollout.positions()
    count = bisect_right(positions, limit)
    return [(whole, part) for part in (positions[:count], positions[count:]) if part]


@contextmanager
def _forward_of(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own:
            vars(module)["forward"] = own
