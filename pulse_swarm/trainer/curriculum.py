"""Keeping a GRPO trainer on each round's task and settings, and on its own share of the prompts."""

import logging

from pulse_swarm.net.interfaces import Membership
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask
from pulse_swarm.rl.grpo import GrpoLearner
from pulse_swarm.trainer.remote_groups import RemoteGroups
from pulse_swarm.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class Curriculum:
    def __init__(
        self,
        swarm: Membership,
        trainer: Trainer,
        tasks: RunTask,
        learner: GrpoLearner,
        remote: RemoteGroups | None,
        seed: int,
    ) -> None:
        self._chain, self._trainer, self._tasks = swarm.chain, trainer, tasks
        self._learner, self._remote, self._seed = learner, remote, seed
        self._peer, self._dealt = swarm.identity.id, frozenset[bytes]()

    async def follow(self) -> None:
        """Before each step. One that is taken while a contribution travels belongs to the round after that."""
        offer = self._trainer.outbox.offer
        round = (offer.round if offer else self._trainer.exchange.round) + 1
        if await self._tasks.move_to(round):
            task, run, seed = self._tasks.task, self._tasks.spec.settings, self._seed + round
            await compute(self._learner.set_task, task, run.prompts_per_step, run.group_size, seed)
            self._dealt = frozenset()
            if self._remote:
                self._remote.set_task(self._tasks.spec, task, seed)
            log.info(
                "from round %d on, the task is %r, with %d prompts a step, %d samples of each and up to %d tokens",
                *(round, run.task, run.prompts_per_step, run.group_size, task.max_new_tokens),
            )
        settings = self._chain.settings(round)
        self._learner.set_rule(settings.adam_beta1, settings.choose_prompts)
        if (trainers := self._chain.contributors) and trainers != self._dealt:
            self._dealt = trainers
            for deck in [self._learner.deck, *([self._remote.deck] if self._remote else [])]:
                deck.deal(self._peer, trainers)
