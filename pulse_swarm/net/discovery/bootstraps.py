"""The owner's list of a run's bootstraps. It lies beside the log, so that older peers need not read it."""

import asyncio
import random
from contextlib import suppress
from typing import TYPE_CHECKING

from pulse_swarm.net.transport.rpc import Client, PeerFailure
from pulse_swarm.protocol.bootstraps import KnownBootstraps, SignedBootstraps, SwapBootstraps
from pulse_swarm.protocol.spec import Run
from pulse_swarm.storage.home import Home

if TYPE_CHECKING:
    from pulse_swarm.net.discovery.mesh import Mesh

RECORD = "bootstraps"
TICK_SECONDS = 1.0
CLAIM_TICKS, USUAL_TICKS = (
    5,
    120,
)  # between questions, while a peer claims the role without a say and otherwise


class NamedBootstraps:
    def __init__(self, home: Home, run: Run) -> None:
        self._home, self._run = home, run
        self.newest = home.load(RECORD, SignedBootstraps)

    @property
    def number(self) -> int:
        return self.newest.body.number if self.newest else 0

    def take(self, signed: SignedBootstraps | None) -> None:
        if (
            signed
            and signed.body.number > self.number
            and signed.signer == self._run.spec.owner
            and signed.holds(self._run.id)
        ):
            self.newest = signed
            with suppress(OSError):  # a hub tells it again
                self._home.save(RECORD, signed)

    async def answer(self, _: bytes, request: SwapBootstraps) -> KnownBootstraps:
        self.take(request.newest)
        return KnownBootstraps(newest=self.newest)

    async def swap(self, client: Client, hub: bytes) -> bool:
        """Whether the hub now has the same list as we do."""
        with suppress(PeerFailure):
            if known := await client.if_supported(hub, SwapBootstraps(newest=self.newest), KnownBootstraps):
                self.take(known.newest)
                return known.newest == self.newest
        return False

    async def run(self, client: Client, mesh: "Mesh") -> None:
        waited = USUAL_TICKS
        while True:
            await asyncio.sleep(TICK_SECONDS)
            waited += 1
            hubs = list(mesh.connected.intersection(mesh.hubs()))
            if hubs and waited >= (CLAIM_TICKS if mesh.claimants() else USUAL_TICKS):
                waited = 0
                await self.swap(client, random.choice(hubs))
