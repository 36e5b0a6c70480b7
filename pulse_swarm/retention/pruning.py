"""What a peer's store keeps: voters and bootstraps fetch all that rebuilds the run, and everyone prunes."""

import asyncio
from collections.abc import Callable, Iterable

from pulse_swarm.net.transfer.transfer import Transfer
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.retention.backlog import Backlog
from pulse_swarm.storage.catch_up import essential, spare
from pulse_swarm.storage.history import History
from pulse_swarm.storage.payloads import Store

IDLE_SECONDS = 20.0  # covers the moment between storing a payload and naming it in a presence or commit
AT_ONCE = 4
PERIOD_SECONDS = 2.0


class Pruner:
    """`hindmost` gives the round of the peer that is furthest behind."""

    def __init__(
        self, history: History, store: Store, transfer: Transfer, hindmost: Callable[[], int]
    ) -> None:
        self._history, self._store, self._transfer = history, store, transfer
        self._backlog, self._hindmost = Backlog(history), hindmost
        self.pins: list[Callable[[], Iterable[Ref]]] = []  # each names payloads that its owner still needs
        self.wishes: list[Callable[[], Iterable[Ref]]] = []  # and these what it would keep, given room
        self._archivist, self._disabled = True, True  # until `run` knows better

    async def run(
        self,
        is_archivist: Callable[[], bool],
        is_disabled: Callable[[], bool],
        report: Callable[[int | None], None],
    ) -> None:
        """A disabled voter has lost track of what it vouched for, so it neither prunes nor claims the history."""
        chain = self._history.chain
        while True:
            needed, archivist = essential(self._history), is_archivist()
            missing = [ref for ref in needed if not self._store.holds(ref)] if archivist else []
            self._transfer.want(
                "archive", dict.fromkeys(missing[:AT_ONCE], frozenset(chain.voters)), background=True
            )
            self._archivist, self._disabled = archivist, is_disabled()
            self._prune(list(needed), chain.run.spec.max_size(0.25))
            unread = [ref for ref in needed if archivist and self._store.cached_hashes(ref) is None]
            whole = needed[unread[0]] - 1 if unread else chain.round
            floor = chain.snapshot.round if chain.snapshot else 0
            report(whole if archivist and not is_disabled() and whole >= floor else None)
            if len(unread) > len(missing):
                # What was on disk at start-up is read once, while other peers can still replace it.
                for ref in list(filter(self._store.holds, unread))[: 4 * AT_ONCE]:
                    try:
                        await asyncio.to_thread(self._store.verify, ref)
                    except OSError:
                        await asyncio.sleep(PERIOD_SECONDS)
            elif missing:
                await self._transfer.stored.wait(PERIOD_SECONDS)
                await asyncio.sleep(0.02)
            else:
                await asyncio.sleep(PERIOD_SECONDS / (10 if chain.handing_over else 1))

    def make_room(self, size: int) -> None:
        """Drop what this peer can do without, if `size` more bytes would not fit and that makes them."""
        staying = {*self._pinned(), *self._history.chain.files}
        droppable = self._store.used - sum(ref.size for ref in staying if self._store.holds(ref))
        if self._store.shortage(size) and not self._store.shortage(size - droppable):
            self._prune(list(essential(self._history)), size)

    def _pinned(self) -> list[Ref]:
        return [*self._transfer.busy_with, *(ref for pin in self.pins for ref in pin())]

    def _for_others(self) -> list[Ref]:
        """Without these, a peer on a slow link would see each snapshot go before it had fetched it."""
        backlog = self._backlog.after(self._hindmost()) if self._archivist else []
        return backlog + self._backlog.snapshots(self._transfer.is_in_demand)

    def _prune(self, needed: list[Ref], room: int) -> None:
        """Under pressure the spares go, and then whatever a peer could fetch again from the voters."""
        if self._archivist and self._disabled:
            return
        pinned = self._pinned()
        kept = [*pinned, *needed, *(ref for wish in self.wishes for ref in wish())]
        spares = kept + spare(self._history)
        tiers = [(spares + self._for_others(), IDLE_SECONDS), (spares, IDLE_SECONDS), (kept, PERIOD_SECONDS)]
        if not self._archivist:
            tiers.append((pinned + self._history.chain.files, PERIOD_SECONDS))
        for keep, idle in tiers:
            self._store.sweep(keep, idle)
            if not self._transfer.disk.text and not self._store.shortage(room):
                break
        self._transfer.forget_dropped()
