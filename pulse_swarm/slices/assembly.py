"""A voter's duty in a sliced run: checking the pieces that holders agree on, and making the round's patch of them.

It keeps the sealed BF16 weights in a mapped file, so that no patch is sealed which other peers could not apply.
"""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from pulse_kernels.pool import map_all
from pulse_swarm.concurrency import retry
from pulse_swarm.errors import PulseError
from pulse_swarm.loco import RoundSettings
from pulse_swarm.loco.pieces import BadPiece, assemble, check_piece, verdicts
from pulse_swarm.loco.slices import Slicing
from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.follower import Follower
from pulse_swarm.node.held_weights import PlainWeights
from pulse_swarm.node.process import outer_step
from pulse_swarm.protocol.slices import Piece
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.wire import BadMessage, decode
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.verifier.outer_state import round_settings

log = logging.getLogger(__name__)

LONGEST_RETRY_SECONDS = 16.0

T = TypeVar("T")


async def follow_quietly(swarm: ServerAccess) -> tuple[PlainWeights, Follower]:
    base = await fetch_base_model(swarm)
    held = await outer_step(
        lambda: PlainWeights(base.weights(), swarm.run.spec.model.digest, swarm.home.path)
    )
    return held, Follower(swarm, base, held, None, outer_step)


class Assembly:
    def __init__(self, swarm: ServerAccess, metrics: Metrics) -> None:
        self._swarm, self._chain, self._voting, self._metrics = swarm, swarm.chain, swarm.voting, metrics
        self._patch: list[Ref] = []
        swarm.store.in_use.append(lambda: self._patch)

    async def run(self) -> None:
        """No failure here stops the voter. It says what is wrong, and keeps trying."""

        def failed(error: Exception) -> None:
            self._voting.assembly.set(f"this voter cannot make the patch: {str(error) or repr(error)}")

        async def persist(attempt: Callable[[], Awaitable[T]]) -> T:
            return await retry(attempt, Exception, seconds=1, longest=LONGEST_RETRY_SECONDS, on_error=failed)

        held, follower = await persist(lambda: follow_quietly(self._swarm))
        while True:
            await persist(lambda: self._serve(held, follower))
            self._voting.assembly.set(None)

    async def _serve(self, held: PlainWeights, follower: Follower) -> None:
        chain, voting = self._chain, self._voting
        await voting.ticked.until(
            lambda: (
                chain.slices
                and voting.is_voter
                and (held.round != chain.sealed_round or voting.should_assemble())
            )
        )
        if held.round == chain.sealed_round:
            await self._assemble(held)
        elif not await follower.reach(chain.sealed_round):
            raise PulseError(follower.trouble.text)

    async def _assemble(self, held: PlainWeights) -> None:
        swarm, chain, book, round = self._swarm, self._chain, self._voting.slices, self._chain.round
        peers = [entry.peer for entry in swarm.history.commit(round).entries]
        settings = round_settings(chain, round).at(swarm.history.rate_scale(round))
        slicing = Slicing(held.weights, chain.slices)
        pieces = await outer_step(self._checked, book.pieces(), slicing, held, settings, len(peers))
        patch, digest = await outer_step(
            swarm.store.add, lambda file: assemble(file, pieces, slicing, held.weights, held.digest)
        )
        if chain.round != round or not chain.awaits_seal:
            return
        self._patch = [patch]
        version = book.version(
            digest, patch, {index: (each.scale, each.memory) for index, each in pieces.items()}
        )
        self._voting.offer_version(version)
        self._voting.assembly.set(None)
        await swarm.changed.until(
            lambda: chain.round > round or chain.seal or book is not self._voting.slices, 1
        )
        if swarm.history.version(round) not in (None, version) or not peers:
            return
        report = verdicts(pieces.values(), peers)
        self._metrics.screened(round, report)
        if version.missed:
            log.warning(
                "round %d is sealed without %d of its %d slices", round, len(version.missed), slicing.count
            )
        values = {"contributions": len(peers), "left_out": len(report.left_out), "patch_bytes": patch.size}
        self._metrics.write("verified", round=round, digest=digest.hex(), **values)

    def _checked(
        self,
        refs: Mapping[int, Ref],
        slicing: Slicing,
        held: PlainWeights,
        settings: RoundSettings,
        entries: int,
    ) -> dict[int, Piece]:
        store = self._swarm.store

        def read(index: int) -> Piece | None:
            try:
                if not store.verify(refs[index]):
                    return None
                piece = decode(store.path(refs[index]).read_bytes(), Piece)
                check_piece(piece, slicing, index, held.weights, settings, entries)
            except (BadPiece, BadMessage) as error:
                log.warning("the piece that the holders of slice %d agree on is refused: %s", index, error)
                return None
            return piece

        return {index: piece for index, piece in zip(refs, map_all(read, refs), strict=True) if piece}
