"""The parts of a running peer that other code may depend on.

`pulse_swarm.node.swarm.Swarm` puts the whole network together and satisfies all of these. Code that is handed
one of them can use nothing else, so its signature says what it touches, and a test can stand in for it.
"""

from collections.abc import Coroutine
from pathlib import Path
from typing import Any, Protocol

from pulse_swarm.concurrency import Signal
from pulse_swarm.net.discovery.heartbeat import Heartbeats
from pulse_swarm.net.discovery.mesh import Mesh
from pulse_swarm.net.discovery.presence import OwnPresence
from pulse_swarm.net.discovery.roster import Members
from pulse_swarm.net.log.voting import Voting
from pulse_swarm.net.transfer.transfer import Transfer
from pulse_swarm.net.transport.router import Router
from pulse_swarm.net.transport.rpc import Client
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.presence import Offer, State
from pulse_swarm.protocol.records import Commit, Version
from pulse_swarm.protocol.spec import Ref, Run
from pulse_swarm.storage.catch_up import CatchUpPlan
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home
from pulse_swarm.storage.payloads import Store


class Membership(Protocol):
    """Who this peer is, and its copy of the run's log. `changed` fires when the log grows."""

    identity: Identity
    home: Home
    presence: OwnPresence
    run: Run
    chain: Chain
    history: History
    changed: Signal


class PayloadAccess(Membership, Protocol):
    """Also storing payloads, and fetching them from other peers."""

    store: Store
    transfer: Transfer

    async def sync(self, seconds: float) -> bool: ...

    async def fetch_plan(self, choices: list[CatchUpPlan], round: int) -> CatchUpPlan: ...


class Messaging(Membership, Protocol):
    """Also asking other peers, answering them, and running background work for as long as the peer does."""

    client: Client
    router: Router
    mesh: Mesh
    roster: Members
    heartbeats: Heartbeats

    def spawn(self, work: Coroutine[Any, Any, object]) -> None: ...


class ServerAccess(PayloadAccess, Messaging, Protocol):
    """What the duties of a server need. Any peer may become one, when the owner names it as a voter."""

    voting: Voting

    @property
    def is_server(self) -> bool: ...


class Averager(Protocol):
    """All that a trainer's or a verifier's round asks of the network. `SparseAverager` is the real one."""

    history: History
    store: Store

    def deadline(self, round: int) -> float:
        """The monotonic time by which the round's offer is due; the past, once the round has closed."""

    async def agree(self, offer: Offer) -> Commit:
        """Offer a stored contribution, and wait for its round's commit, which may or may not list it."""

    async def commit(self, round: int) -> Commit:
        """Wait until the voters have decided the round."""

    async def gather(self, commit: Commit) -> list[tuple[bytes, Path]]:
        """The commit's contributions as (peer, checked file). Raises Unavailable if no peer supplies one."""

    def prefetch(self, commit: Commit | None) -> None:
        """Start on the contributions that will be gathered next."""

    async def fetch(self, ref: Ref, what: str) -> None: ...

    async def fetch_version(self, round: int) -> CatchUpPlan:
        """Fetch what leads from the base model to a sealed round."""

    def announce(self, state: State, round: int, digest: bytes) -> None:
        """Say where this peer stands. Rounds wait only for trainers that are ready."""

    def is_attester(self) -> bool: ...

    def attest(self, version: Version | None) -> None:
        """Tell the voters which version the newest commit leads to, so that they can seal it."""

    def ask_for_restart(self, needed: bool) -> None:
        """Tell the voters whether this peer needs the outer state to start afresh."""

    def report_trouble(self, text: str | None) -> None:
        """Tell them why it cannot take the outer step, or that it can again."""
