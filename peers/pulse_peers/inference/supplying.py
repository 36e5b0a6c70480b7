"""`serve --rollouts`: generating groups for trainers, in the same batches as the HTTP API's requests."""

import asyncio
from collections import Counter
from typing import TYPE_CHECKING

from pulse_peers.inference.generation import generate
from pulse_peers.inference.interface import Piece, QueueFullError, Sampling
from pulse_swarm.errors import PulseError
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.net.limits import MAX_GROUPS, MAX_GROUPS_PER_TRAINER
from pulse_swarm.net.rollouts import largest_group
from pulse_swarm.protocol.requests import Refusal
from pulse_swarm.protocol.rollouts import GetRollouts, Rollouts, Sample, SignedRollouts

if TYPE_CHECKING:
    from pulse_peers.inference.engine import Engine
    from pulse_peers.inference.vllm.engine import VllmEngine


def require_trainer_invite(swarm: Messaging) -> None:
    if swarm.chain.refusal(swarm.identity.id, swarm.client.hello.shown, "trainer"):
        raise PulseError(
            "rollouts steer training, so --rollouts needs a trainer's join code; ask the organiser for one"
        )


class Supplier:
    def __init__(self, swarm: Messaging, engine: "Engine | VllmEngine") -> None:
        self._swarm, self._engine = swarm, engine
        self._under_way: Counter[bytes] = Counter()
        swarm.router.route(GetRollouts, self._answer, need="trainer")
        swarm.presence.update(rollouts=True)

    async def _answer(self, peer: bytes, request: GetRollouts) -> SignedRollouts | Refusal:
        swarm = self._swarm
        if request.source != swarm.identity.id:
            return Refusal(code="missing", text="only a bootstrap passes requests on")
        size, tokens = largest_group(swarm.chain)
        if request.size > size or request.tokens > tokens:
            return Refusal(code="busy", text="no round in this peer's log asks for so large a group")
        share = MAX_GROUPS if swarm.mesh.is_bootstrap(peer) else MAX_GROUPS_PER_TRAINER
        if self._under_way.total() >= MAX_GROUPS or self._under_way[peer] >= share:
            return Refusal(code="busy", text="too many groups are under way")
        self._under_way[peer] += 1
        try:
            rows = await self._generate(request)
        except Exception as error:  # the engine has logged any that is unexpected
            return Refusal(
                code="busy" if isinstance(error, QueueFullError) else "missing", text=str(error)[:400]
            )
        finally:
            self._under_way -= Counter([peer])
        version, *others = {row[0].version for row in rows}
        if others:
            return Refusal(code="busy", text="the weights changed within the group")
        samples = tuple(
            Sample(tokens=tuple(p.token for p in row), logprobs=tuple(p.sampled_logprob for p in row))
            for row in rows
        )
        rollouts = Rollouts(
            request=request.hash(), round=version.round, digest=version.digest, samples=samples
        )
        return SignedRollouts.by(swarm.identity, swarm.run.id, rollouts)

    async def _generate(self, request: GetRollouts) -> list[list[Piece]]:
        """A group that is larger than the engine's batch is made in parts."""
        settings, limit = self._swarm.run.spec.settings, request.tokens
        at_once, rows = self._engine.batch_size(len(request.prompt) + limit), list[list[Piece]]()
        while count := min(at_once, request.size - len(rows)):
            sampling = Sampling(limit, count, settings.temperature)
            rows += await asyncio.wrap_future(generate(self._engine.submit, [request.prompt], sampling))
        return rows
