"""`serve` and `follow`: an inference peer with an HTTP endpoint, or with a folder for another server."""

import asyncio
import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from pulse_peers.http_server import HttpServer
from pulse_peers.inference.engines import BuiltIn, Vllm
from pulse_peers.inference.supplying import Supplier, require_trainer_invite
from pulse_swarm.errors import PulseError
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.follower import Follower
from pulse_swarm.node.held_weights import Holder
from pulse_swarm.node.listening import Listener, is_loopback, url_of
from pulse_swarm.node.process import compute
from pulse_swarm.node.run_task import RunTask, refuse_external
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.retention.listing import learn_kept
from pulse_swarm.storage.catch_up import require_plans
from pulse_swarm.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from pulse_peers.inference import Engine
    from pulse_peers.inference.vllm.engine import VllmEngine

log = logging.getLogger(__name__)

SYNC_SECONDS = 5.0
GRACE_SECONDS = 5.0


@dataclass(frozen=True)
class HttpEndpoint:
    host: str
    port: int
    api_key: str | None

    def bind(self) -> socket.socket:
        listener = Listener(self.host, self.port, "--host or --port").bind()
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # asyncio skips it on such a socket
        if not is_loopback(listener.getsockname()[0]) and not self.api_key:
            log.warning("warning: anyone who can reach %s may use this endpoint; set --api-key", self.host)
        return listener


@dataclass(frozen=True)
class Duties:
    pinned: int | None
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


async def serve(config: PeerConfig, endpoint: HttpEndpoint, duties: Duties, kind: BuiltIn | Vllm) -> None:
    from pulse_peers.inference import create_app
    from pulse_peers.inference.merged_adapter import MergedAdapter

    pinned = duties.pinned
    with endpoint.bind() as listener:
        async with config.join("inference") as swarm:
            serving: Engine | VllmEngine | None = None
            task = await duties.check(swarm)

            def wanted() -> int:
                return swarm.chain.sealed_round if pinned is None else pinned

            name = swarm.run.spec.model.name
            app = create_app(
                lambda: serving if serving and serving.ready else None, wanted, name, endpoint.api_key
            )
            server = HttpServer(uvicorn.Config(app, log_level="warning"))
            http = asyncio.create_task(server.serve([listener]))
            url = f"{url_of(listener)}/v1"
            config.metrics.write("listening", url=url)
            engine: Engine | VllmEngine | None = None
            try:
                await swarm.sync(SYNC_SECONDS)
                if pinned is not None:
                    await learn_kept(swarm)
                    require_plans(swarm.history, swarm.store, pinned)
                base, engine = await kind.open(swarm)
                holder: Holder = engine
                if swarm.run.spec.adapts:
                    adapted, base = base, await fetch_base_model(swarm)
                    holder = await compute(MergedAdapter, base, adapted, engine)
                follower = Follower(swarm, base, holder, config.metrics)
                if not await follower.reach(wanted()) and pinned is not None:
                    raise PulseError(f"round {pinned} cannot be had now; try again when a voter is up")
                await engine.start()
                serving = engine
                log.info("serving round %d at %s", engine.round, url)
                if task and duties.evaluate_every:
                    swarm.spawn(_evaluate(swarm, task, engine, duties.evaluate_every, config.metrics))
                if duties.rollouts:
                    Supplier(swarm, engine)
                if pinned is None:
                    # In a task, since it may be waiting on the engine, which then has to close first.
                    swarm.spawn(follower.run())
                while not engine.failure:
                    await asyncio.sleep(0.5)
                raise PulseError(f"the engine has stopped ({engine.failure!r:.200}); start `serve` again")
            finally:
                await shut_down(server, http, engine.close if engine else None)


async def shut_down(server: HttpServer, http: asyncio.Task[None], close: Callable[[], None] | None) -> None:
    """Replies get a moment to finish, and then an error. uvicorn's own time limit ends them with tracebacks."""
    server.should_exit = True
    await asyncio.wait([http], timeout=GRACE_SECONDS)
    if close:
        await asyncio.to_thread(close)
    await asyncio.wait([http], timeout=1)
    for connection in list(server.server_state.connections):  # of clients that neither read nor leave
        connection.transport.abort()
    await http


async def _evaluate(
    swarm: Swarm, tasks: RunTask, engine: "Engine | VllmEngine", every: int, metrics: Metrics
) -> None:
    """Score the first version served in each stretch of `every` rounds, and the last of the run, each on its
    round's task. The presence signs the result."""
    chain = swarm.chain

    def is_due(scored: int) -> bool:
        is_last = chain.ended and scored < engine.round == chain.sealed_round
        return is_last or engine.round // every != scored // every

    while True:
        round = engine.round
        try:
            await tasks.move_to(round)
            round, digest, accuracy = await asyncio.to_thread(engine.evaluate, tasks.task)
        except PulseError as error:
            log.warning("round %d is not scored: %s", round, error)
        else:
            if chain.spec_at(round).task != tasks.spec.task:  # the weights have moved on meanwhile
                continue
            log.info("round %d: held-out accuracy %.3f", round, accuracy)
            metrics.write("evaluated", round=round, digest=digest.hex(), accuracy=accuracy)
        while not is_due(round):
            await asyncio.sleep(0.2)


async def follow(config: PeerConfig, out: Path, on_update: str | None) -> None:
    from pulse_peers.inference.folder import FollowedFolder

    async with config.join("inference") as swarm:
        await swarm.sync(SYNC_SECONDS)
        base = await fetch_base_model(swarm)
        run_id, name = swarm.run.id.hex(), swarm.run.spec.model.name
        folder = await compute(
            lambda: FollowedFolder(out, base.folder, base.weights(), run_id, name, on_update)
        )
        follower = Follower(swarm, base, folder, config.metrics)
        if folder.round <= swarm.chain.sealed_round:
            await follower.reach(swarm.chain.sealed_round)
        await follower.run()
