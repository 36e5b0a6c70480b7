"""A bootstrap's part in direct links: it hears what links each peer has, and pairs those that want more."""

import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.discovery.roster import FRESH_SECONDS, Members
from pulse_swarm.net.nat.reflector import Reflector
from pulse_swarm.net.transport.router import Router
from pulse_swarm.net.transport.rpc import Client, PeerFailure
from pulse_swarm.protocol import nat
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.presence import Presence, SignedPresence
from pulse_swarm.protocol.requests import MAX_ROSTER, Done

MEET_SECONDS = 3.0
# Before a pair is tried again. A daemon shuns an address for a while after a failed dial.
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 20.0, 1800.0


@dataclass
class Seeker:
    report: nat.ReportLinks
    seen: Mapping[str, nat.Endpoint]
    at: float = field(default_factory=time.monotonic)
    tried: dict[bytes, tuple[float, float]] = field(default_factory=dict)  # until when, and the pause


def ways_to(target: Seeker, dialler: Seeker) -> tuple[nat.Endpoint, ...]:
    """Where `dialler` could reach `target`: at what the reflector saw, or on a network that both are on."""
    ways = []
    if "ip6" in target.seen and "ip6" in dialler.seen:
        ways.append(target.seen["ip6"])
    there, here = target.seen.get("ip4"), dialler.seen.get("ip4")
    if there and here:
        if {target.report.state.nat, dialler.report.state.nat}.isdisjoint(("random", "blocked")):
            ways.append(there)
        if there.host == here.host:
            shared = {lan.network for lan in dialler.report.lans if lan.network.is_private}
            ways += [lan.endpoint for lan in target.report.lans if lan.network in shared]
    return tuple(ways)


def _worth(wanting: Presence, other: Presence) -> int:
    """Only trainers fetch contributions, and only they ask for rollouts."""
    if wanting.role != "trainer":
        return 0
    return 2 if other.rollouts else int(other.role == "trainer")


class Introducer:
    """With no `udp` addresses it only keeps the reports, for `status`."""

    def __init__(
        self,
        chain: Chain,
        router: Router,
        client: Client,
        mesh: Mesh,
        roster: Members,
        udp: Sequence[Address],
    ) -> None:
        self._chain, self._client, self._roster, self._is_server = chain, client, roster, mesh.is_server
        self.reflectors = {
            family: Reflector([address for address in udp if address.family == family])
            for family in ("ip4", "ip6")
        }
        self._seekers: dict[bytes, Seeker] = {}  # the longest silent first
        router.route(nat.FindReflector, lambda _, request: self.reflectors[request.family].answer_find())
        router.route(nat.Locate, lambda peer, request: self.reflectors[request.family].answer_locate(peer))
        router.route(nat.ComparePorts, self.reflectors["ip4"].answer_compare)
        router.route(nat.ReportLinks, self._answer_report, need="inference")
        router.route(nat.GetLinks, self._answer_links)

    async def _answer_links(self, *_: object) -> nat.LinkTable:
        self._forget()
        return nat.LinkTable(peers=tuple((peer, one.report.state) for peer, one in self._seekers.items()))

    def _forget(self) -> None:
        before = time.monotonic() - FRESH_SECONDS
        for peer, seeker in list(self._seekers.items()):
            if seeker.at > before and len(self._seekers) <= MAX_ROSTER:
                break
            del self._seekers[peer]

    async def _answer_report(self, peer: bytes, report: nat.ReportLinks) -> nat.Advice:
        seen = {family: one.seen[peer] for family, one in self.reflectors.items() if peer in one.seen}
        known, seeker = self._seekers.pop(peer, None), Seeker(report, seen)
        self._seekers[peer] = seeker
        self._forget()
        if known:
            # A link that was made and is lost says nothing against the pair.
            lost = set(known.report.state.links).difference(report.state.links)
            seeker.tried = {
                other: tried
                for other, tried in known.tried.items()
                if other in self._seekers and other not in lost
            }
        if not report.seeking:
            return nat.Advice()
        return nat.Advice(meet=await self._introduce(peer, seeker)) if seeker.seen else nat.Advice(lost=True)

    async def _introduce(self, peer: bytes, seeker: Seeker) -> nat.Meet | None:
        if len(seeker.report.state.links) >= nat.most_links(self._chain):
            return None
        present = {signed.signer: signed for signed in self._roster.present()}
        own = present.get(peer)
        chosen = own and not self._is_server(peer) and self._choose(own, seeker, present)
        if not (own and chosen):
            return None
        other = self._seekers[chosen.signer]
        pause = min(
            LONGEST_PAUSE_SECONDS, 2 * seeker.tried.get(chosen.signer, (0, FIRST_PAUSE_SECONDS / 2))[1]
        )
        seeker.tried[chosen.signer] = other.tried[peer] = (time.monotonic() + pause, pause)
        meet = nat.Meet(presence=own, endpoints=ways_to(seeker, other))
        try:
            await self._client.call(chosen.signer, meet, Done, MEET_SECONDS)
        except PeerFailure:
            return None
        return nat.Meet(presence=chosen, endpoints=ways_to(other, seeker))

    def _choose(
        self, own: SignedPresence, seeker: Seeker, present: Mapping[bytes, SignedPresence]
    ) -> SignedPresence | None:
        """At random, so that the links make one well-mixed network however the peers arrived."""
        links, now = seeker.report.state.links, time.monotonic()
        useful = sum(bool(_worth(own.body, present[peer].body)) for peer in links if peer in present)
        least = 0 if len(links) < nat.WANTED_LINKS else 1 if useful < nat.WANTED_LINKS else 2
        holders = {*self._chain.sealed.holders} if self._chain.sealed else set()

        def worth(other: SignedPresence) -> int:
            holds = own.signer in holders or other.signer in holders
            return (
                2 if holds and own.body.role == other.body.role == "trainer" else _worth(own.body, other.body)
            )

        others = [
            signed
            for peer, signed in present.items()
            if peer != own.signer and peer not in links and worth(signed) >= least
        ]
        random.shuffle(others)
        for signed in sorted(others, key=lambda signed: -worth(signed)):
            other = self._seekers.get(signed.signer)
            if (
                other
                and other.report.seeking
                and len(other.report.state.links) < nat.most_links(self._chain)
                and seeker.tried.get(signed.signer, (0, 0))[0] < now
                and not self._is_server(signed.signer)
                and ways_to(other, seeker)
                and not self._roster.refusal(signed)
            ):
                return signed
        return None
