import asyncio
import signal
import time
from types import SimpleNamespace

import pytest
import pytest_asyncio

from pulse_swarm.net import limits
from pulse_swarm.net.options import Options
from pulse_swarm.net.transfer import download, links, transfer
from pulse_swarm.net.transfer.download import Unavailable
from pulse_swarm.net.transport.rpc import Refused
from pulse_swarm.protocol.requests import Chunk, GetChunk, Have, Holding
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.storage import payloads as store
from tests.net.swarms import CHUNK, Network, connect, eventually, fetch, payload, put

pytestmark = pytest.mark.asyncio(loop_scope="module")
DATA = payload(23.5)
GOOD = 6  # chunks that a failing donor serves first


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_cast(shared_net):
    peer = await shared_net.add()
    first, second = await asyncio.gather(shared_net.donor(peer), shared_net.donor(peer))
    return SimpleNamespace(peer=peer, first=first, second=second)


@pytest.fixture
def cast(shared_cast, net, monkeypatch):
    """An inference peer and two donors, all with empty stores."""
    monkeypatch.setattr(transfer, "WAIT_SECONDS", 0.1)  # `put` wakes no Have that waits
    for swarm in net.peers():
        swarm.store.sweep((), 0)
        swarm.transfer.forget_dropped()
        swarm.mesh._distrusted.clear()
        swarm.served, swarm.on_have, swarm.on_chunk = [], None, None
    return shared_cast.peer, shared_cast.first, shared_cast.second


def fail(donor, receiver, fault):
    """The donor serves GOOD chunks, and once `receiver` has them it sets the event and turns to `fault`."""
    passed, fired = [], asyncio.Event()

    async def hook(swarm, reply):
        if len(passed) < GOOD:
            passed.append(reply)
            return reply
        await eventually(lambda: fired.is_set() or good_chunks(receiver) >= GOOD)
        fired.set()
        return await fault(swarm, reply)

    donor.on_chunk = hook
    return fired


def hold_until(opened):
    async def hold(_, reply):
        await opened.wait()
        return reply

    return hold


def good_chunks(swarm):
    held = b"".join(path.read_bytes() for path in swarm.home.payloads.glob(f"*.{len(DATA)}.part"))
    return sum(held[at : at + CHUNK] == DATA[at : at + CHUNK] for at in range(0, len(DATA), CHUNK))


async def hang(*_):
    await asyncio.Event().wait()


async def die(swarm, _):
    swarm.daemon.p2p._child.kill()
    await hang()


async def freeze(swarm, _):
    swarm.daemon.p2p._child.send_signal(signal.SIGSTOP)
    await hang()


async def lie(_, reply):
    return Chunk(data=bytes(len(reply.data)))


async def cut_short(_, reply):
    return Chunk(data=reply.data[:-1])


async def flood(_, reply):
    return Chunk(data=reply.data * 3)


@pytest.mark.parametrize("fault", [die, freeze, lie, cut_short, flood])
async def test_a_download_goes_on_elsewhere_and_keeps_its_good_chunks(net, cast, fault, monkeypatch):
    monkeypatch.setattr(download, "SECOND_TRY_SECONDS", 0.2)
    peer, bad, good = cast
    if fault in (die, freeze):
        bad = await net.donor(peer)
    fired = fail(bad, peer, fault)
    fetching = asyncio.create_task(fetch(peer, put(bad, DATA), bad, good))
    await fired.wait()
    put(good, DATA)
    assert await fetching == DATA
    assert set(good.served) == set(range(24)) - set(bad.served[:GOOD])


async def test_good_chunks_outlast_a_restart(net, cast):
    _, bad, good = cast
    await connect(bad, peer := await net.add(name="restarted"))
    fired = fail(bad, peer, hang)
    fetching = asyncio.create_task(fetch(peer, ref := put(bad, DATA), bad))
    await fired.wait()
    with pytest.raises(Unavailable, match="no peer that is online"):
        await fetch(peer, ref, bad, patience=0.1)
    fetching.cancel()
    await net.remove(peer)
    await connect(good, peer := await net.add(name="restarted"))
    assert await fetch(peer, put(good, DATA), good) == DATA
    assert set(good.served) == set(range(24)) - set(bad.served)


async def test_a_donor_with_a_false_hash_list_is_shunned(net, cast):
    peer, bad, _ = cast
    bad.on_have = lambda reply: Holding(chunks=reply.chunks, hashes=bytes(32 * 24))
    fetching = asyncio.create_task(fetch(peer, put(bad, DATA), bad))
    await eventually(lambda: bad.identity.id not in peer.mesh.donors(frozenset([bad.identity.id])))
    put(net.bootstrap, DATA)
    assert await fetching == DATA
    assert not bad.served


