"""Auditing a sliced run: taking the outer step of every slice, and comparing the result with the sealed weights."""

import logging

import torch

from pulse_swarm.errors import PulseError
from pulse_swarm.loco.slices import Slicing
from pulse_swarm.net.interfaces import ServerAccess
from pulse_swarm.node.follower import Follower
from pulse_swarm.node.held_weights import PlainWeights
from pulse_swarm.node.process import outer_step
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.records import Version
from pulse_swarm.slices.assembly import follow_quietly
from pulse_swarm.slices.parts import Parts
from pulse_swarm.slices.stepping import Stepping

log = logging.getLogger(__name__)


async def audit(swarm: ServerAccess) -> None:
    """Returns once the run has ended or is no longer sliced. Raises PulseError at a piece that is wrong.

    A slice can be checked only from a fresh start on, so the voters are asked for one of those that we lack.
    """
    chain, (held, follower) = swarm.chain, await follow_quietly(swarm)
    stepping = Stepping(swarm, Parts(swarm), held.at)
    try:
        await follower.reach_newest()
        while chain.slices and not (chain.ended and held.round == chain.round):
            await _audit_next(swarm, stepping, held, follower)
    finally:
        swarm.presence.update(round=held.round, digest=held.digest, restart=0)
        await stepping.close()


async def _audit_next(
    swarm: ServerAccess, stepping: Stepping, held: PlainWeights, follower: Follower
) -> None:
    chain, history, round = swarm.chain, swarm.history, held.round + 1
    table = history.version(held.round) if held.round else None
    table, pieces = table if table and table.slices else None, {}
    slicing = Slicing(held.weights, len(table.slices) if table else 1)
    if table:
        await stepping.prepare(table, range(slicing.count), slicing)
    restart = (
        (swarm.presence.current.restart or round) if table and len(stepping.states) < slicing.count else 0
    )
    swarm.presence.update(state="ready", round=held.round, digest=held.digest, restart=restart)
    await swarm.changed.until(lambda: chain.round >= round)
    if table and (commit := history.commit(round)).entries:
        pieces = await stepping.step(commit, table, slicing)
    await swarm.changed.until(lambda: chain.sealed_round >= round or not chain.slices)
    if not ((sealed := history.version(round)) and await follower.reach(round)):
        stepping.states.clear()
        await follower.reach_newest()
    elif table and (taken := [index for index in pieces if index not in sealed.missed]):
        await outer_step(_compare, stepping, taken, slicing, held, table)
        log.info("round %d: %d of %d slices are reproduced", round, len(taken), slicing.count)


def _compare(
    stepping: Stepping, slices: list[int], slicing: Slicing, held: PlainWeights, table: Version
) -> None:
    for index in slices:
        ours, sealed = stepping.states[index][1].replica.visible, slicing.views(index, held.weights)
        if not all(
            torch.equal(ours[name].view(torch.int16), sealed[name].view(torch.int16)) for name in ours
        ):
            raise PulseError(
                f"the seal of round {held.round} cannot be reproduced: the parts of slice {index} give other "
                f"weights. Either this machine or its holders ({', '.join(map(short_name, table.holders_of(index)))}) "
                "are at fault; tell the organiser"
            )
