"""A voter as a state machine: it takes messages and ticks, and returns what to store and send.

In each round the voters decide two things. The *commit* lists the contributions that count, and is decided by
Paxos (`paxos`). The *seal* names the weights that those contributions lead to, as the attesters report them
(`sealing`). `proposal` works out what this voter would put in the next commit, and when.
"""

from dataclasses import dataclass, field
from random import Random

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.identity import Identity, is_signed
from pulse_swarm.protocol.paxos import (
    BALLOT_STRIDE,
    Accept,
    Accepted,
    Ballot,
    Outbid,
    Prepare,
    Promise,
    Votes,
)
from pulse_swarm.protocol.proposal import Proposal
from pulse_swarm.protocol.records import Anchor, Certificate, Seal, Version
from pulse_swarm.protocol.round_deadline import Holds
from pulse_swarm.protocol.sealing import SealVote, SealVotes, Witness
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.vote_recovery import VoteRecovery
from pulse_swarm.protocol.wire import Count, Hash, Message

BEAT_SECONDS = 1.0
SILENT_SECONDS = 4.0  # a voter unheard for this long is passed over as proposer
PATIENCE_SECONDS = 2.0  # how long each voter leaves the round to the one before it
STAND_BACK_SECONDS = 12.0  # longer than the last of five voters waits for its turn


class Beat(Message):
    """What each voter sends the others every second, to show that it is up and how far its log reaches."""

    round: Count  # of the sender's newest commit
    life: Count  # drawn at start-up, and echoed to show that a beat is newer than that
    echo: Count | None
    able: bool
    anchor: Hash | None  # the hash of an anchor that the sender holds and the log does not name yet


VoterMessage = Prepare | Promise | Accept | Accepted | Outbid | Beat | Witness | SealVote


@dataclass
class Output:
    """To be carried out in this order. If storing fails, nothing may be sent, and the voter is made anew."""

    votes: Votes | None = None
    seal: Seal | None = None
    certificate: Certificate | None = None
    sends: list[tuple[bytes, VoterMessage]] = field(default_factory=list)


