"""Each limit refuses the peer that passes it, and no other."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import pytest_asyncio

from pulse_swarm.errors import PulseError
from pulse_swarm.net import limits
from pulse_swarm.net.options import Options
from pulse_swarm.net.transport import router
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.net.transport.rpc import PROTOCOL, Client, PeerFailure, Refused, Traffic
from pulse_swarm.node.averager import SparseAverager
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.presence import Offer, SignedOffer
from pulse_swarm.protocol.requests import (
    PROTOCOL_NUMBER,
    Chunk,
    GetChunk,
    GetLog,
    GetRoster,
    Have,
    Hello,
    Holding,
    LogPage,
    Refusal,
    Roster,
    Welcome,
)
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.wire import decode, pack
from pulse_swarm.storage.home import create_key
from tests.net.swarms import connect, eventually, fetch, invented, payload, put

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest.fixture(autouse=True)
def patient_servers(monkeypatch):
    """So that only a refusal can end a stream."""
    monkeypatch.setattr(router, "IDLE_SECONDS", 600)


@pytest.fixture
def clock(monkeypatch):
    """Stops the buckets' clock, so that no machine is too slow to pass a rate."""
    now = [float(int(time.monotonic()) + 1)]
    monkeypatch.setattr(limits, "time", SimpleNamespace(monotonic=lambda: now[0]))
    return now


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def honest(shared_net):
    return await shared_net.add("trainer")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def rude(shared_net):
    return await shared_net.add(None)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def strangers(shared_net):
    """Daemons that know the bootstrap's address and have no invite."""
    daemons = []
    for number in range(3):
        key = shared_net.folder / f"key{number}"
        daemons.append(daemon := Daemon(key, (), Options(), server=False))
        daemon.id = create_key(key).id
        await daemon.start()
        await daemon.connect(shared_net.bootstrap.identity.id, shared_net.code.addresses)
    yield [SimpleNamespace(daemon=daemon) for daemon in daemons]
    for daemon in daemons:
        await daemon.stop()


def showing(net, stranger, code, need="inference"):
    shown = code and code.invite.pass_for(net.run.id, stranger.daemon.id)
    return Client(
        stranger.daemon.open_stream, Hello(protocol=PROTOCOL_NUMBER, run=net.run.id, shown=shown, need=need)
    )


async def open_stream(net, peer):
    return await peer.daemon.open_stream(net.bootstrap.identity.id, PROTOCOL)


async def first_reply(held):
    """Streams reach the other end in any order."""
    replies = [asyncio.create_task(reply_on(streams)) for streams in held]
    try:
        return await next(asyncio.as_completed(replies))
    finally:
        for reply in replies:
            reply.cancel()


async def reply_on(streams):
    async with asyncio.timeout(60):
        return decode(await Traffic().read(streams[0], 1 << 20), Refusal, Roster, Welcome)


async def ask(streams, request):
    await Traffic().write(streams[1], request)
    return await reply_on(streams)


async def is_served(net, peer):
    data = payload(1.5, seed=net.bootstrap.store.used)
    return await fetch(peer, put(net.bootstrap, data)) == data


async def denial(net, client):
    """Why the bootstrap gives this client neither a payload's hashes nor its bytes."""
    ref, reasons = put(net.bootstrap, b"weights"), set()
    for request, reply in (
        (Have(payload=ref, wanted=b"\1", hashes=True), Holding),
        (GetChunk(payload=ref, index=0), Chunk),
    ):
        with pytest.raises(Refused) as refusal:
            await client.call(net.bootstrap.identity.id, request, reply)
        assert refusal.value.code == "denied"
        reasons.add(str(refusal.value))
    assert not net.bootstrap.transfer.uploaded[ref]
    return reasons.pop()


async def test_an_oversized_or_malformed_request_is_refused(net, rude, honest):
    cases = [
        ((limits.MAX_REQUEST_BYTES + 1).to_bytes(4), "over the limit"),  # and no body follows
        (b"\0\0\0\1\xc1", "msgpack"),
        (len(frame := pack((2, "Hello", {}))).to_bytes(4) + frame, "upgrade"),
        (len(frame := pack((1, "GetChunk", {"index": -1}))).to_bytes(4) + frame, "malformed GetChunk"),
    ]
    for data, reason in cases:
        streams = await open_stream(net, rude)
        streams[1].write(data)
        refusal = await reply_on(streams)
        assert refusal.code == "malformed" and reason in refusal.text
        assert await streams[0].read() == b""
        streams[1].close()
    assert await is_served(net, honest)


async def test_an_oversized_reply_is_refused_unread(net, rude):
    async def boast(_, streams):
        streams[1].write((limits.MAX_REPLY_BYTES + 1).to_bytes(4))
        await streams[0].read()

    await rude.daemon.handle(PROTOCOL, boast)
    with pytest.raises(PeerFailure, match="over the limit"):
        await net.bootstrap.client.call(rude.identity.id, GetLog(after=0), LogPage, seconds=60)


async def test_streams_past_a_peers_limit_are_refused_until_it_closes_some(net, rude, honest):
    assert await is_served(net, rude)
    rude.client.close()
    first = await open_stream(net, rude)
    assert isinstance(await ask(first, GetRoster()), Roster)
    held = [await open_stream(net, rude) for _ in range(limits.MAX_STREAMS_PER_PEER + 4)]
    assert (await first_reply(held)).code == "busy"
    assert isinstance(await ask(first, GetRoster()), Roster)
    assert await is_served(net, honest)
    for _, writer in (first, *held):
        writer.close()
    assert await is_served(net, rude)


