"""Real peers behind real NATs, in namespaces with no way out. test_nats.py runs it; it fails by an assertion."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import network_lab as lab
import network_peers as peers
from network_lab import ask, crew
from network_members import await_links, member

from pulse_peers.monitor.doctor.running import Doctor, PlannedPeer
from pulse_swarm.net import rollouts
from pulse_swarm.net.options import Options
from pulse_swarm.net.transfer import download
from pulse_swarm.net.transport.rpc import Refused
from pulse_swarm.protocol import nat
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.requests import Done
from pulse_swarm.protocol.rollouts import GetRollouts, Rollouts, Sample, SignedRollouts

SIZE = 1_500_000
LISTEN = (peers.ADDRESS, Address("ip6", lab.SERVER_IP6, 4001))


async def be_patient(swarm, peer):
    """However busy the machine is, a peer peer takes from the bootstrap only what that deals to it."""
    download.SPARE_SECONDS = download.SECOND_TRY_SECONDS = 600 if peer else 0.5


async def refusals(swarm, peer):
    """A request of an unknown kind is refused, and the stream then closed."""
    for _ in range(10):
        try:
            await swarm.client.call(peer, Done(), Done)
        except Refused as refusal:
            code = refusal.code
    return code


async def supply_rollouts(swarm):
    async def answer(_, request):
        samples = (Sample(tokens=(1,), logprobs=(-1.0,)),)
        body = Rollouts(request=request.hash(), round=0, digest=bytes(32), samples=samples)
        return SignedRollouts.by(swarm.identity, swarm.run.id, body)

    swarm.router.route(GetRollouts, answer, need="trainer")
    swarm.presence.update(rollouts=True)


async def pass_rollouts_on(swarm):
    rollouts.pass_requests_on(swarm)
    while not rollouts.sources(swarm):
        await asyncio.sleep(0.05)


async def get_rollouts(swarm, source, silent_seconds):
    rollouts.PING_SECONDS, rollouts.SILENT_SECONDS = 0.1, silent_seconds
    request = GetRollouts(source=source, prompt=(1,), nonce=1, size=1, tokens=1)
    return (await rollouts.ask(swarm, request)).samples[0].tokens


async def reported(swarm, bootstrap, peer):
    while True:
        state = dict((await swarm.client.call(bootstrap, nat.GetLinks(), nat.LinkTable)).peers).get(peer)
        if state and state.direct_bytes:
            return state
        await asyncio.sleep(0.2)


async def doctor(orders, code):
    findings = []
    examination = Doctor(PlannedPeer(code, "inference", None, None, None))
    examination._show = lambda *shown: findings.extend(shown)
    await examination._check_network()
    orders.reply([found.verdict for found in findings if found.check == "NAT"])


def patch_round(round, bootstrap, trainer, followers):
    ask([trainer], ("close", round))
    (patch,) = ask([bootstrap], ("store", SIZE, round))
    ask([trainer], ("attest", round, patch))
    ask(followers, ("follow", round))


def main(scratch):
    homes = lab.build(["keeping", "shifting", "random", "random", "random"])
    lab.add_ipv6([0, 3])
    code = peers.found(scratch / "server", 10**7, 1)
    (bootstrap_id,) = (address.peer for address in code.addresses)
    code = replace(code, addresses=tuple(address.of(bootstrap_id) for address in LISTEN))
    with crew() as start:
        bootstrap = start("server", member, code, scratch / "server", "bootstrap", Options(listen=LISTEN))
        bootstrap.reply()

        def add(name, home, role="inference", **options):
            return start(homes[home], member, code, scratch / name, role, Options(**options))

        everyone = keeping, shifting, random, ipv6, off = [
            add("keeping", 0, "trainer"),
            add("shifting", 1),
            add("random", 2),
            add("ipv6", 3),
            add("off", 0, direct_links=False),
        ]
        housemates = [add(name, 4) for name in ("one", "other")]
        doctors = [start(homes[home], doctor, code) for home in (0, 4)]
        for driver in everyone + housemates:
            driver.reply()
        assert [driver.reply() for driver in doctors] == [["ok"], ["warn"]]

        ids = [one["id"] for one in ask(everyone, "links")]
        found = await_links(
            everyone,
            lambda found: {ids[1], ids[3]} <= found[0]["links"] and all(one["nat"] for one in found[:4]),
        )
        assert [one["nat"] for one in found] == ["stable", "stable", "random", "random", None]
        await_links([shifting, ipv6], lambda found: all(one["links"] == {ids[0]} for one in found))
        one, other = await_links(housemates, lambda found: all(mate["links"] for mate in found))
        assert (one["nat"], one["links"], other["links"]) == ("random", {other["id"]}, {one["id"]})
        assert ask([shifting], (refusals, ids[0])) == ["malformed"]

        linked = [keeping, shifting, ipv6]
        ask(linked, (be_patient, True))
        patch_round(1, bootstrap, keeping, [*linked, random])
        found = ask(everyone, "links")
        assert sum(found[index]["bootstrap_bytes"] for index in (0, 1, 3)) == SIZE
        assert (found[2]["bootstrap_bytes"], found[2]["links"], found[2]["failed"]) == (SIZE, set(), 0)
        assert not found[4]["made"] + found[4]["failed"]

        ask([shifting], (supply_rollouts,))
        assert ask([keeping], (get_rollouts, ids[1], 60)) == [(1,)]  # the bootstrap would refuse it
        ask([bootstrap], (pass_rollouts_on,))
        ask(linked, (be_patient, False))
        lab.block_udp(1)
        patch_round(2, bootstrap, keeping, linked)
        assert ask([keeping], (get_rollouts, ids[1], 0.5)) == [(1,)]
        (state,) = ask([off], (reported, bootstrap_id, ids[3]))
        assert (state.links, state.nat) == ((ids[0],), "random")
    print("all held")


lab.isolate()
logging.basicConfig(level=logging.INFO, format="%(relativeCreated)d ms, process %(process)d: %(message)s")
with TemporaryDirectory() as folder:
    main(Path(folder))
