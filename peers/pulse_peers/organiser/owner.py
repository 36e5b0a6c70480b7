"""`invite`, `revoke`, `amend` and `keep`: what the holder of the owner's key does to a run that is under way."""

import logging
import re
import secrets
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_peers.monitor.watching.kept import kept_status
from pulse_peers.organiser import crowd_rule
from pulse_peers.organiser.config import count_slices, require_sliceable
from pulse_swarm.concurrency import Notice, retry
from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.node.config import PeerConfig, read_join
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import parse_peer, short_name
from pulse_swarm.protocol.invites import Grant, Invite
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.records import Amendment, SignedAmendment
from pulse_swarm.protocol.requests import Amend, Head
from pulse_swarm.protocol.retention import MAX_PINS, Keeping, SignedKeeping
from pulse_swarm.storage.catch_up import require_plans
from pulse_swarm.storage.home import PRIVATE, Home, read_key

if TYPE_CHECKING:
    from pulse_peers.organiser.task_change import NewSettings, NewWeights
    from pulse_swarm.node.swarm import Swarm

log = logging.getLogger(__name__)

SLOW_HANDOVER_SECONDS = 120.0


class Owner:
    def __init__(self, folder: Path) -> None:
        self.home = Home(folder)
        if not self.home.exists() or not self.home.owner_key.exists():
            raise PulseError(f"{folder} holds no owner.key; give the run folder that `init` made")
        self._key = read_key(self.home.owner_key)
        self._code = read_join(str(folder))

    def invite(self, grant: Grant, uses: int) -> JoinCode:
        """Needs no network: the signature makes the invite good, and the log counts its uses."""
        invite = Invite.issue(self._key, self._code.run, secrets.token_bytes(16), grant, uses)
        return replace(self._code, invite=invite)

    def key_of(self, code_or_peer: str) -> bytes | str:
        """A short id stays as it is, until the run says whose it is."""
        if re.fullmatch("[1-9A-HJ-NP-Za-km-z]{8}", code_or_peer) and not Path(code_or_peer).exists():
            return code_or_peer
        if code_or_peer.startswith("12D3Koo"):
            return parse_peer(code_or_peer)
        code = read_join(code_or_peer)
        if code.run != self._code.run or code.invite is None:
            raise PulseError("that join code is not an invite to this run; give one that is, or a peer id")
        return code.invite.ticket.key

    async def keep(
        self, every: int | None, pin: list[int], unpin: list[int], budget: int | None, **about: str
    ) -> dict[str, Any]:
        """Change the rules that are given. Returns what `status` says of the kept versions."""
        from pulse_swarm.retention.listing import ask_servers

        async with PeerConfig(self.invite("inference", 1), None).join(None) as swarm:
            await swarm.require_sync()
            if (kept := await ask_servers(swarm)) is None:
                raise PulseError("no bootstrap or voter of this run answers; try again")
            swarm.history.note_kept(kept.versions)
            old = kept.rules
            if stray := set(unpin).difference(old.pinned):
                raise PulseError(f"round {min(stray)} is not pinned; `pulse-swarm keep` lists those that are")
            for round in pin:
                if round <= swarm.chain.sealed_round:
                    require_plans(swarm.history, swarm.store, round)
            if len(pinned := {*old.pinned, *pin}.difference(unpin)) > MAX_PINS:
                raise PulseError(f"up to {MAX_PINS} rounds can be pinned; unpin some, or use --every")
            rules = Keeping(
                number=old.number,
                every=old.every if every is None else every,
                pinned=tuple(sorted(pinned)),
                budget=old.budget if budget is None else budget,
                about=old.about.model_copy(update=about),
            )
            if rules != old:
                rules = rules.model_copy(update={"number": old.number + 1})
                kept = await ask_servers(swarm, SignedKeeping.by(self._key, swarm.run.id, rules))
                if kept is None or kept.rules != rules:
                    raise PulseError("no bootstrap or voter took the rules; try again")
            return kept_status(swarm.chain, kept)

    async def amend(
        self, back_to: int | None = None, settings: "NewSettings | NewWeights | None" = None, **changes: Any
    ) -> int:
        """Submit until a commit carries the amendment, and return that commit's round.

        One that only reopens the run is in effect once a voter has stored it, after the round that is then the last.
        """
        async with PeerConfig(self.invite("inference", 1), None).join(None) as swarm:
            await swarm.require_sync()
            chain = swarm.chain
            if max_crowd := changes.pop("max_crowd", None):
                changes |= crowd_rule.amendment(chain, max_crowd, changes.get("lr"))
            if changes.pop("sliced", None):
                require_sliceable(chain.run.spec.settings)
                changes["slices"] = chain.slices or count_slices(chain.run.spec.slices, chain.run.spec.model)
            voters = {*(changes.get("voters") or ())}
            if voters == {*chain.voters}:  # the same command again, after it was stopped
                changes["voters"] = None
                if all(change is None for change in (back_to, settings, *changes.values())):
                    await self._hand_over(swarm)
                    return chain.voters_since
            elif (
                voters
                and not (changes.get("verifiers") or changes.get("slices"))
                and (moved := _moved_verifiers(chain, changes["voters"]))
            ):
                changes["verifiers"] = moved
                log.info("the old voters were also verifiers, so that duty moves too")
            if isinstance(changes.get("revoke"), str):
                changes["revoke"] = _peer_named(swarm, changes["revoke"])
            if chain.reopening and changes.get("rounds") is None:  # this amendment takes that one's number
                changes["rounds"] = chain.reopening.body.rounds
            _check(chain, Amendment(number=0, **changes))
            if back_to is not None or settings:
                changes |= await _with_payloads(swarm, back_to, settings)
            waiting = (
                " and for most of the new voters to be up and hold the history"
                if changes.get("voters")
                else ""
            )
            log.info("waiting for the next commit%s", waiting)
            round = await self._submit(swarm, changes)
            if voters:
                await self._hand_over(swarm)
            if chain.ended and (back_to is not None or settings):
                log.info("the run has ended; `pulse-swarm amend --rounds` opens it again")
            return round

    async def _submit(self, swarm: "Swarm", changes: dict[str, Any]) -> int:
        """Another amendment may take our number first, so each attempt signs the next one that is free."""
        chain, start, sent = swarm.chain, swarm.chain.round, set[SignedAmendment]()

        async def attempt() -> int:
            await swarm.sync(1)
            if carried := [
                commit.round for commit in swarm.history.commits(start) if commit.amendment in sent
            ]:
                return carried[0]
            if chain.reopening in sent:
                return chain.round
            signed = SignedAmendment.by(
                self._key, swarm.run.id, Amendment(number=chain.amendments + 1, **changes)
            )
            sent.add(signed)
            for voter in swarm.mesh.connected.intersection(chain.voters):
                await swarm.client.attempt(voter, Amend(amendment=signed), Head)
            return 0

        return await retry(attempt, until=bool, seconds=0.5)

    async def _await_host(self, swarm: "Swarm") -> None:
        """Hosted rewards do not move by themselves, since only the owner knows which server may see the answers."""
        chain = swarm.chain
        if not ((task := chain.spec_at(chain.round + 1).task) and task.hosting):
            return
        from pulse_swarm.hosting.client import HostClient
        from pulse_swarm.net.transport.rpc import PeerFailure

        client, lacking = HostClient(swarm, task), Notice("the hosted rewards have moved")

        async def ask() -> None:
            await swarm.sync(1)
            await client.require_host_among([*chain.voters, *(chain.bootstraps or ())])

        def explain(error: Exception) -> None:
            lacking.set(
                f"waiting for a voter or a named bootstrap to host the rewards ({error}); "
                f"copy {self.home.path / 'hosted'} into its home"
            )

        await retry(ask, PeerFailure, seconds=2, on_error=explain)
        lacking.set(None)

    async def _hand_over(self, swarm: "Swarm") -> None:
        """Wait until the old voters can be switched off, and point the run folder's join code at the new ones."""
        log.info(
            "keep the old voters up: the new ones are copying the last rounds, the credit and the kept versions"
        )
        slow, started = Notice("the new voters have it all"), time.monotonic()

        async def is_done() -> bool:
            await swarm.sync(1)
            if time.monotonic() - started > SLOW_HANDOVER_SECONDS:
                slow.set("this is taking long; the voters' logs say what they are fetching, or cannot keep")
            return not swarm.chain.voters_since or swarm.is_handed_over()

        await retry(is_done, until=bool, seconds=0.5)
        await self._await_host(swarm)
        addresses = tuple(dict.fromkeys([*swarm.mesh.entry_addresses(), *self._code.addresses]))
        write_atomically(
            self.home.join_file, f"{replace(self._code, addresses=addresses).encode()}\n".encode(), PRIVATE
        )
        log.info(
            "the old voters can be switched off. Peers that have joined follow by themselves; "
            "give newcomers %s, or a new invite",
            self.home.join_file,
        )


