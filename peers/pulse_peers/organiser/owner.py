"""`invite`, `revoke` and `amend`: what the holder of the owner's key does to a run that is under way."""

import asyncio
import logging
import secrets
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pulse_swarm.errors import PulseError
from pulse_swarm.node.config import PeerConfig, read_join
from pulse_swarm.protocol.bootstraps import MAX_BOOTSTRAPS, Bootstraps, SignedBootstraps
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import parse_peer
from pulse_swarm.protocol.invites import Grant, Invite
from pulse_swarm.protocol.joincode import JoinCode
from pulse_swarm.protocol.records import Amendment, SignedAmendment
from pulse_swarm.protocol.requests import Amend, Head
from pulse_swarm.storage.home import Home, read_key

if TYPE_CHECKING:
    from pulse_swarm.net.swarm import Swarm

log = logging.getLogger(__name__)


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

    def key_of(self, code_or_peer: str) -> bytes:
        if code_or_peer.startswith("12D3Koo"):
            return parse_peer(code_or_peer)
        code = read_join(code_or_peer)
        if code.run != self._code.run or code.invite is None:
            raise PulseError("that join code is not an invite to this run; give one that is, or a peer id")
        return code.invite.ticket.key

    async def name_bootstraps(self, further: list[bytes]) -> bool:
        """The list replaces any earlier one, and always has the run folder's own bootstrap."""
        peers = tuple(dict.fromkeys([self.home.identity().id, *further]))
        if len(peers) > MAX_BOOTSTRAPS:
            raise PulseError(f"a run has up to {MAX_BOOTSTRAPS - 1} further bootstraps, not {len(peers) - 1}")
        async with PeerConfig(self.invite("inference", 1), None).join(None) as swarm:
            await swarm.require_sync()
            named, hubs = swarm.mesh.named, swarm.mesh.connected.intersection(swarm.mesh.hubs())
            await asyncio.gather(*(named.swap(swarm.client, hub) for hub in hubs))
            body = Bootstraps(number=named.number + 1, peers=peers)
            named.take(SignedBootstraps.by(self._key, swarm.run.id, body))
            if not any(await asyncio.gather(*(named.swap(swarm.client, hub) for hub in hubs))):
                raise PulseError("no bootstrap or voter took the list; upgrade them, and try again")
        return True

    async def amend(self, **changes: Any) -> int:
        """Submit until a commit carries the amendment, and return that commit's round."""
        async with PeerConfig(self.invite("inference", 1), None).join(None) as swarm:
            await swarm.require_sync()
            chain, start = swarm.chain, swarm.chain.round
            if changes.get("voters") and chain.run.spec.is_dithered and {*chain.verifiers} == {*chain.voters}:
                # Or the run would stop when the old voters do.
                changes["verifiers"] = changes.get("verifiers") or changes["voters"]
                log.info("the old voters were also the verifiers, so that duty moves too")
            _check(chain, Amendment(number=0, **changes))
            waiting = (
                " and for most of the new voters to be up and hold the history"
                if changes.get("voters")
                else ""
            )
            log.info("waiting for the next commit%s", waiting)
            sent: list[SignedAmendment] = []
            while True:
                for commit in swarm.history.commits(start):
                    if commit.amendment in sent:
                        await _await_handover(swarm, commit.round)
                        return commit.round
                start = chain.round
                amendment = Amendment(number=chain.amendments + 1, **changes)
                sent.append(signed := SignedAmendment.by(self._key, swarm.run.id, amendment))
                for voter in swarm.mesh.connected.intersection(chain.voters):
                    await swarm.client.attempt(voter, Amend(amendment=signed), Head)
                await asyncio.sleep(0.5)
                await swarm.sync(1)


def _check(chain: Chain, change: Amendment) -> None:
    """Voters pass over an amendment that cannot hold, and do not say why."""
    if not chain.run.allows(change):
        raise PulseError("this run admits older releases, which could not read that change; found a new run")
    if change.revoke in chain.voters:
        raise PulseError("that peer is a voter; replace it first with `pulse-swarm amend --voters`")
    if {change.revoke} == set(chain.verifiers) - chain.revoked:
        raise PulseError("that is the only verifier; replace it first with `pulse-swarm amend --verifiers`")
    if chain.revoked.intersection([*(change.voters or ()), *(change.verifiers or ())]):
        raise PulseError("one of those peers has been revoked; give it a new home, and name the new id")
    if change.verifiers and chain.run.spec.settings.exchange == "publish":
        raise PulseError("a publisher's weights cannot be replayed, so its run takes no verifiers")


async def _await_handover(swarm: "Swarm", round: int) -> None:
    chain = swarm.chain
    if chain.handing_over:
        log.info("keep the old voters up until the new ones have fetched the last rounds")
    while chain.handing_over:
        presences = filter(None, map(swarm.roster.get, chain.voters))
        if sum((presence.archived or 0) >= round for presence in presences) >= chain.majority:
            return
        await asyncio.sleep(0.5)
        await swarm.sync(1)
