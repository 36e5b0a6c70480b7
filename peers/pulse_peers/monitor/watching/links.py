"""Each peer's direct links, and how much they spare the bootstraps, as peers have reported to those."""

from collections.abc import Iterable
from contextlib import suppress

from pulse_peers.monitor.watching.summary import Status
from pulse_swarm.net.interfaces import Messaging
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.identity import peer_name
from pulse_swarm.protocol.nat import GetLinks, LinkState, LinkTable

ASK_SECONDS = 5.0


class Links:
    def __init__(self) -> None:
        self._states: dict[bytes, LinkState] = {}

    async def read(self, swarm: Messaging, servers: Iterable[bytes]) -> None:
        """A peer reports to the first bootstrap that it reaches, so that one's word counts over the others'."""
        states: dict[bytes, LinkState] = {}
        for server in filter(swarm.mesh.is_bootstrap, servers):
            with suppress(PeerFailure):
                table = await swarm.client.call(server, GetLinks(), LinkTable, ASK_SECONDS)
                states = dict(table.peers) | states
        self._states = states

    def of(self, peer: bytes) -> Status:
        state = self._states.get(peer)
        return {"links": state and list(map(peer_name, state.links)), "nat": state and state.nat}

    def direct_share(self) -> float | None:
        """Of the payload bytes that present peers have received, those that no bootstrap sent."""
        direct = sum(state.direct_bytes for state in self._states.values())
        total = direct + sum(state.bootstrap_bytes for state in self._states.values())
        return direct / total if total else None
