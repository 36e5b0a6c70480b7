"""Peers compare their protocol numbers once, and on a mismatch both say who has to upgrade."""

import pytest

from pulse_peers.monitor.watching.view import View
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery import heartbeat
from pulse_swarm.net.transport import router
from pulse_swarm.node import joining, swarm
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.requests import PROTOCOL_NUMBER, GetRoster, Hello, Roster, Welcome
from pulse_swarm.protocol.spec import topic
from tests.net.swarms import Network, eventually

HERE, THERE = "newer pulse-swarm; upgrade this one", "older pulse-swarm; ask the organiser"


@pytest.fixture
async def net(tmp_path):
    network = Network(tmp_path)
    await network.start_bootstrap()
    yield network
    await network.close()


@pytest.mark.parametrize(("offset", "ours", "theirs"), [(-1, HERE, THERE), (1, THERE, HERE)])
async def test_each_side_says_once_who_has_to_upgrade(net, caplog, monkeypatch, offset, ours, theirs):
    monkeypatch.setattr(heartbeat, "LIVE_SECONDS", 0.1)
    monkeypatch.setattr(swarm, "SYNC_SECONDS", 0.05)
    await net.remove(await net.add(name="member"), await net.add(None, name="viewer"))
    monkeypatch.setattr(joining, "PROTOCOL_NUMBER", PROTOCOL_NUMBER + offset)
    with pytest.raises(PulseError, match=ours):
        await net.add()

    caplog.clear()
    await net.remove(net.bootstrap)
    await net.start_bootstrap()
    member = await net.add(name="member")
    await eventually(lambda: ours in (member.heartbeats.paused.text or ""))
    for peer, advice in ((net.bootstrap, ours), (member, theirs)):
        (line,) = [
            text for text in caplog.messages if text.startswith(f"peer {short_name(peer.identity.id)}")
        ]
        assert advice in line
    assert net.bootstrap.roster.get(member.identity.id) is None

    viewer = await net.add(None, name="viewer")
    await eventually(lambda: viewer.mesh.connected_servers())
    for look in (viewer.require_sync, View(viewer).first):
        with pytest.raises(PulseError, match=ours):
            await look()


async def test_a_greeting_with_fields_of_a_later_release_gets_the_same_advice(net):
    peer, server = await net.add(None), net.bootstrap.identity.id
    await eventually(lambda: server in peer.mesh.connected)
    later = type("Hello", (Hello,), {"__annotations__": {"extra": int}})
    hello = later(**dict(peer.client.hello) | {"protocol": PROTOCOL_NUMBER + 1}, extra=1)
    with pytest.raises(PulseError, match=THERE):
        await peer.client.call(server, hello, Welcome)


async def test_a_voter_that_comes_back_upgraded_is_noticed(net, monkeypatch):
    peer, server = await net.add(None), net.bootstrap.identity.id
    await eventually(lambda: server in peer.mesh.connected)
    await peer.client.call(server, GetRoster(), Roster)
    await net.remove(net.bootstrap)
    monkeypatch.setattr(router, "PROTOCOL_NUMBER", PROTOCOL_NUMBER + 1)
    await net.start_bootstrap()
    await peer.daemon.connect(server, net.bootstrap.mesh.own_addresses())
    peer.client.close()
    with pytest.raises(PulseError, match=HERE):
        await peer.client.call(server, GetRoster(), Roster)


async def test_gossip_does_not_give_the_run_id_away(net):
    published, publish = [], net.bootstrap.daemon.publish

    async def noted(name, data):
        published.append(name.encode() + data)
        await publish(name, data)

    net.bootstrap.daemon.publish = noted
    trainer = await net.add("trainer")
    await net.close_round(trainer)
    await net.close_round(trainer)
    await eventually(lambda: published)
    assert published[0].startswith(topic(net.run.id, "log").encode())
    assert not any(net.run.id in data or net.run.id.hex().encode() in data for data in published)
