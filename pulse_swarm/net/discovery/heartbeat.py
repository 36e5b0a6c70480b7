"""Telling the voters and the DHT where this peer stands, and learning where the run does."""

import asyncio
import random
import secrets
import time
from contextlib import suppress
from itertools import accumulate

from pulse_swarm.concurrency import BackgroundTasks, Notice, Signal
from pulse_swarm.errors import PulseError
from pulse_swarm.net.discovery.clock import Clock
from pulse_swarm.net.discovery.dht import Dht
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.discovery.presence import OwnPresence
from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.limits import MAX_REPLY_BYTES
from pulse_swarm.net.log.replication import Replication
from pulse_swarm.net.log.voting import Voting
from pulse_swarm.net.transport.rpc import Client, PeerFailure, Refused, printable
from pulse_swarm.protocol import requests
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.duplicate_peers import DuplicatePeers
from pulse_swarm.protocol.identity import Identity, short_name
from pulse_swarm.protocol.presence import SignedPresence
from pulse_swarm.protocol.requests import GetRoster, Head, Heartbeat, Refusal
from pulse_swarm.protocol.round_deadline import HEARTBEAT_SECONDS, LIVE_SECONDS

DISCOVERY_SECONDS = 10.0
TICK_SECONDS = 0.5
# A pause is reported once it has been seen on this many ticks in a row that came on time. On a saturated machine
# replies are late and so are ticks, and silence then says nothing about the voters.
CONFIRMING_TICKS = 4


def pause_reason(chain: Chain, heads: dict[bytes, Head]) -> str | None:
    """Why no round can close, going by the voters that answered."""
    troubles = [f"voter {short_name(peer)}: {head.trouble}" for peer, head in heads.items() if head.trouble]
    if len(heads) - len(troubles) >= chain.majority:
        reasons = [head.paused for head in heads.values() if head.paused]
        return printable(reasons[0]) if len(reasons) == len(heads) else None
    if len(heads) < len(chain.voters):
        troubles.append(
            f"{len(heads)} of {len(chain.voters)} voters answer, and a round needs {chain.majority}"
        )
    return printable("; ".join(troubles))


