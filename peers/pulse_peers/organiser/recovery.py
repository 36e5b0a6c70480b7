"""`recover`: rebuilding a voter that is lost, or that has stopped at a fork, from the history that peers hold."""

import asyncio
import logging
import os
import shutil
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from pulse_peers.bootstrap_flags import recall, remember
from pulse_peers.organiser.rollback import make_rollback
from pulse_swarm.concurrency import retry
from pulse_swarm.errors import PulseError
from pulse_swarm.net.options import Options
from pulse_swarm.net.transfer.download import Unavailable
from pulse_swarm.node.config import read_join
from pulse_swarm.node.joining import Listening, join
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.forks import ForkRecord, decide_alone
from pulse_swarm.protocol.identity import short_name
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.paxos import Votes
from pulse_swarm.protocol.records import Amendment, SignedAmendment
from pulse_swarm.protocol.retention import Kept
from pulse_swarm.protocol.spec import Ref, Run
from pulse_swarm.retention.listing import learn_kept
from pulse_swarm.storage.catch_up import CatchUpPlan, essential, plans
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import FORK, KEPT, Home, read_key
from pulse_swarm.storage.payloads import Store
from pulse_swarm.storage.readonly import borrowed

log = logging.getLogger(__name__)

PATIENCE_SECONDS = 4.0  # for a payload; the peers that might have it are connected by then


async def recover(
    folder: Path, member: Path | None, seconds: float, accept_loss: bool, options: Options
) -> str:
    """The voter stays halted until the end, so it is safe to stop this and run it again.

    Without `accept_loss`, it stops before it gives up anything, and says what that would be.
    """
    home = Home(folder)
    if not (home.exists() and home.key.exists() and home.join_file.exists()):
        raise PulseError(
            f"{folder} lacks identity.key, join.txt or pulse-swarm-home; unpack the backup into it"
        )
    if member and member.resolve() == folder.resolve():
        member = None
    code, options = read_join(str(folder)), recall(home, options)
    with ExitStack() as stack:
        source = stack.enter_context(borrowed(Home(member))) if member else None
        with home.locked():
            _lay_out(home, code, _run_of(member or folder, code), source)
            remember(home, options)
        async with join(code, home, "bootstrap", options) as swarm:
            record, chain = swarm.forks.record, swarm.chain
            store = Store(source.payloads) if source else None
            absent = await _ask_around(swarm, seconds, member)
            # After a fork, what absent peers hold is of the history that the organiser is giving up.
            losses = [_unheard(absent, chain)] if absent and not record.other else []
            outcome, fallback = await _restore_payloads(swarm, store)
            losses += _rolled_back(chain, fallback[0]) if fallback else []
            if losses and not accept_loss:
                raise PulseError(
                    f"nothing is given up yet, since going on would lose {'; and '.join(losses)}. "
                    "Start any peer that may have more and run this again, with a longer --wait if need be; "
                    "or add --accept-loss"
                )
            if fallback:
                await _roll_back(swarm, *fallback)
            record, reached = swarm.forks.record, len(swarm.mesh.members())
            await swarm.stop()
            if len(chain.voters) == 1:  # its votes bind nothing until they are in the log
                home.save("votes", Votes(round=chain.round + 1))  # which shows up a log that loses its end
                swarm.history.vouch()
            home.save(FORK, ForkRecord(excused=max(record.excused, record.other)))
    if record.other:
        outcome += " Peers that hold the other history stop and say so; started again, they follow this one."
    return (
        f"Recovered the run at round {chain.round}. {outcome}\n"
        f"Peers reached: {reached}.\nNext: pulse-swarm bootstrap {folder}"
    )


def _run_of(folder: Path, code: JoinCode) -> Run:
    home = Home(folder)
    run = home.run() if home.exists() and home.log.exists() else None
    if run is None:
        raise PulseError(f"{folder} holds no log; give --from the home of any peer that has been in the run")
    if run.id != code.run:
        raise PulseError(f"{folder} belongs to another run; give --from the home of a peer of this one")
    return run


def _lay_out(home: Home, code: JoinCode, run: Run, source: Home | None) -> None:
    """The home gets the longer log, or the member's if the two are different histories."""
    me, record = home.identity().id, home.load(FORK, ForkRecord) or ForkRecord()
    with closing(History((source or home).log, run)) as theirs:
        voters = theirs.chain.voters
        if me not in voters:
            raise PulseError(
                f"the identity in {home.path} is not a voter of the run; start it with `bootstrap`"
            )
        if len(voters) > 1 and not (record.other or record.recovering):
            raise PulseError(
                "this run has several voters, so a lost one must not come back; "
                "give it a new home, and seat that with `pulse-swarm amend --voters`"
            )
        home.save(FORK, record := record.model_copy(update={"recovering": True}))
        home.save("spec", run.signed)
        if source:
            with closing(History(home.log, run)) as ours:
                last, shared = ours.chain.round, min(ours.chain.round, theirs.chain.round)
                differs = shared and ours.commit(shared) != theirs.commit(shared)
            if differs:
                home.save(FORK, record.model_copy(update={"other": max(record.other, last)}))
                home.set_log_aside()
                home.remove("votes")
            with closing(History(home.log, run)) as ours:
                for certificate in theirs.certificates(ours.chain.round):
                    ours.add(certificate)
                if theirs.chain.seal and theirs.chain.head == ours.chain.head:
                    ours.add(theirs.chain.seal)
    own = [address for address in code.addresses if address.peer == me]
    if own and not home.load("port", Listening):  # peers look for it where it was
        home.save("port", Listening(port=own[0].port))


