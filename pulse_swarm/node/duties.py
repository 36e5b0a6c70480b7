"""The work that every peer with a role runs in the background, beside that role."""

import logging
from importlib import import_module

from pulse_swarm.net.relaying import Relaying
from pulse_swarm.node.handover import inherit
from pulse_swarm.node.process import housekeeping, outer_step
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.retention.anchoring import Anchoring
from pulse_swarm.retention.archive import StoreVersion, VersionArchive
from pulse_swarm.storage.catch_up import CatchUpPlan
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.telemetry.service import TelemetryService

log = logging.getLogger(__name__)


def start_duties(swarm: Swarm, metrics: Metrics) -> None:
    """Start what a peer of any role does once the owner names it as a voter or a verifier, and its reporting."""
    store_version = _version_writer(swarm)
    archive = VersionArchive(swarm, store_version)
    telemetry = TelemetryService(swarm, archive.hear_score, metrics.hear_standing)
    archive.start()
    telemetry.start()
    metrics.attach(swarm, telemetry)
    swarm.spawn(inherit(swarm, telemetry, archive))
    swarm.spawn(Anchoring(swarm, store_version).run())
    Relaying(swarm).serve()
    swarm.spawn(_assemble_once_sliced(swarm, metrics))
    if swarm.role and swarm.run.spec.exchange.verifies_beside(swarm.role):
        swarm.spawn(_verify_once_named(swarm, metrics))


def _version_writer(swarm: Swarm) -> StoreVersion:
    base = None

    async def write(plan: CatchUpPlan, round: int) -> Ref | None:
        nonlocal base
        # Importing torch would hold up a voter's thread for seconds.
        await housekeeping(import_module, "pulse_swarm.node.anchors")
        from pulse_swarm.node.anchors import store_version
        from pulse_swarm.node.base_model import fetch_base_model
        from pulse_swarm.sync import PatchError

        base = base or await fetch_base_model(swarm)
        try:
            return await store_version(swarm, base, plan, round)
        except PatchError as error:
            log.warning("round %d cannot be rebuilt: %s", round, error)
            return None

    return write


async def _verify_once_named(swarm: Swarm, metrics: Metrics) -> None:
    await swarm.changed.until(lambda: swarm.identity.id in swarm.chain.verifiers)
    await outer_step(import_module, "pulse_swarm.verifier.duty")
    from pulse_swarm.verifier.duty import verify_beside

    await verify_beside(swarm, metrics)


async def _assemble_once_sliced(swarm: Swarm, metrics: Metrics) -> None:
    await swarm.changed.until(lambda: swarm.chain.slices and swarm.voting.is_voter)
    await outer_step(import_module, "pulse_swarm.slices.assembly")
    from pulse_swarm.slices.assembly import Assembly

    await Assembly(swarm, metrics).run()
