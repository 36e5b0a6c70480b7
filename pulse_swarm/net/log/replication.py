"""Keeping the log current: gossip brings each record at once, and asking peers fills what gossip missed."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from pulse_swarm.concurrency import BackgroundTasks, Notice, Signal
from pulse_swarm.net.limits import GOSSIP_PER_SECOND, MAX_REPLY_BYTES, MAX_REQUEST_BYTES, Rates
from pulse_swarm.net.transport.daemon import Daemon
from pulse_swarm.net.transport.rpc import Client, PeerFailure
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.records import Certificate, Seal, SignedAmendment
from pulse_swarm.protocol.requests import MAX_PAGE, Done, GetLog, Head, Heartbeat, LogPage
from pulse_swarm.protocol.spec import topic
from pulse_swarm.protocol.wire import VERSION, BadMessage, Message, decode, pack, unpack
from pulse_swarm.storage.history import History

log = logging.getLogger(__name__)

MAX_PULLS = 4
PROGRESS_SECONDS = 3.0
GOSSIP_FANOUT = 12  # past this many subscribers, GossipSub forwards at once to only half as many


class StoredLogPage(Message):
    """Goes out as a LogPage. Its certificates were checked when they were stored, and are not parsed again."""

    certificates: tuple[bytes, ...]
    seal: Seal | None
    more: bool
    reopening: SignedAmendment | None = None

    def encode(self) -> bytes:
        fields = self.model_dump(exclude_defaults=True)
        fields["certificates"] = [cast(tuple[object, ...], unpack(data))[-1] for data in self.certificates]
        return pack((VERSION, LogPage.__name__, fields))


class Replication:
    def __init__(
        self,
        daemon: Daemon,
        client: Client,
        history: History,
        changed: Signal,
        members: Callable[[], set[bytes]],
    ) -> None:
        self._daemon, self._client, self._history, self._changed = daemon, client, history, changed
        self._members = members
        self._untold: dict[bytes, deque[Certificate | Seal]] = {}
        self._telling = BackgroundTasks()
        self._topic = topic(history.chain.run.id, "log")
        self._rates = Rates(GOSSIP_PER_SECOND)
        self._background = BackgroundTasks()
        self.disk = Notice("the log can be written again")
        self.is_of_a_fork: Callable[[bytes, Certificate], bool] = lambda *_: False

    def add(self, record: Certificate | Seal | SignedAmendment) -> bool:
        try:
            added = self._history.add(record)
        except OSError as error:
            self.disk.set(str(error))
            return False
        if added:
            self.disk.set(None)
            self._changed.fire()
        return added

    def announce(self, record: Certificate | Seal) -> None:
        """Every peer has a connection to every voter, so the one that decides can tell them all."""
        # The first commit names the run id as its parent, and a stranger can listen to gossip.
        private = isinstance(record, Certificate) and record.commit.round == 1
        if not private:
            self._background.start(record.hash(), self._publish, record)
        members = self._members()
        if private or len(members) >= GOSSIP_FANOUT:
            for peer in members.difference(self._history.chain.voters):
                self._untold.setdefault(peer, deque(maxlen=2)).append(record)
                self._telling.start(peer, self._tell, peer)

    async def _tell(self, peer: bytes) -> None:
        """One record at a time, so that a frozen peer holds one stream."""
        try:
            while self._untold[peer]:
                await self._client.attempt(peer, self._untold[peer].popleft(), Done)
        finally:
            del self._untold[peer]

    async def _publish(self, record: Certificate | Seal) -> None:
        with suppress(PeerFailure):
            await self._daemon.publish(self._topic, record.encode())

    async def run(self) -> None:
        await self._daemon.subscribe(self._topic, self._overhear)

    async def close(self) -> None:
        await self._background.close()
        await self._telling.close()

    async def _overhear(self, origin: bytes, data: bytes) -> None:
        if len(data) <= MAX_REQUEST_BYTES and self._rates.allow(origin):
            with suppress(BadMessage):
                record = decode(data, Certificate, Seal)
                assert isinstance(record, Certificate | Seal)
                await self.answer_record(origin, record)

    async def answer_record(self, sender: bytes, record: Certificate | Seal) -> Done:
        if isinstance(record, Certificate) and self.is_of_a_fork(sender, record):
            return Done()
        if not self.add(record) and sender in self._history.chain.voters:
            self.hint(sender, record.version.round if isinstance(record, Seal) else record.commit.round)
        return Done()

    def hint(self, peer: bytes, round: int, sealed: int = 0) -> None:
        """A peer claims to have got this far; ask it for its log if that is further than ours."""
        chain = self._history.chain
        ahead = round > chain.round or sealed > chain.sealed_round
        if ahead and (peer in chain.voters or len(self._background) < MAX_PULLS):
            self._background.start(peer, self.pull, peer)

    async def pull(self, peer: bytes) -> bool:
        """Whether the peer answered, and we now hold all that it does."""
        chain, reported = self._history.chain, time.monotonic()
        try:
            while True:
                before = chain.round
                page = await self._client.call(peer, GetLog(after=before), LogPage, 30)
                for certificate in page.certificates:
                    if self.is_of_a_fork(peer, certificate):
                        return False
                    self.add(certificate)
                    await asyncio.sleep(0)
                if page.seal:
                    self.add(page.seal)
                if page.reopening:
                    self.add(page.reopening)
                if not page.more or chain.round == before:
                    return not page.more
                if time.monotonic() - reported > PROGRESS_SECONDS:
                    head = await self._client.attempt(peer, Heartbeat(presence=None), Head)
                    log.info("reading the log: round %d%s", chain.round, f" of {head.round}" if head else "")
                    reported = time.monotonic()
        except PeerFailure:
            pass
        except BadMessage as error:
            log.warning("ignoring the log of peer %s: %s", short_name(peer), error)
        return False

    async def answer_log(self, _: bytes, request: GetLog) -> StoredLogPage:
        certificates: list[bytes] = []
        size = 0
        for certificate in self._history.encoded(request.after):
            size += len(certificate)
            if len(certificates) == MAX_PAGE or size > MAX_REPLY_BYTES // 4:
                return StoredLogPage(certificates=tuple(certificates), seal=None, more=True)
            certificates.append(certificate)
        chain = self._history.chain
        return StoredLogPage(
            certificates=tuple(certificates), seal=chain.seal, more=False, reopening=chain.reopening
        )
