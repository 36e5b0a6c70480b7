"""What a peer does when it is shown a second history. A voter stops; any other peer tells the voters."""

import asyncio
from contextlib import suppress

from pulse_swarm.concurrency import BackgroundTasks, Notice
from pulse_swarm.errors import PulseError
from pulse_swarm.net.log.voting import Voting
from pulse_swarm.net.transport.rpc import Client
from pulse_swarm.protocol.forks import FORKED, ForkRecord, Ruling, TellFork, is_decided, proves_fork
from pulse_swarm.protocol.records import Certificate
from pulse_swarm.protocol.requests import Done, GetLog, LogPage
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import FORK, Home

PAUSE_SECONDS = 2.0


class Forks:
    def __init__(self, home: Home, history: History, client: Client, voting: Voting) -> None:
        self._home, self._history, self._chain = home, history, history.chain
        self._client, self._voting = client, voting
        self.record = home.load(FORK, ForkRecord) or ForkRecord()
        self._errands = BackgroundTasks()
        self._given_up = asyncio.Event()
        self._notice = Notice("the run goes on from this peer's history")
        voting.halt(self.record.reason_to_halt)

    def _note(self, **changes: int) -> None:
        self.record = self.record.model_copy(update=changes)
        self._voting.halt(self.record.reason_to_halt)
        with suppress(OSError):  # the other history's peers show it again after a restart
            self._home.save(FORK, self.record)

    def _conflicts(self, theirs: Certificate) -> bool:
        chain, round = self._chain, theirs.commit.round
        if round == chain.round and theirs.commit.hash() == chain.head:
            return False
        ours = self._history.certificate(round) if round <= chain.round else None
        return proves_fork(chain, theirs, ours.commit if ours else None)

    def examine(self, sender: bytes, theirs: Certificate) -> bool:
        """Whether the certificate belongs to another history."""
        if not self._conflicts(theirs):
            return False
        if not self._voting.is_voter:
            self._errands.start("report", self._report, theirs)
            return True
        if theirs.commit.round > max(self.record.excused, self.record.other):
            self._note(other=theirs.commit.round)
        self._errands.start(sender, self._confront, sender)
        return True

    async def _confront(self, peer: bytes) -> None:
        """Show the peer our history, and find the end of its own, so that one ruling covers all of that."""
        if newest := self._history.certificate(self._chain.round):
            await self._client.attempt(peer, newest, Done)
        while self.record.other:
            page = await self._client.attempt(peer, GetLog(after=self.record.other), LogPage)
            last = page.certificates[-1] if page and page.certificates else None
            if not (last and last.commit.round > self.record.other and is_decided(self._chain, last)):
                break
            self._note(other=last.commit.round)
        await asyncio.sleep(PAUSE_SECONDS)

    async def answer(self, peer: bytes, request: TellFork) -> Ruling:
        conflicts = self.examine(peer, request.certificate)
        if not self._voting.is_voter or self._voting.is_disabled:
            return Ruling(on="open")
        return Ruling(on="given up" if conflicts else "kept")

    async def _report(self, theirs: Certificate) -> None:
        ours = self._history.certificate(min(theirs.commit.round, self._chain.round))
        while ours:
            rulings = [await self._ask(voter, theirs, ours) for voter in self._chain.voters]
            if "given up" in rulings:
                return self._given_up.set()
            if "kept" in rulings:
                self._notice.set(None)
                return await asyncio.sleep(PAUSE_SECONDS)
            self._notice.set(
                f"{FORKED}, which differ by round {ours.commit.round}, because a voter was started from a "
                "backup or a copy. Tell the organiser to run `pulse-swarm recover`, and keep this peer running"
            )
            await asyncio.sleep(PAUSE_SECONDS)

    async def _ask(self, voter: bytes, theirs: Certificate, ours: Certificate) -> str:
        await self._client.attempt(voter, TellFork(certificate=theirs), Ruling)
        ruling = await self._client.attempt(voter, TellFork(certificate=ours), Ruling)
        return ruling.on if ruling else "open"

    async def run(self) -> None:
        """Ends the peer once the organiser has given up its history, since all its state is of that one."""
        try:
            await self._given_up.wait()
        finally:
            await self._errands.close()
        self._note(given_up=True)
        raise PulseError(
            f"{FORKED}, and the organiser has given up this peer's; start it again, and it follows the other"
        )