async def test_a_trickling_donor_does_not_keep_a_peer_from_the_bootstrap(net, cast, monkeypatch):
    monkeypatch.setattr(download, "SECOND_TRY_SECONDS", 600)
    monkeypatch.setattr(links, "MAX_WINDOW", 2)
    (peer, slow, _), data = cast, payload(12)

    async def trickle(_, reply):
        await eventually(lambda: net.bootstrap.transfer.uploaded[ref] >= len(data) / 2)
        return reply

    slow.on_chunk = trickle
    peer.mesh._links.clear()
    fetching = asyncio.create_task(fetch(peer, ref := put(slow, data), slow))
    await eventually(lambda: slow.transfer.uploaded[ref])  # it has offered every chunk by now
    put(net.bootstrap, data)
    assert await fetching == data
    assert slow.served


async def test_a_bootstrap_is_spared_while_another_donor_keeps_pace(net, cast, monkeypatch):
    for name in ("HEAD_START_SECONDS", "SPARE_SECONDS", "SECOND_TRY_SECONDS"):
        monkeypatch.setattr(download, name, 60)  # however busy the machine is
    peer, other, _ = cast
    ref = put(net.bootstrap, DATA)
    assert await fetch(peer, put(other, DATA), other) == DATA
    assert not net.bootstrap.transfer.uploaded[ref]


async def test_a_bootstrap_deals_each_chunk_once_to_peers_with_links(net, cast, monkeypatch):
    for name in ("SPARE_SECONDS", "SECOND_TRY_SECONDS"):
        monkeypatch.setattr(download, name, 60)  # however busy the machine is
    await eventually(lambda: all(net.bootstrap.identity.id in peer.mesh.connected for peer in cast))
    ref = put(net.bootstrap, data := payload(40, seed=7))
    # The donors have the peer in common, and no link to each other.
    assert await asyncio.gather(*(fetch(peer, ref, *cast) for peer in cast)) == [data] * 3
    assert net.bootstrap.transfer.uploaded[ref] == len(data)


async def test_chunks_dealt_out_of_reach_come_from_the_bootstrap_after_all(net, cast, monkeypatch):
    monkeypatch.setattr(download, "MAX_GRACE_SECONDS", 0)
    peer, other, _ = cast
    ref = put(net.bootstrap, data := payload(8, seed=8))
    deal = Have(payload=ref, wanted=b"\xff", assign=5)
    hands = [await other.client.call(net.bootstrap.identity.id, deal, Holding) for _ in range(3)]
    assert [hand.assigned for hand in hands] == [b"\x1f", b"\xe0", b""]
    assert await fetch(peer, ref) == data


async def test_many_joiners_spread_over_the_holders_and_each_other(net, cast, monkeypatch):
    for name in ("INSIST_SECONDS", "SECOND_TRY_SECONDS"):
        monkeypatch.setattr(download, name, 60)  # however busy the machine is
    holders, joiners = cast[1:], [cast[0], *await net.several(4)]
    for index, joiner in enumerate(joiners):
        await asyncio.gather(*(connect(other, joiner) for other in (*holders, *joiners[:index])))
    data = payload(32)
    ref, _ = [put(holder, data) for holder in holders]

    async def keep_level(_, reply):
        """Else the rest could finish while one holder's daemon waits for a core."""
        await eventually(lambda: all(holder.transfer.uploaded[ref] for holder in holders))
        return reply

    for holder in holders:
        holder.on_chunk = keep_level
    assert await asyncio.gather(*(fetch(joiner, ref, *holders, *joiners) for joiner in joiners)) == [data] * 5
    assert all(0 < holder.transfer.uploaded[ref] <= 2 * len(data) for holder in holders)
    assert sum(joiner.transfer.uploaded[ref] for joiner in joiners) >= len(data)


async def test_a_lone_holder_serves_everyone_who_has_no_other_source(net, cast, monkeypatch):
    monkeypatch.setattr(download, "INSIST_SECONDS", 0.1)
    holder, *others = cast
    ref = put(holder, DATA)
    for peer in (*others, net.bootstrap):
        assert await fetch(peer, ref, holder) == DATA
    assert holder.transfer.uploaded[ref] >= 3 * len(DATA)


async def test_chunks_pass_between_peers_that_only_dial_out_as_they_arrive(net, cast):
    _, first, last = cast
    assert not first.daemon.addresses and not last.daemon.addresses
    fired, ref = fail(first, last, hold_until(opened := asyncio.Event())), put(first, DATA)
    fetching = asyncio.gather(fetch(net.bootstrap, ref, first), fetch(last, ref))
    await fired.wait()
    assert good_chunks(last) == good_chunks(net.bootstrap) == GOOD
    opened.set()
    assert await fetching == [DATA, DATA]


def flip(path):
    with path.open("r+b") as file:
        file.seek(5 * CHUNK + 7)
        file.write(bytes([DATA[5 * CHUNK + 7] ^ 1]))


def truncate(path):
    path.write_bytes(DATA[: 20 * CHUNK + 9])


