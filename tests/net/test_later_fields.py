"""Over real streams, a run of codec 1 carries no later field, except in a kind of request that is itself new."""

import pytest

from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.requests import GetLog, Head, LogPage
from pulse_swarm.protocol.wire import Extension
from tests.net.swarms import Network, eventually
from tests.protocol.test_growth import later

LaterHead = later(Head)


class Ask(Extension):
    pass


async def test_later_fields_and_requests_do_an_older_peer_no_harm(tmp_path):
    async def answer(*_):
        return LaterHead(round=0, sealed=0, extra=7)

    net = Network(tmp_path, codec=1)
    try:
        await net.start_bootstrap()
        peer, hub = await net.add(), net.bootstrap.identity.id
        await eventually(lambda: hub in peer.mesh.connected)
        client = peer.client

        # The hub knows only today's fields, so it would refuse these whole.
        peer.check_ins.presence = later(Presence)(sequence=0, role="inference", name="grown", extra=1)
        await eventually(lambda: getattr(net.bootstrap.roster.get(peer.identity.id), "name", "") == "grown")
        assert await client.if_supported(hub, Ask(), LaterHead) is None
        assert not (await client.call(hub, later(GetLog)(after=0, extra=1), LogPage)).more

        net.bootstrap.server.route(Ask, answer)
        net.bootstrap.server.route(GetLog, answer)
        assert (await client.if_supported(hub, Ask(), LaterHead)).extra == 7
        assert (await client.call(hub, GetLog(after=0), LaterHead)).extra == 0
        await net.remove(net.bootstrap)
        with pytest.raises(PeerFailure):
            await client.if_supported(hub, Ask(), LaterHead)
    finally:
        await net.close()
