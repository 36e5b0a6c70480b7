"""Making anchors out of the patches at hand, in the background.

A voter makes the anchor that has fallen due, and a commit names it once most voters have it. Any other peer then
makes the same bytes, so that it can let its older patches go without a download.
"""

from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.protocol.records import Anchor
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.retention.archive import StoreVersion
from pulse_swarm.storage.catch_up import digest_at, local_plan

RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 60.0


class Anchoring:
    def __init__(self, swarm: ServerAccess, store_version: StoreVersion) -> None:
        self._swarm, self._chain, self._store_version = swarm, swarm.chain, store_version
        self._made: Anchor | None = None
        self._building: list[Ref] = []
        self._trouble = Notice("anchors can be made again")
        swarm.store.in_use.append(self._in_use)

    def _in_use(self) -> list[Ref]:
        made = self._made
        return self._building + ([made.payload] if made and made.round > self._chain.anchor_round else [])

    def _lacking(self) -> int | None:
        """The round of the anchor that this peer should have, and has not."""
        chain, holds, made = self._chain, self._swarm.store.holds, self._made
        if chain.anchor_due and self._swarm.voting.is_voter:
            has_it = made and made.round == chain.anchor_due.round and holds(made.payload)
            return None if has_it else chain.anchor_due.round
        named = chain.anchor
        if (
            named
            and not named.whole
            and not holds(named.payload)
            and not (made and made.round == named.round)
        ):
            return named.round
        return None

    async def run(self) -> None:
        def failed(error: Exception) -> None:
            self._trouble.set(
                f"no anchor can be made, so old patches stay on the disk: {str(error) or repr(error)}"
            )

        while True:
            await self._swarm.changed.until(self._lacking)
            # Whatever goes wrong here, such as a lack of memory, must not stop a voter.
            await retry(
                self._make,
                Exception,
                until=bool,
                seconds=RETRY_SECONDS,
                longest=LONGEST_RETRY_SECONDS,
                on_error=failed,
            )
            self._trouble.set(None)

    async def _make(self) -> bool:
        """False if the patches are not at hand."""
        swarm = self._swarm
        if (round := self._lacking()) is None:
            return True
        if (plan := local_plan(swarm.history, swarm.store, round)) is None:
            return False
        try:
            self._building = plan.payloads
            payload = await self._store_version(plan, round)
        finally:
            self._building = []
        if payload is None:
            raise PulseError("a patch is damaged")
        self._made = Anchor(round=round, digest=digest_at(swarm.history, round), payload=payload)
        swarm.voting.offer_anchor(self._made)
        return True