async def _ask_around(swarm: Swarm, seconds: float, member: Path | None) -> list[bytes]:
    """Take any later rounds from the peers that connect, and return those of the last trainers that did not.

    Peers behind NAT cannot be dialled, so this waits for them at the voter's address.
    """
    chain, deadline = swarm.chain, time.monotonic() + seconds
    read = {swarm.identity.id}  # peers whose whole log we have seen
    if member and os.access(Home(member).key, os.R_OK):
        read.add(Home(member).identity().id)

    async def attempt() -> list[bytes]:
        for peer in swarm.mesh.members():
            if await swarm.replication.pull(peer):
                read.add(peer)
        commits = map(swarm.history.commit, range(chain.round, 0, -1))
        last = next((commit.entries for commit in commits if commit.entries), ())
        return sorted({entry.peer for entry in last} - read - chain.revoked)

    def is_over(absent: list[bytes]) -> bool:
        return time.monotonic() >= deadline or bool(swarm.mesh.members() and chain.contributed and not absent)

    log.info("the log reaches round %d; waiting up to %g s for peers that know of more", chain.round, seconds)
    return await retry(attempt, until=is_over)


def _unheard(absent: list[bytes], chain: Chain) -> str:
    names = ", ".join(map(short_name, absent[:8]))
    return f"any rounds or seals after round {chain.sealed_round} that only absent trainers have ({names})"


def _rolled_back(chain: Chain, round: int) -> list[str]:
    """What is given up by going on from a round's weights."""
    losses = []
    if round < chain.sealed_round:
        losses.append(
            f"the sealed rounds {round + 1} to {chain.sealed_round}, whose weights none of them can rebuild"
        )
    if chain.sealed_round < chain.round:
        losses.append(f"the work of round {chain.round}, for which none of them has a seal")
    return losses


async def _gather(swarm: Swarm, source: Store | None, refs: list[Ref]) -> bool:
    """Whether the store now holds them all, from the member's home or from peers."""
    swarm.store.in_use.append(lambda: refs)
    for ref in refs:
        if source and not swarm.store.holds(ref) and source.holds(ref):
            with suppress(FileNotFoundError), source.path(ref).open("rb") as original:
                await asyncio.to_thread(swarm.store.add, lambda file: shutil.copyfileobj(original, file))
    with suppress(Unavailable):
        for ref in refs:
            if not await asyncio.to_thread(swarm.store.verify, ref):
                if not swarm.mesh.connected:
                    return False
                await swarm.transfer.fetch(ref, swarm.mesh.connected, patience=PATIENCE_SECONDS)
        return True
    return False


async def _restore_payloads(swarm: Swarm, source: Store | None) -> tuple[str, tuple[int, CatchUpPlan] | None]:
    """Says how the run can go on, and gives the version to go back to if some payloads cannot be had."""
    chain, history = swarm.chain, swarm.history
    if not await _gather(swarm, source, chain.files):
        raise PulseError(
            "no one has the run's model files or task; give --from a trainer's home, or start one"
        )
    if await _gather(swarm, source, list(essential(history))):
        return "It has all that rebuilds that round.", None
    if len(chain.voters) > 1 or not swarm.run.spec.exchange.has_outer_step:
        return "Some payloads are missing, so newcomers cannot join until a peer that has them is up.", None
    if not swarm.home.owner_key.exists():
        raise PulseError(f"some payloads are lost, and going on without them needs {swarm.home.owner_key}")
    round, plan = await _newest_version(swarm, source)
    outcome = f"Some payloads are lost, so it goes on from the weights of round {round}, with no momentum."
    return outcome, (round, plan)


async def _roll_back(swarm: Swarm, round: int, plan: CatchUpPlan) -> None:
    change = Amendment(number=swarm.chain.amendments + 1, rollback=await make_rollback(swarm, plan, round))
    signed = SignedAmendment.by(read_key(swarm.home.owner_key), swarm.run.id, change)
    swarm.history.add(decide_alone(swarm.identity, swarm.chain, signed))


async def _newest_version(swarm: Swarm, source: Store | None) -> tuple[int, CatchUpPlan]:
    """The sealed weights if anyone has a way to them, and else the newest to which the two homes have one."""
    history, newest = swarm.history, swarm.chain.sealed_round
    history.note_kept(
        [*(swarm.home.load(KEPT, Kept) or Kept()).versions, *(await learn_kept(swarm)).versions]
    )
    for round in range(newest, min(0, newest - 1), -1):
        for store in filter(None, (swarm.store, source)):
            for plan in plans(history, store, 0, round):
                at_hand = all(swarm.store.holds(ref) or store.holds(ref) for ref in plan.payloads)
                if (at_hand or round == newest) and await _gather(swarm, source, plan.payloads):
                    return round, plan
    raise PulseError("no one has any version of the weights; give --from a trainer's or a server's home")
