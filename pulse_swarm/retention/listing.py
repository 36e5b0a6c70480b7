"""Asking the hubs which old versions they keep."""

import asyncio
from contextlib import suppress

from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.retention import MAX_KEPT, Kept, SignedKeeping, SwapKept

ASK_SECONDS = 5.0


async def ask_hubs(swarm: Swarm, rules: SignedKeeping | None = None) -> Kept | None:
    """Tell them the newest rules, and put their answers together. None if none of them keeps versions."""

    async def ask(hub: bytes) -> Kept | None:
        with suppress(PeerFailure):
            return await swarm.client.if_supported(hub, SwapKept(rules=rules), Kept, ASK_SECONDS)
        return None

    hubs = swarm.mesh.connected.intersection(swarm.mesh.hubs())
    answers = list(filter(None, await asyncio.gather(*map(ask, hubs))))
    kept = Kept()
    for answer in answers:
        kept = kept.with_rules(answer.signed, swarm.chain).with_scores(answer.scores, swarm.chain)
    versions = sorted((v for answer in answers for v in answer.versions), key=lambda v: v.patch is not None)
    by_round = {version.round: version for version in versions}
    return kept.model_copy(update={"versions": tuple(by_round.values())[:MAX_KEPT]}) if answers else None


async def learn_kept(swarm: Swarm) -> Kept:
    """From now on, plans may start from a version that a hub keeps."""
    kept = await ask_hubs(swarm) or Kept()
    swarm.history.note_kept(kept.versions)
    return kept
