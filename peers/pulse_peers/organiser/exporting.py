"""`export`: a sealed version as a Hugging Face folder, from the swarm or from a stopped peer's home."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pulse_peers.inference.folder import write_export
from pulse_peers.monitor.watching.stored import asking_home
from pulse_peers.organiser.card import about_run
from pulse_swarm.errors import PulseError
from pulse_swarm.node.base_model import BaseModel, fetch_base_model, open_base_model
from pulse_swarm.node.config import PeerConfig, read_join_to_look
from pulse_swarm.node.process import completed, compute
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.retention import Kept
from pulse_swarm.protocol.spec import RunSpec
from pulse_swarm.retention.listing import learn_kept
from pulse_swarm.storage.catch_up import CatchUpPlan, digest_at, local_plan, require_plans
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import KEPT, Home, HomeInUse
from pulse_swarm.storage.payloads import Store
from pulse_swarm.storage.readonly import borrowed
from pulse_swarm.sync.checkpoint import read_checkpoint
from pulse_swarm.telemetry.reading import Ask


@dataclass(frozen=True)
class Exported:
    round: int
    digest: bytes
    spec: RunSpec
    """As the owner had amended it for that round."""
    home: Home
    """Where the run's files lie."""
    newest: int
    """The newest sealed round, which a stopped peer's home may know of and be unable to rebuild."""


SpecCheck = Callable[[RunSpec], None]


def export(
    source: str,
    out: Path,
    round: int | None,
    best: bool,
    home: Path | None,
    to_evaluate: SpecCheck | None = None,
) -> Exported:
    """`source` is a stopped peer's folder, or else a way to join the run, with `home` as our own.

    `to_evaluate` may refuse the run before anything is fetched. The task and an adapter's base are then fetched too.
    """
    if os.path.isdir(path := Path(os.path.expanduser(source))):
        try:
            return export_from_home(Home(path), out, round, best, to_evaluate)
        except HomeInUse:
            if not Home(path).join_file.exists():
                raise HomeInUse(f"a peer is running in {source}; stop it, or give the join code") from None
    config = PeerConfig(read_join_to_look(source), home)
    return completed(_export_from_swarm(config, out, round, best, to_evaluate))


def _write(
    out: Path,
    home: Home,
    chain: Chain,
    base: BaseModel,
    store: Store,
    plan: CatchUpPlan,
    round: int,
    digest: bytes,
    about: str,
) -> Exported:
    first = base.weights()
    weights = read_checkpoint(store.path(plan.whole)) if plan.whole else first
    patches, run_id = list(map(store.path, plan.patches)), chain.run.id.hex()
    name = chain.run.spec.whole_model.name
    write_export(out, base.folder, weights, patches, run_id, name, round, digest, first, about)
    return Exported(round, digest, chain.spec_at(round), home, chain.sealed_round)


def _best_round(kept: Kept) -> int:
    if kept.best is None:
        raise PulseError(
            "no score of this run is known here. Only voters and bootstraps keep them, once trainers have scored "
            "a round, or `serve --evaluate-every` has with a trainer's join code"
        )
    return kept.best.round


@contextmanager
def _opened(home: Home) -> Iterator[tuple[Home, History]]:
    """The home, or a temporary copy if it is read-only, and its log."""
    run = home.run() if home.exists() else None
    if run is None:
        raise PulseError(f"{home.path} is not a run folder or a peer's home; give one, or a join code")
    with (
        nullcontext(home) if os.access(home.path, os.W_OK) else borrowed(home) as usable,
        usable.locked(),
        closing(History(usable.log, run)) as history,
    ):
        yield usable, history


async def _export_from_swarm(
    config: PeerConfig, out: Path, round: int | None, best: bool, to_evaluate: SpecCheck | None
) -> Exported:
    async with config.join(None) as swarm:
        await swarm.require_sync()
        if reason := swarm.chain.refusal(swarm.identity.id, swarm.client.hello.shown, "inference"):
            raise PulseError(f"{reason}; give the --home of a peer that it admitted, or ask for a new code")
        kept = await learn_kept(swarm)
        round = _best_round(kept) if best else swarm.chain.sealed_round if round is None else round
        choices = require_plans(swarm.history, swarm.store, round)
        if to_evaluate:
            to_evaluate(spec := swarm.chain.spec_at(round))
            await swarm.transfer.fetch_all(
                [(file, swarm.chain.voters) for file in spec.files], "the run's files"
            )
        base = await fetch_base_model(swarm)
        plan = await swarm.fetch_plan(choices, round)
        servers: list[Ask] = [partial(swarm.client.call, peer) for peer in swarm.mesh.connected_servers()]
        about = await about_run(swarm.history, servers, round, kept.scores)
        digest = digest_at(swarm.history, round)  # here, since only this thread may read the log
        return await compute(
            _write, out, swarm.home, swarm.chain, base, swarm.store, plan, round, digest, about
        )


def export_from_home(
    home: Home, out: Path, round: int | None, best: bool = False, to_evaluate: SpecCheck | None = None
) -> Exported:
    """With no round given, the newest one that the home can rebuild."""
    with _opened(home) as (usable, history):
        run, store, newest = history.chain.run, Store(usable.payloads), history.chain.sealed_round
        history.note_kept((kept := usable.load(KEPT, Kept) or Kept()).versions)
        if best:
            round = _best_round(kept)
        elif round is None:
            sealed = (version.round for version in history.versions_back(newest))
            round = next((round for round in sealed if local_plan(history, store, round)), newest)
        digest = digest_at(history, round)  # refuses a round that was never sealed
        if to_evaluate:
            to_evaluate(run.spec)
        plan = local_plan(history, store, round)
        if plan is None or not all(map(store.verify, plan.payloads)):
            if history.kept:  # a voter's or bootstrap's home, so no one else has more
                require_plans(history, store, round)
            raise PulseError(f"{home.path} does not hold round {round}; export it with the join code instead")
        with borrowed(home) as copy:
            about = asyncio.run(about_run(history, [asking_home(copy, history)], round, kept.scores))
        base = open_base_model(run.spec.model, usable, store)
        return _write(out, home, history.chain, base, store, plan, round, digest, about)
