"""Whom a bootstrap introduces, and at which addresses. test_nats.py has the real NATs."""

from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.nat.introducer import Introducer, Seeker, ways_to
from pulse_swarm.protocol import nat
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import Presence, SignedPresence
from tests.protocol.parts import admitting, key, make_run


def at(host, port=7):
    return nat.Endpoint(host=host, port=port)


def report(kind="stable", lans=(), links=()):
    state = nat.LinkState(nat=kind, links=tuple(key(name).id for name in links))
    return nat.ReportLinks(
        state=state, seeking=True, lans=tuple(nat.Lan(endpoint=at(host), prefix=24) for host in lans)
    )


def seeker(kind, *hosts, lans=()):
    return Seeker(report(kind, lans), {at(host).address.family: at(host) for host in hosts})


@pytest.mark.parametrize(
    ("target", "dialler", "hosts"),
    [
        (seeker("stable", "203.0.113.1"), seeker("unknown", "203.0.113.2"), ["203.0.113.1"]),
        (seeker("stable", "203.0.113.1"), seeker("random", "203.0.113.2"), []),
        (seeker("random", "203.0.113.1", "2001:db8::1"), seeker("stable", "203.0.113.2"), []),
        (seeker("random", "203.0.113.1", "2001:db8::1"), seeker("blocked", "2001:db8::2"), ["2001:db8::1"]),
        # Two homes that number their networks alike, then one home, then two networks behind one address.
        (
            seeker("random", "203.0.113.1", lans=["10.0.0.1"]),
            seeker("random", "203.0.113.2", lans=["10.0.0.2"]),
            [],
        ),
        (
            seeker("random", "203.0.113.1", lans=["10.0.0.1", "10.9.9.9"]),
            seeker("random", "203.0.113.1", lans=["10.0.0.2"]),
            ["10.0.0.1"],
        ),
        (
            seeker("random", "203.0.113.1", lans=["10.0.0.1"]),
            seeker("random", "203.0.113.1", lans=["10.0.1.2"]),
            [],
        ),
        # Two that conspire cannot have each other dial a public address of their choice.
        (
            seeker("random", "203.0.113.1", lans=["11.0.0.1"]),
            seeker("random", "203.0.113.1", lans=["11.0.0.2"]),
            [],
        ),
    ],
)
def test_only_addresses_that_were_seen_or_are_shared_are_given_out(target, dialler, hosts):
    assert [endpoint.host for endpoint in ways_to(target, dialler)] == hosts


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "0.0.0.0", "224.0.0.1", "example.org", "fe80::1%eth0"])
def test_an_endpoint_is_another_machine(host):
    with pytest.raises(ValidationError):
        at(host)


class Desk:
    """An introducer that has seen every peer, each at an address of its own."""

    def __init__(self, admitted, **presences):
        self.chain: Chain = admitting(make_run(), admitted)
        self.told, roster = [], Members(self.chain)

        async def call(peer, meet, *_):
            self.told.append((peer, meet.presence.signer))

        mesh = SimpleNamespace(is_server=self.chain.voters.__contains__)
        server = SimpleNamespace(route=lambda *_, **__: None)
        self._introducer = Introducer(Chain(make_run()), server, SimpleNamespace(call=call), mesh, roster, [])
        self._names = {key(name).id: name for name in presences}
        for number, (name, fields) in enumerate(presences.items(), 1):
            presence = Presence(**{"sequence": 1, "role": "trainer"} | fields)
            roster.add(SignedPresence.by(key(name), self.chain.run.id, presence))
            self._introducer.reflectors["ip4"].seen[key(name).id] = at(f"203.0.113.{number}")

    async def partner(self, name, links=()):
        meet = (await self._introducer._answer_report(key(name).id, report(links=links))).meet
        return meet and self._names[meet.presence.signer]


async def test_neither_strangers_nor_voters_nor_the_revoked_are_introduced():
    desk = Desk("abr", a={}, b={}, r={}, s={}, A={})
    assert [await desk.partner(name) for name in "rsA"] == [None] * 3
    desk.chain.revoked.add(key("r").id)
    assert [await desk.partner(name) for name in "ab"] == [None, "a"]
    assert desk.told == [(key("a").id, key("b").id)]
    assert [await desk.partner(name) for name in "rsA"] == [None] * 3


async def test_a_pair_that_failed_waits_and_one_that_lost_its_link_does_not():
    desk = Desk("ab", a={}, b={})
    assert [await desk.partner(name) for name in "abab"] == [None, "a", None, None]
    assert [await desk.partner("a", links) for links in ("b", "")] == [None, "b"]


async def test_a_trainer_with_links_enough_still_meets_a_source_of_rollouts():
    others = "cdefgh"
    desk = Desk(
        "ats" + others, **{name: {} for name in "at" + others}, s={"role": "inference", "rollouts": True}
    )
    await desk.partner("t", others)
    await desk.partner("s", others)
    assert [await desk.partner("a", links) for links in (others, others + "s")] == ["s", None]
