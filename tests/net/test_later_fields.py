"""Over real streams, a run of codec 1 carries no later field, except in a kind of request that is itself new."""

from functools import partial

import pytest

from pulse_peers.monitor.watching.view import View
from pulse_swarm.errors import PulseError
from pulse_swarm.net.log import replication
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node import swarm
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.requests import GetLog, Head, Heartbeat, LogPage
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
        peer.heartbeats.presence = later(Presence)(sequence=0, role="inference", name="grown", extra=1)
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


def unmarked(kind, **fields):
    """A message as a later release would send it, had it not marked a new field."""
    return type(kind.__name__, (kind,), {"__annotations__": {"extra": int}})(extra=1, **fields)


async def test_each_side_says_once_who_has_to_upgrade(tmp_path, caplog, monkeypatch):
    async def answer(*_):
        return unmarked(Head, round=0, sealed=0)

    async def answer_log(*_):
        return unmarked(LogPage, certificates=(), seal=None, more=False)

    async def newcomer():
        looker = await net.add(None)
        await eventually(lambda: hub in looker.mesh.connected)
        return looker

    async def sync_failure():
        looker = await newcomer()
        with pytest.raises(PulseError, match=f"log from voter {short_name(hub)}") as failure:
            await looker.require_sync()
        return str(failure.value)

    def warnings(peer):
        return [text for text in caplog.messages if text.startswith(f"peer {short_name(peer.identity.id)}")]

    net = Network(tmp_path)
    try:
        await net.start_bootstrap()
        watcher, hub = await net.add(None), net.bootstrap.identity.id
        await watcher.require_sync()
        for _ in range(2):
            assert await watcher.client.attempt(hub, unmarked(Heartbeat, presence=None), Head) is None
        (ours,), (theirs,) = warnings(net.bootstrap), warnings(watcher)
        assert "older pulse-swarm; ask the organiser to upgrade it" in ours
        assert "newer pulse-swarm; upgrade this one" in theirs

        net.bootstrap.server.route(Heartbeat, answer)
        with pytest.raises(
            PulseError, match=f"voter {short_name(hub)}: .* newer pulse-swarm; upgrade this one"
        ):
            await View(await newcomer()).first()

        monkeypatch.setattr(swarm, "SYNC_SECONDS", 0.05)
        net.bootstrap.server.route(GetLog, answer_log)
        assert "newer pulse-swarm; upgrade this one" in await sync_failure()
        monkeypatch.setattr(replication, "GetLog", partial(unmarked, GetLog))
        assert "older pulse-swarm; ask the organiser to upgrade it" in await sync_failure()
    finally:
        await net.close()