class Voter:
    """The caller extends the chain; the voter notices on its next call. `votes` None means they were lost."""

    def __init__(
        self, identity: Identity, chain: Chain, votes: Votes | None, holds: Holds, random: Random, now: float
    ) -> None:
        self._identity, self._chain, self._holds, self._random = identity, chain, holds, random
        self._votes = votes or Votes()
        self._recovery = VoteRecovery(chain) if votes is None else None
        self.proposal = Proposal(chain, holds, now)
        self._life = random.getrandbits(61)
        self._beats: dict[bytes, tuple[Beat, float]] = {}
        self._next_beat = now
        self._round = chain.round + 1
        self._output = Output()
        self.halted: str | None = None  # why the caller has told it to stop voting
        self._reset()

    def _reset(self) -> None:
        self._ballot: Ballot | None = None
        self._highest = 0
        self._ready_at: float | None = None
        self._quiet_until = float("-inf")
        self._waiting: tuple[bytes, Accept] | None = None
        self._seal_votes = SealVotes(self._chain)

    @property
    def disability(self) -> str | None:
        """Why this voter must not vote at the moment, if there is a reason."""
        if self.halted:
            return self.halted
        if self._recovery and len(self._chain.voters) == 1:
            return "it has no record of its votes, so the organiser has to run `pulse-swarm recover`"
        if self._recovery:
            return "its record of votes is damaged, so it sits out until the other voters have moved on"
        if self._votes.round > self._chain.round + 1:
            return f"its log is damaged, so it sits out until a peer supplies commit {self._votes.round - 1}"
        return None

    @property
    def _able(self) -> bool:
        return self._identity.id in self._chain.voters and not self.disability

    def live_voters(self, now: float) -> list[bytes]:
        heard = {peer for peer, (beat, at) in self._beats.items() if beat.able and now - at < SILENT_SECONDS}
        return [
            peer for peer in self._chain.voters if peer in heard or (peer == self._identity.id and self._able)
        ]

    def due(self, now: float) -> float:
        """When trainers should stop stepping in the open round."""
        self._begin(now)
        return self.proposal.deadline.due()

    @property
    def _version(self) -> Version | None:
        """The version that the newest round leads to, if known. If we have not heard a majority of the attesters
        ourselves, we take the version that another voter has witnessed, since the attesters may be gone."""
        if self._chain.seal:
            return self._chain.seal.version
        votes, own = self._seal_votes, self.proposal.version
        if self._chain.slices:
            # Each voter could put together a slightly different one, so they follow whoever was first. That voter
            # alone has the patch, and might be lost with it.
            return votes.agreed or next((v for v in votes.reported if self._holds(v.patch)), own)
        return votes.agreed or own or next(iter(votes.reported), None)

    def should_assemble(self, now: float) -> bool:
        """Whether the caller is now to make the patch of a sliced round, and set `proposal.assembled`."""
        gathered = self.proposal.slices.gathered_at
        if not (self._able and gathered and self._round == self._chain.round + 1) or self._version:
            return False
        waits = [self.proposal.deadline.upload_seconds(each.patch) for each in self._seal_votes.reported]
        turn = PATIENCE_SECONDS * self.live_voters(now).index(self._identity.id)
        return now >= gathered + turn + max(waits, default=0)

    def wanted(self) -> dict[Ref, frozenset[bytes]]:
        """Payloads to fetch now and keep for the open round, each with peers that should have it."""
        wanted: dict[Ref, frozenset[bytes]] = {}
        for ref, peers in self.proposal.wanted():
            # Two peers offer one payload if one has copied the other's offer, and only its maker has it.
            wanted[ref] = wanted.get(ref, peers) | peers
        # Our signature may be part of a seal, so its patch stays even if a restart has emptied the proposal.
        for version in (self._votes.sealed, self._votes.witnessed, self._version, *self._seal_votes.reported):
            if version and version.round == self._chain.round:
                wanted.setdefault(version.patch, frozenset(self._chain.voters))
        for request in (self._waiting and self._waiting[1], self._votes.accepted):
            if request and request.round == self._chain.round + 1:
                for ref in request.commit.payloads():
                    wanted.setdefault(ref, frozenset(self._chain.voters))
        return wanted

    def receive(self, sender: bytes, message: VoterMessage, now: float) -> Output:
        self._begin(now)
        if sender in self._chain.voters:
            self._handle(sender, message, now)
        return self._output

    def tick(self, now: float) -> Output:
        self._begin(now)
        if self._identity.id not in self._chain.voters:
            return self._output
        self.proposal.observe(now)
        if self._recovery and self._recovery.is_over():
            self._recovery = None
            self._output.votes = self._votes
        if now >= self._next_beat:
            self._beat(now)
        if self._able:
            self._vote_seal(now)
            # Going over a request that still cannot be met would keep yielding to a proposer that may be dead.
            if self._waiting and self._can_accept(self._waiting[1]):
                self._handle(*self._waiting, now)
            self._propose(now)
        return self._output

    def _begin(self, now: float) -> None:
        self._output = Output()
        chain = self._chain
        if self._round != chain.round + 1:
            self.proposal.deadline.next_round(chain.contributors if self._round == chain.round else None, now)
            self._round = chain.round + 1
            self._reset()
            self.proposal.observe(now)
        if self._votes.round < self._round:
            self._votes = Votes(round=self._round)

    def _store(self, votes: Votes) -> None:
        if votes != self._votes:
            self._votes = self._output.votes = votes

    def _send(self, peer: bytes, message: VoterMessage, now: float) -> None:
        if peer == self._identity.id:
            self._handle(peer, message, now)
        else:
            self._output.sends.append((peer, message))

    def _broadcast(self, message: VoterMessage, now: float) -> None:
        for peer in self._chain.voters:
            self._send(peer, message, now)

    def _handle(self, sender: bytes, message: VoterMessage, now: float) -> None:
        if isinstance(message, Beat):
            self._beats[sender] = (message, now)
            if self._recovery and message.able and message.echo == self._life:
                self._recovery.hear(sender, message.round)
        elif isinstance(message, Witness | SealVote):
            self._output.seal = self._seal_votes.count(sender, message) or self._output.seal
        elif self._able and message.round == self._round:
            self._highest = max(self._highest, message.ballot)
            if isinstance(message, Prepare | Accept):
                self._answer(sender, message, now)
            elif isinstance(message, Outbid):
                self._yield_to(message.ballot, now)
            elif self._ballot and message.ballot == self._ballot.number:
                self._count(self._ballot, sender, message, now)

    def _beat(self, now: float) -> None:
        self._next_beat = now + BEAT_SECONDS
        held = self.proposal.held_anchor()
        for peer in self._chain.voters:
            if peer != self._identity.id:
                echo = self._beats[peer][0].life if peer in self._beats else None
                beat = Beat(
                    round=self._chain.round,
                    life=self._life,
                    echo=echo,
                    able=self._able,
                    anchor=held.hash() if held else None,
                )
                self._send(peer, beat, now)
        if self._able and not self._chain.seal:
            if self._votes.sealed:
                self._sign_seal(self._votes.sealed, now)
            elif self._votes.witnessed:
                self._broadcast(Witness(version=self._votes.witnessed), now)

    # Sealing

    def _vote_seal(self, now: float) -> None:
        """Witness the version that the attesters name. Once a majority of voters has witnessed the same one
        and we hold its patch, sign it, unless we have already promised a ballot in the next round."""
        if self._chain.seal or self._votes.sealed:
            return
        if not self._votes.witnessed and (version := self._version):
            self._store(self._votes.model_copy(update={"witnessed": version}))
            self._broadcast(Witness(version=version), now)
        if (version := self._seal_votes.agreed) and not self._votes.promised and self._holds(version.patch):
            self._store(self._votes.model_copy(update={"sealed": version}))
            self._sign_seal(version, now)

    def _sign_seal(self, version: Version, now: float) -> None:
        signature = self._identity.sign(self._chain.run.id, self._chain.sealing(version))
        self._broadcast(SealVote(version=version, signature=signature), now)

    # Accepting

    def _can_accept(self, request: Accept) -> bool:
        """The first certificate of new voters also shows that most of them hold all the history."""
        if self._chain.handing_over and not self.proposal.holds_history(self._identity.id, self._chain.round):
            return False
        return all(map(self._holds, request.commit.payloads()))

    def _answer(self, sender: bytes, request: Prepare | Accept, now: float) -> None:
        votes, ballot = self._votes, request.ballot
        if self._waiting and self._waiting[1].ballot <= ballot:
            self._waiting = None
        if not votes.admits(ballot):
            self._send(sender, Outbid(round=self._round, ballot=votes.promised), now)
            return
        if sender != self._identity.id:
            self._yield_to(ballot, now)
        if isinstance(request, Prepare):
            self._store(votes.promise(ballot))
            promise = Promise(round=self._round, ballot=ballot, accepted=votes.accepted, sealed=votes.sealed)
            self._send(sender, promise, now)
        elif self._can_accept(request):
            self._store(votes.accept(request))
            signature = self._identity.sign(self._chain.run.id, self._chain.vote(ballot, request.commit))
            self._send(sender, Accepted(round=self._round, ballot=ballot, signature=signature), now)
        else:
            self._waiting = (sender, request)

    # Proposing

    def _yield_to(self, ballot: int, now: float) -> None:
        if self._ballot is None or ballot > self._ballot.number:
            self._ballot = None
            self._quiet_until = now + PATIENCE_SECONDS * self._random.uniform(1, 2)

    def _propose(self, now: float) -> None:
        if self._ballot:
            self._repeat(self._ballot, now)
            return
        votes, version = self._votes, self._version
        # A promise ends the signing of seals, so once one is given only a commit can seal the round.
        owes_seal = bool(votes.promised and version and not self._chain.seal and self._holds(version.patch))
        owes_seal |= self.proposal.is_deadlocked(now, self._seal_votes.is_split)
        if not votes.accepted and not self.proposal.is_ready(now, owes_seal):
            self._ready_at = None
            return
        if self._ready_at is None:
            self._ready_at = now
        live = self.live_voters(now)
        start = self._ready_at + PATIENCE_SECONDS * live.index(self._identity.id)
        if version and not votes.promised and not self._chain.seal and not self._holds(version.patch):
            start += self.proposal.deadline.upload_seconds(version.patch)
        if len(live) >= self._chain.majority and now >= max(start, self._quiet_until):
            attempt = max(self._highest, votes.promised) // BALLOT_STRIDE + 1
            self._ballot = Ballot(attempt * BALLOT_STRIDE + self._chain.voters.index(self._identity.id), now)
            self._broadcast(Prepare(round=self._round, ballot=self._ballot.number), now)

    def _repeat(self, ballot: Ballot, now: float) -> None:
        if now - ballot.sent_at < BEAT_SECONDS / 2:
            return
        ballot.sent_at = now
        holders = {peer for peer, promise in ballot.promises.items() if promise.accepted or promise.sealed}
        live = self.live_voters(now)
        if len(live) < self._chain.majority:
            self._ballot = None  # others may still hear us, and would yield to this ballot for ever
        elif ballot.request and not holders <= {*live, *ballot.signatures}:
            self._ballot = None  # a payload may have gone with that voter; a quorum without it is free of it
        else:
            self._broadcast(ballot.request or Prepare(round=self._round, ballot=ballot.number), now)

    def _count(self, ballot: Ballot, sender: bytes, reply: Promise | Accepted, now: float) -> None:
        chain = self._chain
        if isinstance(reply, Promise) and not ballot.request:
            ballot.promises[sender] = reply
            if len(ballot.promises) >= chain.majority:
                commit = ballot.inherited() or self.proposal.commit(
                    self._sealed(ballot), self._spread_anchor(now), now
                )
                ballot.request = Accept(round=self._round, ballot=ballot.number, commit=commit)
                self._broadcast(ballot.request, now)
        elif isinstance(reply, Accepted) and ballot.request:
            commit = ballot.request.commit
            if is_signed(sender, chain.run.id, chain.vote(ballot.number, commit), reply.signature):
                ballot.signatures[sender] = reply.signature
            if len(ballot.signatures) >= chain.majority:
                signatures = tuple(ballot.signatures.items())
                self._output.certificate = Certificate(
                    commit=commit, ballot=ballot.number, signatures=signatures
                )
                # If our log cannot take the certificate, the round is left to a voter whose log can.
                self._ballot, self._quiet_until = None, now + STAND_BACK_SECONDS

    def _sealed(self, ballot: Ballot) -> Version | None:
        """The version that the new commit records as the last round's seal.

        If a promise shows a signed version, a seal of it may exist, so it has to be that one. If none does, no
        seal can exist, and the commit may itself seal the version that we know of.
        """
        version = self._version
        usable = version and (self._chain.seal or self._holds(version.patch))
        return ballot.sealed() or (version if usable else None)

    def _spread_anchor(self, now: float) -> Anchor | None:
        """An anchor enters a commit only when a majority has it already, so that no round waits for one."""
        held = self.proposal.held_anchor()
        if held is None:
            return None
        name = held.hash()
        others = sum(
            peer in self._beats and self._beats[peer][0].anchor == name for peer in self.live_voters(now)
        )
        return held if 1 + others >= self._chain.majority else None
