"""Reaching the peers that generate rollouts: directly, or through a bootstrap when both ends are behind NAT."""

import asyncio
import random
from contextlib import suppress

from pulse_swarm.concurrency import race
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.net.limits import MAX_REPLY_BYTES
from pulse_swarm.net.transport.rpc import PeerFailure, Refused
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.requests import Refusal, Welcome
from pulse_swarm.protocol.rollouts import GetRollouts, Rollouts, SignedRollouts

# A peer gets this long for a group, queue included.
BASE_SECONDS, SECONDS_PER_TOKEN = 60.0, 1.0
PING_SECONDS, SILENT_SECONDS = 2.0, 5.0  # a link over UDP takes 30 s to show by itself that it has died


def sources(swarm: Messaging) -> list[bytes]:
    """Rollouts steer training, so only a peer that could have joined as a trainer may supply them."""
    return [
        signed.signer
        for signed in swarm.roster.present()
        if signed.body.rollouts and not swarm.chain.refusal(signed.signer, signed.body.shown, "trainer")
    ]


def largest_group(chain: Chain) -> tuple[int, int]:
    """The most samples, and the most tokens in each, that any of the run's rounds asks for."""
    specs = [chain.run.spec, *(chain.spec_at(change.start) for change in chain.task_changes)]
    tokens = max(spec.task.max_new_tokens if spec.task else 16 for spec in specs)
    return max(spec.settings.group_size for spec in specs), tokens


async def _call(swarm: Messaging, peer: bytes, request: GetRollouts) -> SignedRollouts:
    size, tokens = largest_group(swarm.chain)
    # msgpack takes up to 5 bytes for a token and 9 for its log-probability.
    limit = MAX_REPLY_BYTES + 14 * tokens * size
    return await swarm.client.call(
        peer, request, SignedRollouts, BASE_SECONDS + SECONDS_PER_TOKEN * tokens, limit
    )


async def _watch(swarm: Messaging, peer: bytes) -> None:
    """Returns when the peer stops answering."""
    with suppress(PeerFailure):
        while True:
            await asyncio.sleep(PING_SECONDS)
            with suppress(Refused):
                await swarm.client.call(peer, swarm.client.hello, Welcome, SILENT_SECONDS)


async def _directly(swarm: Messaging, request: GetRollouts) -> SignedRollouts | None:
    """None if the link has died."""
    calling = await race(_call(swarm, request.source, request), _watch(swarm, request.source))
    if calling.cancelled():
        await swarm.mesh.drop(request.source)
        return None
    try:
        return calling.result()
    except PeerFailure as error:
        if isinstance(error.__cause__, ConnectionError | EOFError):
            return None
        raise


async def ask(swarm: Messaging, request: GetRollouts) -> Rollouts:
    """The source's own answer to this very request. Every failure is a PeerFailure."""
    mesh = swarm.mesh
    signed = await _directly(swarm, request) if request.source in mesh.connected else None
    if signed is None:
        bootstraps = list(filter(mesh.is_bootstrap, mesh.connected))
        if not bootstraps:
            raise PeerFailure("no connection reaches it")
        signed = await _call(swarm, random.choice(bootstraps), request)
    if (
        signed.signer != request.source
        or signed.body.request != request.hash()
        or not signed.holds(swarm.run.id)
    ):
        raise PeerFailure("the answer is not the source's to this request")
    return signed.body


def pass_requests_on(swarm: Messaging) -> None:
    """For a bootstrap, to which every peer has a connection."""

    async def answer(_: bytes, request: GetRollouts) -> SignedRollouts | Refusal:
        source = request.source
        if (
            source not in swarm.mesh.connected
            or source not in sources(swarm)
            or swarm.mesh.is_bootstrap(source)
        ):
            return Refusal(code="missing", text="that peer offers no rollouts here")
        try:
            return await _call(swarm, source, request)
        except PeerFailure as error:
            busy = isinstance(error, Refused) and error.code == "busy"
            return Refusal(code="busy" if busy else "missing", text=str(error)[:400])

    swarm.router.route(GetRollouts, answer, need="trainer")