class Heartbeats:
    def __init__(
        self,
        identity: Identity,
        presence: OwnPresence,
        chain: Chain,
        client: Client,
        mesh: Mesh,
        roster: Members,
        replication: Replication,
        voting: Voting,
        changed: Signal,
    ) -> None:
        self._identity, self._chain, self._client, self._mesh = identity, chain, client, mesh
        self._roster, self._replication, self._voting, self._changed = roster, replication, voting, changed
        self._presence = presence
        self._heads: dict[bytes, tuple[Head, float]] = {}
        self._denial: str | None = None
        self._life, self._duplicates = secrets.randbits(62), DuplicatePeers()
        self.paused = Notice("the run has resumed")

    def signed(self) -> SignedPresence:
        admitted = self._chain.is_member(self._identity.id, self._presence.current.need)
        fields = {
            "sequence": time.time_ns() // 1000,
            "addresses": tuple(map(str, self._mesh.own_addresses())),
            "shown": None if admitted else self._client.hello.shown,
        }
        presence = self._presence.current.model_copy(update=fields)
        return SignedPresence.by(self._identity, self._chain.run.id, presence)

    def heads(self) -> dict[bytes, Head]:
        now = time.monotonic()
        return {
            peer: head
            for peer, (head, at) in self._heads.items()
            if peer in self._chain.voters and now - at < LIVE_SECONDS
        }

    def deadline(self, round: int) -> float:
        """On our monotonic clock, when to stop stepping in a round."""
        heads = [self._heads[peer] for peer, head in self.heads().items() if head.round + 1 == round]
        return min((at + head.due for head, at in heads if head.due is not None), default=float("inf"))

    async def run(self) -> None:
        """Send each voter a heartbeat on every change and at intervals. Raises if a voter turns us away."""
        errands, started = BackgroundTasks(), time.monotonic()
        ticks, progress = 0, (0, 0)
        try:
            while not self._denial:
                errands.cancel(unless=lambda peer: peer in self._chain.voters)
                for voter in self._chain.voters:
                    errands.start(voter, self._keep_telling, voter)
                if len(self.heads()) == len(self._chain.voters) or time.monotonic() - started > LIVE_SECONDS:
                    reason = pause_reason(self._chain, self.heads())
                    before, progress = progress, (self._chain.round, self._chain.sealed_round)
                    ticks = ticks + 1 if reason and progress == before else 0
                    if reason and (mismatch := self._client.mismatch(self._chain.voters)):
                        self.paused.set(f"this peer cannot take part: {mismatch}")
                    elif not reason or ticks >= CONFIRMING_TICKS:
                        self.paused.set(reason and f"the run is paused: {reason}")
                asleep = time.monotonic()
                await asyncio.sleep(TICK_SECONDS)
                if time.monotonic() - asleep > 2 * TICK_SECONDS:
                    ticks = 0
        finally:
            await errands.close()
        raise PulseError(self._denial)

    async def _keep_telling(self, voter: bytes) -> None:
        while True:
            if voter != self._identity.id and voter not in self._mesh.connected:
                await self._mesh.changed.wait(1)
                continue
            told = self._presence.current
            if await self.tell(voter):
                period = HEARTBEAT_SECONDS * (1 if told.role == "trainer" else 2)
                await self._presence.changed.until(lambda: self._presence.current is not told, period)  # noqa: B023
            else:
                await asyncio.sleep(0.5)

    async def tell(self, voter: bytes, presence: bool = True) -> bool:
        request = Heartbeat(presence=self.signed() if presence else None, life=self._life)
        try:
            if voter == self._identity.id:
                head = await self.answer(voter, request)
                assert isinstance(head, Head)
            else:
                head = await self._client.call(voter, request, Head)
        except PeerFailure as error:
            code = error.code if isinstance(error, Refused) else None
            if code == "denied" and self._heard_our_log(voter):
                self._denial = f"{error}; ask the organiser for a new join code"
            elif code == "duplicate":
                self._denial = "another peer is running from a copy of this home; name a new --home"
            return False
        self._heads[voter] = (head, time.monotonic())
        self._replication.hint(voter, head.round + (head.reopened and self._chain.ended), head.sealed)
        self._changed.fire()
        return True

    def _heard_our_log(self, voter: bytes) -> bool:
        """A voter that is behind may not know that we were admitted."""
        known = self._heads.get(voter)
        if not self._chain.is_member(self._identity.id, self._presence.current.need):
            return True  # gossip keeps our log growing, so it may be far past that voter's last answer
        return known is None or known[0].round + 1 >= self._chain.round

    async def leave(self) -> None:
        self._presence.update(state="leaving")
        with suppress(TimeoutError):
            async with asyncio.timeout(2):
                await asyncio.gather(*map(self.tell, self._mesh.connected.intersection(self._chain.voters)))

    async def answer(self, peer: bytes, request: Heartbeat) -> Head | Refusal:
        if signed := request.presence:
            if signed.signer != peer:
                return Refusal(code="malformed", text="a peer sends its own presence only")
            if self._duplicates.is_second(peer, request.life):
                return Refusal(code="duplicate")
            if self._roster.add(signed, firsthand=True):
                self._voting.hear(peer, signed.body)
                self._replication.hint(peer, signed.body.round)
                if peer != self._identity.id:
                    self._mesh.note(peer)
            elif signed.body.shown and (reason := self._roster.refusal(signed)):
                return Refusal(code="denied", text=reason)
        return self._voting.head()

    async def answer_roster(self, *_: object) -> requests.Roster:
        present = sorted(self._roster.present(), key=lambda signed: signed.signer not in self._chain.voters)
        sizes = accumulate(len(signed.encode()) for signed in present)
        return requests.Roster(peers=tuple(present[: sum(size < MAX_REPLY_BYTES // 2 for size in sizes)]))

    async def ask_roster(self, peer: bytes) -> None:
        roster = await self._client.attempt(peer, GetRoster(), requests.Roster)
        for signed in roster.peers if roster else ():
            self._roster.add(signed)

    async def discover(self, dht: Dht) -> None:
        """Find peers in the DHT, often at first. Ask a peer instead when that shows too little."""
        pause, clock = 0.5, Clock(self._client)
        while True:
            servers = self._mesh.connected_servers()
            if servers:
                await clock.compare(servers[0])
            own = self.signed()
            self._roster.add(own)
            found = await dht.exchange(own, servers, clock.offset)
            for signed in found:
                self._roster.add(signed)
            whole = {signed.signer for signed in found} >= {*self._chain.voters}
            if others := (servers or list(self._mesh.members())):
                if not whole:
                    await self.ask_roster(random.choice(others))
                await self._replication.pull(random.choice(others))
            pause = min(DISCOVERY_SECONDS, pause * 1.5)
            await asyncio.sleep(pause)
