"""The groups that inference peers have sampled for a trainer, checked before it learns from them."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from itertools import count

from pulse_swarm.concurrency import Notice
from pulse_swarm.models.devices import is_out_of_memory
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask
from pulse_swarm.protocol.spec import RunSpec
from pulse_swarm.rl.grpo import GrpoLearner
from pulse_swarm.rl.prompt_deck import PromptDeck
from pulse_swarm.rl.rollouts import Group, Rollout
from pulse_swarm.sync import Weights
from pulse_swarm.tasks.task import Task
from pulse_swarm.trainer.interfaces import Exchange
from pulse_swarm.trainer.rollout_pool import MAX_ROUNDS_BEHIND, Delivery, Order, Pool, Shape

log = logging.getLogger(__name__)

CHECK_ONE_IN = 16
MAX_MEAN_GAP = 0.25  # in nats a token; BF16 arithmetic against FP32 gave up to 0.05 on SmolLM2-135M
PATIENCE_SECONDS = 30.0


class RemoteGroups:
    """Each step uses the groups that have arrived, and samples the rest unless `remote_only`."""

    def __init__(
        self,
        swarm: Messaging,
        exchange: Exchange,
        learner: GrpoLearner,
        tasks: RunTask,
        seed: int,
        remote_only: bool,
    ) -> None:
        self._exchange, self._grpo, self._remote_only = exchange, learner, remote_only
        self._order = self._order_for(tasks.spec, tasks.task, seed)
        self._pool = Pool(swarm, self._order)
        self._chain = swarm.chain
        self._passed: set[bytes] = set()
        self._doubted: set[bytes] = set()  # whose group of an earlier version was far from the present one
        self._deliveries: list[Delivery] = []
        self._starved = Notice("rollouts are arriving")
        swarm.spawn(self._pool.run())

    def _order_for(self, spec: RunSpec, task: Task, seed: int) -> Order:
        settings, tokenizer = spec.settings, self._grpo.tokenizer
        # The learner's own deck belongs to the compute thread.
        deck = self.deck = PromptDeck(task.examples(seed + 2**63), seed, choose=False)
        prompts = ((example, tokenizer.encode_example(example)) for _ in count() for example in deck.draw(1))
        shape = Shape(settings.group_size, task.max_new_tokens, self._grpo.vocabulary, tokenizer.end_tokens)
        if task.uses_tools and self._remote_only:
            log.warning(
                "inference peers do not run tools, so this trainer samples the task's episodes itself"
            )
        return Order(prompts, shape, 0 if task.uses_tools else settings.prompts_per_step)

    def set_task(self, spec: RunSpec, task: Task, seed: int) -> None:
        self._order, self._deliveries = self._order_for(spec, task, seed), []
        self._pool.replace_order(self._order)

    async def collect(self, give_up: Callable[[], bool]) -> list[Group] | None:
        """The next step's groups, or None if it gave up waiting for them."""
        started = time.monotonic()
        while True:
            self._pool.keep(self._is_fresh)
            self._deliveries = list(filter(self._is_fresh, self._deliveries))
            for delivery in self._pool.take(self._order.per_step - len(self._deliveries)):
                await self._admit(delivery)
            if len(self._deliveries) == self._order.per_step or not self._remote_only:
                self._starved.set(None)
                deliveries, self._deliveries = self._deliveries, []
                return [delivery.group for delivery in deliveries]
            if give_up():
                return None
            if time.monotonic() - started > PATIENCE_SECONDS:
                self._starved.set(
                    "waiting for rollouts; start `serve --rollouts`, or drop `--rollouts remote`"
                )
            if not self._pool.keep(self._is_fresh):
                await self._pool.changed.wait(0.5)

    def _is_fresh(self, delivery: Delivery) -> bool:
        """A group is of a version that we hold, or was under way when the last patch came."""
        oldest = max(self._exchange.round - MAX_ROUNDS_BEHIND, self._chain.rolled_back)
        is_held = self._exchange.version_weights(delivery.round, delivery.digest) is not None
        return delivery.round >= oldest and (is_held or delivery.round < self._exchange.round)

    async def _admit(self, delivery: Delivery) -> None:
        """A peer's first group is always checked, and later ones by a draw that it cannot foresee.

        A dithered trainer holds only the present version, and checks a group of the one before against that.
        A gap then proves no lie, so the peer is not banned, but all its later groups of that kind are checked.
        """
        source, weights = delivery.source, self._exchange.version_weights(delivery.round, delivery.digest)
        if self._pool.is_banned(source) or (weights is None and source not in self._passed):
            return
        is_trusted = source in self._passed and (weights is not None or source not in self._doubted)
        if not is_trusted or not secrets.randbelow(CHECK_ONE_IN):
            gap = await compute(self._gap, weights or self._exchange.weights, delivery.group.rollouts)
            if gap is None:
                return
            if not gap <= MAX_MEAN_GAP:
                if weights is None:
                    self._doubted.add(source)
                else:
                    self._pool.ban(source, f"its log-probabilities are off by {gap:.2f} a token")
                    self._deliveries = [other for other in self._deliveries if other.source != source]
                return
            self._passed.add(source)
        self._deliveries.append(delivery)

    def _gap(self, weights: Weights, rollouts: Sequence[Rollout]) -> float | None:
        """None if there is no memory to tell."""
        try:
            ours = self._grpo.logprobs_under(weights, rollouts)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return None
        theirs = ours.new_tensor([logprob for rollout in rollouts for logprob in rollout.logprobs])
        return float((ours - theirs).abs().mean())