def _moved_verifiers(chain: Chain, voters: tuple[bytes, ...]) -> tuple[bytes, ...] | None:
    """The verifiers that go with new voters, or the run would stop when the old voters are switched off."""
    if {*chain.verifiers} == {*chain.voters}:
        return voters
    leaving = {*chain.voters}.difference(voters)
    if leaving.isdisjoint(chain.verifiers):
        return None
    staying = [peer for peer in chain.verifiers if peer not in leaving and peer not in chain.revoked]
    successors = [peer for peer in voters if peer not in staying]
    return (*staying, *successors)[: len(chain.verifiers)]


async def _with_payloads(
    swarm: "Swarm", back_to: int | None, settings: "NewSettings | NewWeights | None"
) -> dict[str, Any]:
    """The changes that bring a file, which the voters then fetch from us."""
    from pulse_peers.organiser.rollback import fetch_rollback

    changes = {
        "task_change": await settings.pin(swarm) if settings else None,
        "rollback": None if back_to is None else await fetch_rollback(swarm, back_to),
    }
    await swarm.serve()
    return changes


def _peer_named(swarm: "Swarm", short: str) -> bytes:
    chain = swarm.chain
    known = {*chain.members, *chain.voters, *chain.verifiers, *(s.signer for s in swarm.roster.present())}
    if chain.run.spec.settings.open:  # its log admits no one
        known.update(entry.peer for commit in swarm.history.commits(0) for entry in commit.entries)
    found = [peer for peer in known if short_name(peer) == short]
    if len(found) != 1:
        raise PulseError(
            f"{len(found) or 'no'} peers of this run have an id that ends in {short}; "
            "give a whole id from `status --json`"
        )
    return found[0]


def _check(chain: Chain, change: Amendment) -> None:
    """Voters pass over an amendment that cannot hold, and do not say why."""
    if change.revoke in chain.voters:
        raise PulseError("that peer is a voter; replace it first with `pulse-swarm amend --voters`")
    if {change.revoke} == set(chain.verifiers) - chain.revoked:
        raise PulseError("that is the only verifier; replace it first with `pulse-swarm amend --verifiers`")
    if chain.revoked.intersection([*(change.voters or ()), *(change.verifiers or ())]):
        raise PulseError("one of those peers has been revoked; give it a new home, and name the new id")
    if change.verifiers and not chain.run.spec.exchange.has_outer_step:
        raise PulseError("a publisher's weights cannot be replayed, so its run takes no verifiers")
