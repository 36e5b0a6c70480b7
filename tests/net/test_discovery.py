"""Finding the run and its peers: addresses, the DHT, gossip and clocks."""

import asyncio
import secrets
import shutil
import sys
import time
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace

import pytest
from hivemind.dht.routing import DHTID
from hivemind.p2p import PeerID

from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery import roster
from pulse_swarm.net.discovery.dht import Dht
from pulse_swarm.net.discovery.heartbeat import Heartbeats
from pulse_swarm.net.discovery.mesh import Bootstraps, Remembered
from pulse_swarm.net.log import replication
from pulse_swarm.net.log.replication import Replication
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport.rpc import PeerFailure
from pulse_swarm.node import joining
from pulse_swarm.protocol.identity import Identity, Signed, multihash
from pulse_swarm.protocol.records import Amendment, SignedAmendment
from pulse_swarm.protocol.wire import pack
from pulse_swarm.retention import pruning
from pulse_swarm.storage.home import Home
from tests.net.swarms import DIAL_OUT, eventually, fetch, invented, payload, put

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def nothing(*_):
    return False


async def poster(net):
    """Stores raw records at the bootstrap's DHT node, and says whether each was taken."""
    peer = await net.add(None)
    node = await Dht(peer.daemon, peer.identity.id, net.run.id, peer.roster)._current_node()
    bootstrap = PeerID(multihash(net.bootstrap.identity.id))
    while not await node.protocol.call_ping(bootstrap):
        await asyncio.sleep(0.05)
    node.protocol.wait_timeout = 60

    async def post(value, subkey, key=net.run.id, life=30):
        (taken,) = await node.protocol.call_store(
            bootstrap, [DHTID.generate(source=key)], [pack(value)], time.time() + life, [subkey]
        )
        return taken

    return post


async def test_a_join_uses_the_address_that_answers(net):
    dead = [net.dead_address(silent).of(secrets.token_bytes(32)) for silent in (False, True)]
    peer = await net.add(code=replace(net.code, addresses=(*dead, *net.code.addresses)))
    assert await fetch(peer, put(net.bootstrap, b"weights")) == b"weights"


async def test_a_first_join_with_every_address_down_says_so(net, monkeypatch):
    assert joining.CONTACT_SECONDS < 30
    monkeypatch.setattr(joining, "CONTACT_SECONDS", 0.3)
    dead = tuple(net.dead_address(silent).of(net.bootstrap.identity.id) for silent in (False, True))
    with pytest.raises(PulseError, match=f"no bootstrap answers at .*{dead[0].port}.*{dead[1].port}"):
        await net.add(code=replace(net.code, addresses=dead))


async def test_a_bootstrap_is_one_only_with_the_owners_say(net):
    """It comes before any test that gives the run a list of bootstraps."""
    claimant, bootstrap = (
        await net.add("bootstrap", code=net.invite("inference", 0)),
        net.bootstrap.identity.id,
    )
    its_id, addresses = claimant.identity.id, claimant.mesh.own_addresses()
    with (home := Home(net.folder / "with-remembered-peers")).locked():
        home.save("peers", Remembered(addresses=(str(addresses[0].of(its_id)),)))
    with (listed := Home(net.folder / "with-a-stored-list")).locked():
        listed.save(
            "bootstraps", Signed[Bootstraps].by(net.owner, net.run.id, Bootstraps(number=1, peers=(its_id,)))
        )
    peers = [
        net.bootstrap,
        *await asyncio.gather(*(net.add(name=name) for name in (None, home.path.name, listed.path.name))),
    ]
    meshes = [swarm.mesh for swarm in peers]
    await eventually(lambda: all(swarm.roster.get(its_id) for swarm in peers))
    forged = SignedAmendment.by(claimant.identity, net.run.id, Amendment(number=1, bootstraps=(its_id,)))
    assert not net.bootstrap.chain.is_next(forged)
    assert [mesh.is_bootstrap(its_id) for mesh in meshes] == [False, False, True, True]
    assert [mesh.servers() for mesh in meshes] == [[], [bootstrap], [bootstrap, its_id], [bootstrap, its_id]]

    await net.name_bootstraps(claimant, claimant)
    await eventually(lambda: all(mesh.is_bootstrap(its_id) for mesh in meshes))
    await net.name_bootstraps(claimant)
    await eventually(lambda: not any(its_id in mesh.servers() for mesh in meshes))


async def test_a_peer_returns_through_a_bootstrap_that_its_join_code_does_not_name(net):
    second = await net.add("bootstrap")
    await net.name_bootstraps(second, second)
    await eventually(lambda: net.bootstrap.roster.get(second.identity.id))
    peer = await net.add("inference", DIAL_OUT, name="peer")
    await eventually(
        lambda: second.identity.id in peer.mesh.servers() and peer.roster.get(second.identity.id)
    )
    await net.remove(peer)
    await net.remove(net.bootstrap)
    peer = await net.add("inference", DIAL_OUT, name="peer")
    assert await fetch(peer, put(second, b"weights")) == b"weights"
    await net.start_bootstrap()


