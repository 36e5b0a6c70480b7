"""`serve` and `follow`: an inference peer with an HTTP endpoint, or with a folder for another server."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from pulse_peers.http_server import serve_http
from pulse_peers.inference.app import create_app
from pulse_peers.inference.engines import BuiltIn, Vllm
from pulse_peers.inference.folder import FollowedFolder
from pulse_peers.inference.supplying import Supplier, require_trainer_invite
from pulse_swarm.errors import PulseError
from pulse_swarm.listening import Listener, is_loopback, url_of
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.follower import Follower
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask, refuse_external
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.retention.listing import learn_kept
from pulse_swarm.storage.catch_up import require_plans
from pulse_swarm.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from pulse_peers.inference.engine import Engine
    from pulse_peers.inference.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

SYNC_SECONDS = 5.0


@dataclass(frozen=True)
class ServeOptions:
    listener: Listener
    api_key: str | None
    pinned: int | None
    """A round to stay at, in place of the newest."""
    evaluate_every: int | None
    rollouts: bool

    def __post_init__(self) -> None:
        if self.rollouts and self.pinned is not None:
            raise PulseError("trainers take rollouts of the newest versions only; drop --round or --rollouts")

    async def check(self, swarm: Swarm) -> RunTask | None:
        """Refuse what cannot work, before the model is fetched. Returns the task, if it is to be scored."""
        spec = swarm.run.spec
        if spec.model.is_bare:
            raise PulseError(
                "this run's model is bare weights, with no config or tokenizer to serve; use `follow` or `export`"
            )
        if self.rollouts:
            refuse_external(spec, "drop --rollouts")
            require_trainer_invite(swarm)
        if not self.evaluate_every:
            return None
        refuse_external(spec, "drop --evaluate-every")
        return await RunTask.fetch(swarm)


async def serve(config: PeerConfig, options: ServeOptions, kind: BuiltIn | Vllm) -> None:
    engine: Engine | VllmEngine | None = None
    pinned, started = options.pinned, False
    with options.listener.bind() as listening:
        on_loopback, url = is_loopback(listening.getsockname()[0]), f"{url_of(listening)}/v1"
        if not on_loopback and not options.api_key:
            log.warning("warning: anyone who can reach %s may use it; set PULSE_SWARM_API_KEY", url)
        async with config.join("inference") as swarm:
            task, spec = await options.check(swarm), swarm.run.spec

            def wanted() -> int:
                return swarm.chain.sealed_round if pinned is None else pinned

            def ready_engine() -> "Engine | VllmEngine | None":
                return engine if started and engine and engine.ready else None

            app = create_app(ready_engine, wanted, spec.model.name, options.api_key, on_loopback)
            async with serve_http(app, listening, lambda: engine.close() if engine else None):
                config.metrics.write("listening", url=url)
                await swarm.sync(SYNC_SECONDS)
                if pinned is not None:
                    await learn_kept(swarm)
                    require_plans(swarm.history, swarm.store, pinned)
                base, engine = await kind.open(swarm)
                follower = Follower(swarm, base, engine, config.metrics)
                if not await follower.reach(wanted()) and pinned is not None:
                    raise PulseError(f"round {pinned} cannot be had now; try again when a voter is up")
                await engine.start()
                started = True
                log.info("serving round %d at %s", engine.round, url)
                if task and options.evaluate_every:
                    swarm.spawn(_evaluate(swarm, task, engine, options.evaluate_every, config.metrics))
                if options.rollouts:
                    Supplier(swarm, engine)
                if pinned is None:
                    # In a task, since it may be waiting on the engine, which then has to close first.
                    swarm.spawn(follower.run())
                while not engine.failure:
                    await asyncio.sleep(0.5)
                raise PulseError(f"the engine has stopped ({engine.failure!r:.200}); start `serve` again")


async def _evaluate(
    swarm: Swarm, tasks: RunTask, engine: "Engine | VllmEngine", every: int, metrics: Metrics
) -> None:
    """Measure the held-out accuracy once in every `every` rounds, and at the run's last, on that round's task."""
    chain = swarm.chain

    def is_due(scored: int) -> bool:
        is_last = chain.ended and not chain.awaits_seal and scored < engine.round == chain.sealed_round
        return is_last or engine.round // every != scored // every

    while True:
        round = engine.round
        try:
            await tasks.move_to(round)
            round, digest, accuracies = await asyncio.to_thread(engine.evaluate, tasks.task)
        except PulseError as error:
            log.warning("round %d is not scored: %s", round, error)
        else:
            if chain.spec_at(round).task != tasks.spec.task:  # the weights have moved on meanwhile
                continue
            accuracy, sources = fmean(accuracies.values()), {n: a for n, a in accuracies.items() if n}
            each = "".join(f", {name} {share:.3f}" for name, share in sources.items())
            log.info("round %d: held-out accuracy %.3f%s", round, accuracy, each)
            metrics.write("evaluated", round=round, digest=digest.hex(), accuracy=accuracy, sources=sources)
        while not is_due(round):
            await asyncio.sleep(0.2)


async def follow(config: PeerConfig, out: Path, on_update: str | None) -> None:
    async with config.join("inference") as swarm:
        await swarm.sync(SYNC_SECONDS)
        base = await fetch_base_model(swarm)
        run_id, name = swarm.run.id.hex(), swarm.run.spec.whole_model.name
        folder = await compute(
            lambda: FollowedFolder(out, base.folder, base.weights(), run_id, name, on_update)
        )
        follower = Follower(swarm, base, folder, config.metrics)
        if folder.round <= swarm.chain.sealed_round:
            await follower.reach(swarm.chain.sealed_round)
        await follower.run()
