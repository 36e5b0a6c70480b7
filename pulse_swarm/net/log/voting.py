"""Runs the protocol's voter against the real disk, clock and network. It idles on a peer with no vote."""

import asyncio
import random
import time
from typing import get_args

from pulse_swarm.concurrency import BackgroundTasks, Notice, Signal
from pulse_swarm.net.log.replication import Replication
from pulse_swarm.net.transfer.transfer import Transfer
from pulse_swarm.net.transport.router import Router
from pulse_swarm.net.transport.rpc import Client
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.paxos import UncertainVotes, Votes
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.records import Anchor, Version
from pulse_swarm.protocol.requests import Amend, Done, Head
from pulse_swarm.protocol.slice_book import SliceBook
from pulse_swarm.protocol.slices import Noted, Pieces, Receipts
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.voter import SILENT_SECONDS, Beat, Output, Voter, VoterMessage
from pulse_swarm.protocol.wire import Message
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store

TICK_SECONDS = 0.1
MAX_SENDS = 256


class Voting:
    def __init__(
        self,
        identity: Identity,
        home: Home,
        history: History,
        store: Store,
        client: Client,
        transfer: Transfer,
        replication: Replication,
    ) -> None:
        self._identity, self._home, self._chain, self._store = identity, home, history.chain, store
        self._client, self._transfer, self._replication = client, transfer, replication
        self._history = history
        self._sends = BackgroundTasks()
        self._due = asyncio.Event()
        self._started = time.monotonic()
        self._disk = Notice("votes can be stored again")
        self._sitting_out = Notice("voting again")
        self._votes = home.load("votes", Votes)
        if self._votes is None and history.intact and self._chain.voters == (identity.id,):
            # A lone voter's vote binds nothing until it is a certificate, and those are in the log.
            self._votes = Votes()
        self._halted: str | None = None
        self._anchor: Anchor | None = None
        self.ticked = Signal()
        self.assembly = Notice("pieces can be put together again")
        self._voter = self._new_voter()
        self._uncertain = UncertainVotes()

    def _new_voter(self) -> Voter:
        now = time.monotonic()
        voter = Voter(self._identity, self._chain, self._votes, self._store.holds, random.SystemRandom(), now)
        voter.proposal.deadline.arrived = self._transfer.received
        voter.halted, voter.proposal.anchor = self._halted, self._anchor
        return voter

    def halt(self, reason: str | None) -> None:
        self._halted = self._voter.halted = reason

    @property
    def is_voter(self) -> bool:
        return self._identity.id in self._chain.voters

    @property
    def is_disabled(self) -> bool:
        return self._voter.disability is not None

    def route(self, router: Router) -> None:
        for kind in get_args(VoterMessage):
            router.route(kind, self._answer)
        router.route(Amend, self._answer_amend)
        router.route(Receipts, self._answer_receipts, need="trainer")
        router.route(Pieces, self._answer_pieces, need="trainer")

    def wake(self) -> None:
        self._due.set()

    def hear(self, peer: bytes, presence: Presence) -> None:
        if self.is_voter:
            self._voter.proposal.hear(peer, presence, time.monotonic())
            self.wake()

    def wanted(self) -> dict[Ref, frozenset[bytes]]:
        doubted = dict.fromkeys(
            self._uncertain.payloads(self._chain.round + 1), frozenset(self._chain.voters)
        )
        return doubted | self._voter.wanted() if self.is_voter else {}

    def offer_anchor(self, anchor: Anchor) -> None:
        self._anchor = self._voter.proposal.anchor = anchor

    @property
    def slices(self) -> SliceBook:
        return self._voter.proposal.slices

    def should_assemble(self) -> bool:
        return self.is_voter and self._voter.should_assemble(time.monotonic())

    def offer_version(self, version: Version) -> None:
        self._voter.proposal.assembled = version
        self.wake()

    async def _answer_receipts(self, peer: bytes, message: Receipts) -> Noted:
        self.wake()
        return self.slices.hear_receipts(peer, message, time.monotonic())

    async def _answer_pieces(self, peer: bytes, message: Pieces) -> Done:
        self.slices.hear_pieces(peer, message, time.monotonic())
        self.wake()
        return Done()

    async def tell(self, voter: bytes, message: Receipts | Pieces) -> Noted | Done | None:
        """Send a holder's message to a voter, which may be this peer."""
        if isinstance(message, Receipts):
            if voter == self._identity.id:
                return await self._answer_receipts(voter, message)
            return await self._client.attempt(voter, message, Noted)
        if voter == self._identity.id:
            return await self._answer_pieces(voter, message)
        return await self._client.attempt(voter, message, Done)

    async def run(self) -> None:
        loop, doubted = asyncio.get_running_loop(), not self._history.intact
        try:
            while True:
                timer = loop.call_later(TICK_SECONDS if self.is_voter else 1, self.wake)
                await self._due.wait()
                timer.cancel()
                self._due.clear()
                self._carry_out(self._voter.tick(time.monotonic()))
                self._transfer.want("vote", self.wanted())
                self.ticked.fire()
                reason = self._voter.disability
                self._sitting_out.set(
                    f"this voter does not vote: {reason}" if reason and self.is_voter else None
                )
                if doubted and not reason:  # intact votes show that the log is as long as it ever was
                    self._history.vouch()
                    doubted = False
                await asyncio.sleep(0.005)
        finally:
            await self._sends.close()

    def _carry_out(self, output: Output) -> None:
        if output.votes:
            try:
                self._home.save("votes", output.votes)
            except OSError as error:
                self._disk.set(f"votes cannot be stored ({error.strerror}); free some space")
                self._uncertain.note(output.votes, stored=False)
                self._voter = self._new_voter()
                return
            self._uncertain.note(output.votes, stored=True)
            self._votes = output.votes
            self._disk.set(None)
        others = [peer for peer in self._chain.voters if peer != self._identity.id]
        for record in (output.seal, output.certificate):
            if record and self._replication.add(record):
                self._replication.announce(record)
                for peer in others:
                    self._send(peer, record)
        for peer, message in output.sends:
            self._send(peer, message)

    def _send(self, peer: bytes, message: Message) -> None:
        if len(self._sends) < MAX_SENDS:
            self._sends.start((peer, message.hash()), self._client.attempt, peer, message, Done)

    async def _answer(self, peer: bytes, message: VoterMessage) -> Done:
        if isinstance(message, Beat):
            self._replication.hint(peer, message.round)
        self._carry_out(self._voter.receive(peer, message, time.monotonic()))
        self.wake()
        return Done()

    async def _answer_amend(self, peer: bytes, request: Amend) -> Head:
        self._replication.add(request.amendment)  # if it reopens the run
        self._voter.proposal.propose(request.amendment, peer)
        return self.head()

    def head(self) -> Head:
        chain, now = self._chain, time.monotonic()
        if not self.is_voter:
            return Head(round=chain.round, sealed=chain.sealed_round)
        live = len(self._voter.live_voters(now))
        paused = self._voter.proposal.why_unsealed(now) or (self.assembly.text and self.assembly.text[:400])
        if live < chain.majority and now - self._started > SILENT_SECONDS:
            paused = f"{live} of {len(chain.voters)} voters can vote, and a round needs {chain.majority}"
        notices = (self._disk, self._replication.disk, self._transfer.disk, self._store.patch_trouble)
        return Head(
            round=chain.round,
            sealed=chain.sealed_round,
            due=self._voter.due(now) - now,
            paused=paused,
            trouble=self._voter.disability
            or next((notice.text[:400] for notice in notices if notice.text), None),
            candidates=self._voter.proposal.candidates,
            reopened=bool(chain.reopening),
        )