async def test_failed_dials_do_not_delay_the_first_one_after_a_bootstrap_is_back(net):
    peer, bootstrap = await net.add(None), net.bootstrap.identity.id
    await eventually(lambda: bootstrap in peer.mesh.connected)
    await net.remove(net.bootstrap)
    await eventually(lambda: bootstrap not in peer.mesh.connected)
    for attempt in (
        peer.daemon.connect(bootstrap, net.code.addresses),
        peer.daemon.open_stream(bootstrap, "/any"),
    ):
        with pytest.raises(PeerFailure):
            await attempt
    await net.start_bootstrap()
    await peer.daemon.connect(bootstrap, net.code.addresses)
    assert bootstrap in await peer.daemon.connected()


async def test_peers_find_and_dial_each_other_through_the_dht_alone(net, monkeypatch):
    monkeypatch.setattr(Heartbeats, "ask_roster", nothing)
    listener, dialler = await asyncio.gather(net.add("trainer"), net.add("inference", DIAL_OUT))
    await eventually(lambda: listener.roster.get(dialler.identity.id))
    await eventually(lambda: listener.identity.id in dialler.mesh.connected)
    assert dialler.roster.get(listener.identity.id).role == "trainer"


async def test_the_dht_takes_only_presences_of_invited_peers(net):
    post, good = await poster(net), invented(net)
    stranger = invented(net, invited=False)
    forged = good.model_copy(update={"body": good.body.model_copy(update={"round": 7})})
    assert await post(good.encode(), good.signer)
    assert not await post(b"junk", good.signer)
    assert not await post(12, good.signer)
    assert not await post(stranger.encode(), stranger.signer)
    assert not await post(forged.encode(), good.signer)
    assert not await post(good.encode(), net.bootstrap.identity.id)
    assert not await post(good.encode(), None, life=60)  # which would replace the whole dictionary
    assert not await post(good.encode(), good.signer, key=b"another key")
    assert not await post(good.encode(), good.signer, life=3600)
    await eventually(lambda: net.bootstrap.roster.get(good.signer) == good.body)


async def test_an_old_presence_neither_replaces_a_newer_one_nor_revives_its_peer(net, monkeypatch):
    identity, known = Identity(secrets.token_bytes(32)), roster.Members(net.bootstrap.chain)
    old, new = (invented(net, identity, sequence=number) for number in (1, 2))
    assert known.add(new) and not known.add(old) and known.present() == [new]
    later = time.monotonic() + roster.FRESH_SECONDS + 1
    monkeypatch.setattr(roster, "time", type("Clock", (), {"monotonic": lambda: later}))
    assert not known.add(new) and known.present() == []


async def test_a_commit_arrives_by_gossip_alone(net, monkeypatch):
    trainer, follower = await asyncio.gather(net.add("trainer", DIAL_OUT), net.add("inference", DIAL_OUT))
    await asyncio.gather(trainer.require_sync(), follower.require_sync())
    monkeypatch.setattr(Replication, "pull", nothing)
    await form_mesh(net.bootstrap, [trainer, follower], net.bootstrap, replication.topic(net.run.id, "log"))
    await net.close_round(trainer)
    await eventually(lambda: follower.chain.round == trainer.chain.round)


async def test_a_voter_tells_a_crowd_that_gossip_would_not_reach_at_once(net, monkeypatch):
    trainer, follower = await asyncio.gather(net.add("trainer", DIAL_OUT), net.add("inference", DIAL_OUT))
    await asyncio.gather(trainer.require_sync(), follower.require_sync())
    await eventually(lambda: {trainer.identity.id, follower.identity.id} <= net.bootstrap.mesh.members())
    for name in ("pull", "_publish"):
        monkeypatch.setattr(Replication, name, nothing)
    monkeypatch.setattr(replication, "GOSSIP_FANOUT", 2)
    await net.close_round(trainer)
    await eventually(lambda: follower.chain.round == trainer.chain.round)


async def form_mesh(speaker, listeners, bootstrap, topic):
    """Subscribe all to a topic, and wait until messages are forwarded to each. Returns what each hears.

    One message proves nothing: a peer outside the mesh is offered it at the next heartbeat, and then loses
    what is sent before it joins. Heartbeats are 1 s apart, so only the mesh carries three in turn in less.
    """
    heard = {peer: [] for peer in {speaker, bootstrap, *listeners}}
    for peer, messages in heard.items():

        async def receive(origin, data, messages=messages):
            messages.append((origin, data))

        peer.spawn(peer.daemon.subscribe(topic, receive))

    async def reach_all(data):
        await speaker.daemon.publish(topic, data)
        await eventually(lambda: all((speaker.identity.id, data) in messages for messages in heard.values()))

    async with asyncio.timeout(60):
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(0.9):
                    for _ in range(3):
                        await reach_all(secrets.token_bytes(8))
                return heard


