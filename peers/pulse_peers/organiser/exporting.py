"""`export`: a sealed version as a Hugging Face folder, from the swarm or from a stopped peer's home."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from pulse_peers.inference.folder import write_export
from pulse_peers.monitor.watching.stored import asking_home
from pulse_peers.organiser.card import about_run
from pulse_swarm.errors import PulseError
from pulse_swarm.node.base_model import BaseModel, fetch_base_model, open_base_model
from pulse_swarm.node.config import PeerConfig
from pulse_swarm.node.process import compute
from pulse_swarm.protocol.retention import Kept
from pulse_swarm.protocol.spec import Run, RunSpec
from pulse_swarm.retention.listing import learn_kept
from pulse_swarm.storage.catch_up import CatchUpPlan, digest_at, local_plan, require_plans
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import KEPT, Home
from pulse_swarm.storage.payloads import Store
from pulse_swarm.storage.readonly import borrowed
from pulse_swarm.sync.checkpoint import read_checkpoint
from pulse_swarm.telemetry.reading import Ask


def _write(
    out: Path,
    run: Run,
    base: BaseModel,
    store: Store,
    plan: CatchUpPlan,
    round: int,
    digest: bytes,
    about: str,
) -> str:
    first = base.weights()
    weights = read_checkpoint(store.path(plan.whole)) if plan.whole else first
    patches = list(map(store.path, plan.patches))
    write_export(
        out, base.folder, weights, patches, run.id.hex(), run.spec.model.name, round, digest, first, about
    )
    return f"wrote round {round} (digest {digest.hex()}) to {out}"


def _best_round(kept: Kept) -> int:
    if kept.best is None:
        raise PulseError(
            "no score of this run is known here. Only voters and bootstraps keep them, and they take them from "
            "`serve --evaluate-every` with a trainer's join code"
        )
    return kept.best.round


@contextmanager
def _opened(home: Home) -> Iterator[tuple[Home, History]]:
    run = home.run() if home.exists() else None
    if run is None:
        raise PulseError(f"{home.path} is not a run folder or a peer's home; give one, or a join code")
    with (
        nullcontext(home) if os.access(home.path, os.W_OK) else borrowed(home) as usable,
        usable.locked(),
        closing(History(usable.log, run)) as history,
    ):
        yield usable, history


def stored_spec(home: Home, round: int) -> RunSpec:
    """As the owner has amended it for the round."""
    with _opened(home) as (_, history):
        return history.chain.spec_at(round)


async def export_from_swarm(config: PeerConfig, out: Path, round: int | None, best: bool = False) -> str:
    async with config.join(None) as swarm:
        await swarm.require_sync()
        if reason := swarm.chain.refusal(swarm.identity.id, swarm.client.hello.shown, "inference"):
            raise PulseError(f"{reason}; give the --home of a peer that it admitted, or ask for a new code")
        kept = await learn_kept(swarm)
        round = _best_round(kept) if best else swarm.chain.sealed_round if round is None else round
        choices = require_plans(swarm.history, swarm.store, round)
        base = await fetch_base_model(swarm)
        plan = await swarm.fetch_plan(choices, round)
        hubs: list[Ask] = [partial(swarm.client.call, hub) for hub in swarm.mesh.connected_servers()]
        about = await about_run(swarm.history, hubs, round, kept.scores)
        return await compute(
            _write, out, swarm.run, base, swarm.store, plan, round, digest_at(swarm.history, round), about
        )


def export_from_home(home: Home, out: Path, round: int | None, best: bool = False) -> str:
    """With no round given, the newest one that the home can rebuild."""
    path = home.path
    with _opened(home) as (home, history):
        run, store, newest = history.chain.run, Store(home.payloads), history.chain.sealed_round
        history.note_kept((kept := home.load(KEPT, Kept) or Kept()).versions)
        if best:
            round = _best_round(kept)
        elif round is None:
            sealed = (version.round for version in history.versions_back(newest))
            round = next((round for round in sealed if local_plan(history, store, round)), newest)
        digest = digest_at(history, round)
        plan = local_plan(history, store, round)
        if plan is None or not all(map(store.verify, plan.payloads)):
            if history.kept:  # a hub's home, so no one else has more
                require_plans(history, store, round)
            raise PulseError(f"{path} does not hold round {round}; export it with the join code instead")
        with asking_home(home, history) as ask:
            about = asyncio.run(about_run(history, [ask], round, kept.scores))
        base = open_base_model(run.spec.model, home, store)
        message = _write(out, run, base, store, plan, round, digest, about)
        return message + (f"; the newest sealed round that it knows of is {newest}" if newest > round else "")