def delete(path):
    path.unlink()


@pytest.mark.parametrize(("damage", "lacking"), [(flip, [5]), (truncate, range(20, 24)), (delete, range(24))])
async def test_a_damaged_payload_is_mended_with_only_the_chunks_that_it_lacks(cast, damage, lacking):
    peer, donor, _ = cast
    damage(path := peer.store.path(put(peer, DATA)))
    await peer.transfer.fetch_all([(put(donor, DATA), [donor.identity.id])], "a payload")
    assert path.read_bytes() == DATA
    assert set(donor.served) == set(lacking)


async def test_a_holder_never_serves_its_damage(net, cast, caplog):
    ref = put(net.bootstrap, DATA)
    flip(net.bootstrap.store.path(ref))
    with pytest.raises(Refused, match="missing"):
        await cast[0].client.call(net.bootstrap.identity.id, GetChunk(payload=ref, index=5), Chunk)
    assert not net.bootstrap.store.holds(ref)
    assert "is damaged" in caplog.text


@pytest.mark.parametrize("false_size", [0, 1000])
async def test_a_true_id_with_a_false_size_harms_nothing(cast, false_size):
    peer, donor, _ = cast
    fired, ref = fail(donor, peer, hold_until(opened := asyncio.Event())), put(donor, DATA)
    fetching = asyncio.create_task(fetch(peer, ref, donor))
    await fired.wait()
    with pytest.raises(Unavailable):
        await fetch(peer, Ref(id=ref.id, size=false_size), donor, patience=0.1)
    opened.set()
    assert await fetching == DATA


async def test_empty_payloads_and_those_with_larger_chunks_travel(cast, monkeypatch):
    monkeypatch.setattr(store, "MAX_CHUNKS", 8)
    peer, donor, _ = cast
    assert await fetch(peer, put(donor, b""), donor) == b""
    assert await fetch(peer, put(donor, DATA), donor) == DATA
    assert set(donor.served) == set(range(6))


async def test_max_upload_holds_over_all_downloaders(net, cast):
    rate, peers = 4_000_000, cast[1:]
    holder = await net.add("inference", Options(max_upload=rate))
    await asyncio.gather(*(connect(peer, holder) for peer in peers))
    refs = [put(holder, payload(16, seed)) for seed in range(2)]
    started, before = time.monotonic(), holder.client.traffic.sent
    await asyncio.gather(*(fetch(peer, ref, holder) for peer, ref in zip(peers, refs, strict=True)))
    # A busy machine only makes this truer. A quarter of a second's worth may go out at once.
    assert 32 * CHUNK <= holder.client.traffic.sent - before <= rate * (time.monotonic() - started + 0.3)


async def test_max_disk_refuses_a_download_that_does_not_fit(net, cast):
    peer = await net.add("inference", Options(max_disk=len(DATA) + CHUNK))
    first = put(net.bootstrap, DATA)
    peer.store.in_use.append(lambda: [first])
    await fetch(peer, first)
    with pytest.raises(OSError, match="--max-disk"):
        await fetch(peer, put(net.bootstrap, payload(2)))
    assert "--max-disk" in peer.transfer.disk.text
    assert await fetch(peer, put(net.bootstrap, payload(1))) == payload(1)
    assert sum(path.stat().st_size for path in peer.home.payloads.iterdir()) == len(DATA) + CHUNK


async def test_a_quick_run_of_downloads_leaves_an_idle_donor_its_streams(net, cast, monkeypatch):
    monkeypatch.setattr(transfer, "WAIT_SECONDS", 60)
    monkeypatch.setattr(download, "HEAD_START_SECONDS", 0)
    peer, idle, _ = cast
    await fetch(peer, ref := put(idle, b"x"), idle)
    for number in range(limits.MAX_STREAMS_PER_PEER + 16):
        await fetch(peer, put(net.bootstrap, b"%d" % number), idle)
    reply = await peer.client.call(idle.identity.id, GetChunk(payload=ref, index=0), Chunk)
    assert reply.data == b"x"


async def test_a_dithered_server_asks_other_members_only_when_the_author_fails_it(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "STUCK_SECONDS", 60)
    net, asked = Network(tmp_path, dithered=True), []
    answer = transfer.Transfer.answer_have

    def counted(self, peer, request):
        asked.append(self)
        return answer(self, peer, request)

    monkeypatch.setattr(transfer.Transfer, "answer_have", counted)
    try:
        await net.start_bootstrap()
        bootstrap, (author, other) = net.bootstrap, await net.several(2)
        await eventually(lambda: len(bootstrap.mesh.members()) == 2)
        assert await fetch(bootstrap, put(author, DATA), author) == DATA
        assert set(asked) == {author.transfer}
        monkeypatch.setattr(download, "STUCK_SECONDS", 0.2)
        assert await fetch(bootstrap, put(other, b"passed on"), author) == b"passed on"
    finally:
        await net.close()
