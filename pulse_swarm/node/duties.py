"""The work that every peer with a role runs in the background, beside that role."""

import logging
from importlib import import_module

from pulse_swarm.node.handover import inherit
from pulse_swarm.node.process import compute
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.retention.archive import StoreVersion, VersionArchive
from pulse_swarm.storage.catch_up import CatchUpPlan
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.telemetry.service import TelemetryService

log = logging.getLogger(__name__)


def start_duties(swarm: Swarm, metrics: Metrics) -> None:
    """Start what a peer of any role does once the owner names it as a voter or a verifier, and its reporting."""
    archive = VersionArchive(swarm, _version_writer(swarm))
    telemetry = TelemetryService(swarm, archive.hear_score, metrics.hear_standing)
    archive.start()
    telemetry.start()
    metrics.attach(swarm, telemetry)
    swarm.spawn(inherit(swarm, telemetry, archive))
    if swarm.role and swarm.run.spec.exchange.verifies_beside(swarm.role):
        swarm.spawn(_verify_once_named(swarm, metrics))


def _version_writer(swarm: Swarm) -> StoreVersion:
    base = None

    async def write(plan: CatchUpPlan, round: int) -> Ref | None:
        nonlocal base
        # Importing torch would hold up a voter's thread for seconds.
        await compute(import_module, "pulse_swarm.node.anchors")
        from pulse_swarm.node.anchors import store_version
        from pulse_swarm.node.base_model import fetch_base_model
        from pulse_swarm.sync import PatchError

        base = base or await fetch_base_model(swarm)
        try:
            return await store_version(swarm, base, plan, round)
        except PatchError as error:
            log.warning("round %d cannot be kept: %s", round, error)
            return None

    return write


async def _verify_once_named(swarm: Swarm, metrics: Metrics) -> None:
    await swarm.changed.until(lambda: swarm.identity.id in swarm.chain.verifiers)
    await compute(import_module, "pulse_swarm.verifier.duty")
    from pulse_swarm.verifier.duty import verify_beside

    await verify_beside(swarm, metrics)
