"""Asking the servers which old versions they keep."""

import asyncio
from contextlib import suppress

from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.retention import MAX_KEPT, Kept, SignedKeeping, SwapKept

ASK_SECONDS = 5.0


async def ask_servers(swarm: Messaging, rules: SignedKeeping | None = None) -> Kept | None:
    """Tell the servers the owner's newest rules, and merge what they answer. None if none of them answers."""

    async def ask(server: bytes) -> Kept | None:
        with suppress(PeerFailure):
            return await swarm.client.call(server, SwapKept(rules=rules), Kept, ASK_SECONDS)
        return None

    answers = list(filter(None, await asyncio.gather(*map(ask, swarm.mesh.connected_servers()))))
    kept = Kept()
    for answer in answers:
        kept = kept.with_rules(answer.signed, swarm.chain).with_scores(answer.scores, swarm.chain)
    versions = sorted((v for answer in answers for v in answer.versions), key=lambda v: v.patch is not None)
    by_round = {version.round: version for version in versions}
    return kept.model_copy(update={"versions": tuple(by_round.values())[:MAX_KEPT]}) if answers else None


async def learn_kept(swarm: Messaging) -> Kept:
    """From now on, plans may start from a version that a server keeps."""
    kept = await ask_servers(swarm) or Kept()
    swarm.history.note_kept(kept.versions)
    return kept
