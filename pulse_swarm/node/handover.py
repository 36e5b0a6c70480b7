"""Copying credit, metrics and kept versions from server to server, so that a run can move and lose nothing.

The log and the payloads that rebuild the run spread by themselves. These three are known only to the servers
that were there at the time, so each server copies them once from every other, and again when the voters change.
"""

import asyncio
from contextlib import suppress

from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.retention.archive import VersionArchive
from pulse_swarm.telemetry.service import TelemetryService

TICK_SECONDS = 0.5


async def inherit(swarm: ServerAccess, telemetry: TelemetryService, archive: VersionArchive) -> None:
    """A new voter says in its presence when it has all that the others had. `amend --voters` waits for that."""
    chain = swarm.chain
    has_telemetry: set[tuple[bytes, int]] = set()  # of a server, since a change of voters
    has_all: set[tuple[bytes, int]] = set()
    while True:
        await asyncio.sleep(TICK_SECONDS)
        since, former = chain.voters_since, chain.former_voters
        sources = swarm.mesh.connected.intersection([*swarm.mesh.servers(), *former]) - chain.revoked
        for source in sources if swarm.is_server else ():
            with suppress(PeerFailure):
                if (key := (source, since)) not in has_telemetry:
                    await telemetry.copy_from(source)
                    has_telemetry.add(key)
                if key not in has_all and await archive.copy_from(source):
                    has_all.add(key)
        # One server may lack what another has, so all that can be reached count, and one has to be a former voter.
        copied = {source for source in sources if (source, since) in has_all}
        if copied == sources and not {*copied, swarm.identity.id}.isdisjoint(former):
            swarm.presence.update(inherited=since)
