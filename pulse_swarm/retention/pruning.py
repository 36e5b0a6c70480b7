"""Pruning a peer's payload store.

Every peer deletes the payloads that nothing needs any more. What is needed is the newest anchor and the patches
since (`storage.catch_up.essential`), and whatever the peer's own parts are using. Servers also fetch any of the
essential payloads that they lack. Versions from before the anchor survive only as the patches that `archive`
makes of them.
"""

import asyncio
from collections.abc import Callable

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
    """`hindmost` gives the round of the peer that is furthest behind, for which servers keep a backlog."""

    def __init__(
        self, history: History, store: Store, transfer: Transfer, hindmost: Callable[[], int]
    ) -> None:
        self._history, self._store, self._transfer = history, store, transfer
        self._backlog, self._hindmost = Backlog(history), hindmost
        self._holds_all, self._disabled = True, True  # until `run` knows better

    async def run(
        self,
        holds_history: Callable[[], bool],
        is_disabled: Callable[[], bool],
        report: Callable[[int | None], None],
    ) -> None:
        """`holds_history` says whether this peer has to hold all essential payloads, and `report` is told up to
        which round it does. A voter that has lost its votes (`is_disabled`) no longer knows which payloads it
        promised to store, so it prunes nothing and reports no round.
        """
        chain = self._history.chain
        while True:
            needed, holds_all = essential(self._history), holds_history()
            missing = [ref for ref in needed if not self._store.holds(ref)] if holds_all else []
            self._transfer.want(
                "essential", dict.fromkeys(missing[:AT_ONCE], frozenset(chain.voters)), background=True
            )
            self._holds_all, self._disabled = holds_all, is_disabled()
            self._prune(list(needed), chain.run.spec.max_size(0.25))
            unread = [ref for ref in needed if holds_all and self._store.cached_hashes(ref) is None]
            whole = needed[unread[0]] - 1 if unread else chain.round
            floor = chain.anchor_round
            report(whole if holds_all and not is_disabled() and whole >= floor else None)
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
        """If `size` more bytes do not fit, prune harder, but only if that would free enough room for them."""
        staying = {*self._in_use(), *self._history.chain.files}
        droppable = self._store.used - sum(ref.size for ref in staying if self._store.holds(ref))
        if self._store.shortage(size) and not self._store.shortage(size - droppable):
            self._prune(list(essential(self._history)), size)

    def _in_use(self) -> list[Ref]:
        return [*self._transfer.busy_with, *(ref for named in self._store.in_use for ref in named())]

    def _for_others(self) -> list[Ref]:
        """Without these, a peer on a slow link would see each anchor go before it had fetched it."""
        backlog = self._backlog.after(self._hindmost()) if self._holds_all else []
        return backlog + self._backlog.anchors(self._transfer.is_in_demand)

    def _prune(self, needed: list[Ref], room: int) -> None:
        """Sweep with ever shorter lists of what to keep, until `room` more bytes fit.

        The first sweep keeps all that is useful. Then goes the backlog for slow peers, then the spare payloads,
        and last, on a peer that is no server, all that it could fetch again.
        """
        if self._holds_all and self._disabled:
            return
        in_use = self._in_use()
        kept = [*in_use, *needed, *(ref for named in self._store.preferred for ref in named())]
        spares = kept + spare(self._history)
        tiers = [(spares + self._for_others(), IDLE_SECONDS), (spares, IDLE_SECONDS), (kept, PERIOD_SECONDS)]
        if not self._holds_all:
            tiers.append((in_use + self._history.chain.files, PERIOD_SECONDS))
        for keep, idle in tiers:
            self._store.sweep(keep, idle)
            if not self._transfer.disk.text and not self._store.shortage(room):
                break
        self._transfer.forget_dropped()
