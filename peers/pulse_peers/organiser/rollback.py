"""Making the payload with which a run goes back to an earlier version."""

from pulse_swarm.errors import PulseError
from pulse_swarm.node.anchors import store_version
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.records import Rollback
from pulse_swarm.retention.listing import learn_kept
from pulse_swarm.storage.catch_up import CatchUpPlan, digest_at, require_plans


async def fetch_rollback(swarm: Swarm, round: int) -> Rollback:
    if not swarm.run.spec.exchange.has_outer_step:
        raise PulseError(
            "the publisher's next weights would undo a rollback; publish the older weights instead"
        )
    await learn_kept(swarm)
    plan = await swarm.fetch_plan(require_plans(swarm.history, swarm.store, round), round)
    return await make_rollback(swarm, plan, round)


async def make_rollback(swarm: Swarm, plan: CatchUpPlan, round: int) -> Rollback:
    """The plan's payloads are at hand."""
    swarm.store.in_use.append(lambda: plan.payloads)
    base, digest = await fetch_base_model(swarm), digest_at(swarm.history, round)
    try:
        patch = await store_version(swarm, base, plan, round)
    except PulseError as error:
        raise PulseError(f"round {round} cannot be rebuilt ({error}); choose an earlier one") from None
    swarm.store.in_use.append(lambda: [patch])
    return Rollback(round=round, digest=digest, patch=patch)