async def test_a_bootstrap_passes_every_message_to_a_mesh_of_peers_that_have_only_it(net):
    speaker, *listeners = await net.several(6, None)
    heard = await form_mesh(speaker, listeners, net.bootstrap, "test")
    sent = {(speaker.identity.id, b"%d" % number) for number in range(10)}
    for _, data in sent:
        await speaker.daemon.publish("test", data)
    await eventually(lambda: all(sent <= set(messages) for messages in heard.values()))


async def test_clocks_an_hour_off_work_and_are_reported(net, monkeypatch, caplog):
    skew, true_time = ContextVar("skew", default=0), time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + skew.get())
    monkeypatch.setattr(time, "time_ns", lambda: int(time.time() * 1e9))
    for name, module in list(sys.modules.items()):
        if name.startswith("hivemind") and hasattr(module, "get_dht_time"):
            monkeypatch.setattr(module, "get_dht_time", time.time)

    async def add(seconds):
        skew.set(seconds)  # the peer's tasks inherit it
        return await net.add("trainer")

    peers = await asyncio.gather(*map(add, (3600, -3600, 0)))
    await eventually(lambda: all(a.roster.get(b.identity.id) for a in peers for b in peers))
    for peer in peers:
        await net.close_round(peer)
    await eventually(lambda: "3600 s ahead of" in caplog.text and "3600 s behind" in caplog.text)


async def test_a_dht_full_of_dead_peers_stops_no_join(net):
    post = await poster(net)
    addresses = [(str(net.dead_address(silent)),) for silent in (False, True)]
    dead = [
        invented(net, role=("trainer", "bootstrap")[n % 10 == 0], addresses=addresses[n % 2])
        for n in range(200)
    ]
    for signed in dead:
        assert await post(signed.encode(), signed.signer, life=100)
    trainer = await net.add("trainer")
    await eventually(lambda: all(trainer.roster.get(signed.signer) for signed in dead))
    await net.close_round(trainer)
    assert await fetch(trainer, put(net.bootstrap, payload(3))) == payload(3)


async def test_a_second_peer_on_a_copy_of_a_home_is_refused(net):
    first = await net.add(name="original", options=DIAL_OUT)
    bootstrap = net.bootstrap.identity.id
    await eventually(lambda: first.heartbeats.heads())
    shutil.copytree(first.home.path, net.folder / "copy")
    second = await net.add(name="copy", options=DIAL_OUT)
    async with asyncio.timeout(60):
        while not second.failure:
            await first.heartbeats.tell(bootstrap)
            second.presence.update(round=second.presence.current.round + 1)
            await asyncio.sleep(0.05)
    await eventually(net._tasks[second].done)
    with pytest.raises(PulseError, match="copy of this home"):
        await net.remove(second)
    await eventually(lambda: first.heartbeats.heads())
    assert first.failure is None


async def test_a_peer_with_no_vote_drops_what_it_only_wishes_to_keep(net, monkeypatch):
    monkeypatch.setattr(pruning, "PERIOD_SECONDS", 0.05)
    peer = await net.add(options=Options(max_disk=50 * 10**6))
    pinned, (wished, _) = put(peer, payload(1)), peer.store.add(lambda file: file.write(payload(1, seed=1)))
    peer.store.preferred.append(lambda: [wished])
    await asyncio.sleep(0.2)
    for size in (10**6, 50 * 10**6):  # fits as it is; can never fit
        peer.pruner.make_room(size)
        assert peer.store.holds(wished)
    peer.pruner.make_room(50 * 10**6 - peer.store.used + 1)
    assert peer.store.holds(pinned) and not peer.store.holds(wished)


async def test_a_revoked_peer_stops_however_far_gossip_has_taken_its_log(net, monkeypatch):
    peer, trainer = await net.add(), await net.add("trainer")
    bootstrap = net.bootstrap.identity.id
    await eventually(lambda: peer.heartbeats.heads())
    with monkeypatch.context() as patch:
        patch.setattr(peer.heartbeats, "tell", nothing)
        await net.close_round(trainer)
        await net.close_round(trainer)
        await net.revoke(peer.identity.id, trainer)
        for certificate in net.bootstrap.history.certificates(peer.chain.round):
            peer.replication.add(certificate)
    assert not await peer.heartbeats.tell(bootstrap)
    await eventually(net._tasks[peer].done)
    with pytest.raises(PulseError, match="removed this peer"):
        await net.remove(peer)