async def test_streams_past_the_total_are_refused_except_to_voters(net, rude, honest, monkeypatch):
    await connect(rude, honest)
    monkeypatch.setattr(limits, "MAX_STREAMS", 4)
    held = [await rude.daemon.open_stream(honest.identity.id, PROTOCOL) for _ in range(8)]
    assert (await first_reply(held)).code == "busy"
    assert await net.bootstrap.client.call(honest.identity.id, GetRoster(), Roster)
    for _, writer in held:
        writer.close()


async def test_idle_strangers_cannot_keep_a_newcomer_out(net, strangers):
    each = limits.MAX_STRANGER_STREAMS // 3 + 4
    held = [await open_stream(net, client) for client in strangers for _ in range(each)]
    await eventually(
        lambda: sum(reader.at_eof() for reader, _ in held) == 3 * each - limits.MAX_STRANGER_STREAMS
    )
    assert await is_served(net, await net.add())
    for _, writer in held:
        writer.close()


async def test_requests_past_the_rate_are_refused(net, strangers, rude, honest, clock):
    assert await is_served(net, rude)
    clock[0] += 1
    hello = showing(net, strangers[0], None).hello
    for peer, rate in (strangers[0], limits.STRANGER_REQUESTS_PER_SECOND), (rude, limits.REQUESTS_PER_SECOND):
        streams, answered = await open_stream(net, peer), 0
        while answered < 2 * rate and getattr(await ask(streams, hello), "code", None) != "busy":
            answered += 1
        streams[1].close()
        assert 0.99 * rate <= answered <= 1.01 * rate + 1
    assert await is_served(net, honest)


async def test_rates_are_per_peer_refill_and_are_bounded_in_number(clock):
    rates = limits.Rates(16)
    assert sum(rates.allow(b"rude") for _ in range(100)) == 17
    assert rates.allow(b"honest")
    clock[0] += 0.5
    assert sum(rates.allow(b"rude") for _ in range(100)) == 8
    for number in range(limits.MAX_TRACKED_PEERS + 10):
        rates.allow(b"%d" % number)
    assert len(rates._buckets) == limits.MAX_TRACKED_PEERS


async def test_gossip_past_the_rate_is_dropped_for_that_peer_only(net, clock, monkeypatch):
    averager, wanted = SparseAverager(net.bootstrap), set()
    want = net.bootstrap.transfer.want
    monkeypatch.setattr(
        net.bootstrap.transfer,
        "want",
        lambda purpose, refs, **more: (
            wanted.update(refs) if purpose == "offers" else want(purpose, refs, **more)
        ),
    )
    noisy, quiet = Identity(b"n" * 32), Identity(b"q" * 32)
    for _ in range(limits.GOSSIP_PER_SECOND + 2):
        await averager._overhear(noisy.id, b"junk")
    for peer in noisy, quiet:
        assert net.bootstrap.roster.add(invented(net, peer, role="trainer"))
        offer = Offer(round=net.bootstrap.chain.round + 1, payload=Ref(id=peer.id, size=1), full=True)
        await averager._overhear(peer.id, SignedOffer.by(peer, net.run.id, offer).encode())
    assert {ref.id for ref in wanted} == {quiet.id}


async def test_a_capped_uplink_refuses_what_it_cannot_send_soon(net, honest):
    holder, peer = await net.add("inference", Options(max_upload=1000)), honest
    await connect(peer, holder)
    ref = put(holder, payload(2))
    first = asyncio.create_task(
        peer.client.attempt(holder.identity.id, GetChunk(payload=ref, index=0), Chunk)
    )
    await eventually(lambda: holder.transfer.uploaded[ref])
    with pytest.raises(Refused, match="at its cap"):
        await peer.client.call(holder.identity.id, GetChunk(payload=ref, index=1), Chunk)
    assert await peer.client.call(holder.identity.id, GetRoster(), Roster)
    first.cancel()


async def test_strangers_get_nothing(net, strangers, honest):
    client = showing(net, strangers[1], None)
    assert "by invitation" in await denial(net, client)
    client.hello = honest.client.hello  # another peer's pass, as the DHT shows it
    assert "by invitation" in await denial(net, client)
    forged = replace(net.code, invite=net.invite("inference", 1).invite.model_copy(update={"uses": 0}))
    assert "by invitation" in await denial(net, showing(net, strangers[1], forged))
    with pytest.raises(PulseError, match="by invitation"):
        await net.add(code=replace(net.code, invite=None))


async def test_a_used_up_or_revoked_invite_gets_no_payloads(net, strangers):
    once, many = net.invite("trainer", 1), net.invite("inference", 0)
    trainer = await net.add("trainer", code=once)
    early = showing(net, strangers[1], many)
    await early.call(net.bootstrap.identity.id, GetChunk(payload=put(net.bootstrap, b"x"), index=0), Chunk)
    await net.close_round(trainer)
    assert "used up" in await denial(net, showing(net, strangers[2], once))
    assert "used up" in await denial(
        net, showing(net, strangers[2], once, need=None)
    )  # who says it only looks
    await net.revoke(many.invite.ticket.key, trainer)
    assert "revoked" in await denial(net, early)
    assert await is_served(net, trainer)


async def test_a_removed_peer_gets_no_payloads(net, honest):
    removed = await net.add(None)
    assert await is_served(net, removed)
    await net.revoke(removed.identity.id, honest)
    assert "removed this peer" in await denial(net, removed.client)
