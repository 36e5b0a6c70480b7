"""A peer that can vote: the real Voter and Chain, with a model of what pulse_swarm.net does around them."""

from random import Random

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.forks import proves_fork
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.memory import Memory
from pulse_swarm.protocol.paxos import UncertainVotes, Votes
from pulse_swarm.protocol.presence import Presence
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.records import Anchor, Certificate, Seal, SignedAmendment
from pulse_swarm.protocol.round_deadline import HEARTBEAT_SECONDS
from pulse_swarm.protocol.slices import Pieces, Receipts
from pulse_swarm.protocol.spec import Ref
from pulse_swarm.protocol.voter import Beat, Output, Voter, VoterMessage
from scripts.experiments.simulator.keys import name
from scripts.experiments.simulator.oracle import Violation
from scripts.experiments.simulator.world import Peer, World

TICK_SECONDS = 0.5
SWEEP_SECONDS = 3.0  # far sooner than a real store drops what nothing pins, so that a missing pin shows


class Server(Peer):
    def __init__(self, world: World, identity: Identity) -> None:
        super().__init__(world, identity.id)
        self.identity = identity
        self.log: list[Certificate] = []
        self.seal: Seal | None = None
        self.votes: Votes | None = Votes()
        # A write that failed and yet landed was told to no one. It binds only if a restart reads it.
        self._landed = False
        self.log_damaged = False
        self.disk_full = False
        self.start()

    def start(self) -> None:
        self.chain = Chain(self.world.run)
        self._needed: dict[bytes, int] = {}  # payload ids that rebuild the run, with their rounds
        self._unsealed: dict[bytes, int] = {}  # and the contributions of rounds that have no seal
        self.round = 0
        for certificate in self.log:
            self._extend(certificate)
        self.chain.seal = self.chain.seal or self.seal
        self._votes = self.votes
        if self.votes and self._landed:
            self.world.oracle.stored(self.id, self.votes)
        if self._votes is None and not self.log_damaged and self.chain.voters == (self.id,):
            self._votes = Votes()
        self._renew_voter()
        self._doubts = UncertainVotes()
        self._fetching: set[bytes] = set()
        self._unpinned: set[bytes] = set()
        self._presence = Presence(sequence=0, role="bootstrap", state="ready")
        self._next_check_in = self._next_sweep = self.world.now
        self._woken = self._assembling = False
        self.later(TICK_SECONDS * self.world.random.random(), self._pulse)

    def _renew_voter(self) -> None:
        random = Random(self.world.random.getrandbits(32))
        self.voter = Voter(self.identity, self.chain, self._votes, self._holds, random, self.world.now)

    def _holds(self, ref: Ref) -> bool:
        return ref.id in self.store

    def _pulse(self) -> None:
        self.later(TICK_SECONDS, self._pulse)
        self._tick()
        if self.up:
            self._tend_store()
            self._check_in()

    def _wake(self) -> None:
        if not self._woken:
            self._woken = True
            self.later(0.05, self._tick)

    def _tick(self) -> None:
        self._woken = False
        self._carry_out(self.voter.tick(self.world.now))
        if self.up and not self._assembling and self.voter.should_assemble(self.world.now):
            self._assembling = True
            self.later(
                self.world.random.random() * self.world.weather.backlog,
                self._assemble,
                self.voter,
                self.round,
            )

    def _assemble(self, voter: Voter, round: int) -> None:
        """The digest follows from the pieces alone, as a real one does."""
        self._assembling = False
        if voter is not self.voter or round != self.round or self.chain.seal or self._write_fails():
            return
        book, base = voter.proposal.slices, self.chain.base
        pieces = book.pieces()
        digest = name("weights", base and base.digest, sorted((i, ref.id) for i, ref in pieces.items()))
        patch = Ref(id=name("patch", round, digest), size=1000 * len(pieces))
        self.store.add(patch.id)
        version = book.version(digest, patch, dict.fromkeys(pieces, (RateScale(), Memory())))
        self.world.oracle.assembled(version, pieces)
        voter.proposal.assembled = version
        self._wake()

    # Voting

    def _write_fails(self) -> bool:
        world = self.world
        return world.happens("failed write", 1 if self.disk_full else world.weather.failed_write)

    def _carry_out(self, output: Output) -> None:
        world = self.world
        if votes := output.votes:
            failed = self._write_fails()
            if not failed or world.happens("failed write that landed", 0.3):
                self.votes, self._landed = votes, failed
            if not failed:
                world.oracle.stored(self.id, votes)
            self._doubts.note(votes, stored=not failed)
            if failed:
                return self._renew_voter()
            self._votes = votes
            if self._crashes("crash between storing and sending", world.weather.ambush / 2):
                return
        for record in (output.seal, output.certificate):
            if record and self._add(record):
                if self._crashes("crash before announcing", world.weather.ambush):
                    return
                for peer in world.peers.values():
                    if peer is not self:
                        if world.meter:
                            world.meter(self, peer, record)
                        world.send(self, peer, peer.overhear, record)
        voted = False
        for id, message in output.sends:
            receiver = world.peers[id]
            assert isinstance(receiver, Server)
            if type(message) is not Beat:
                world.oracle.sent(self.id, message)
                voted = True
            if world.meter:
                world.meter(self, receiver, message)
            world.send(self, receiver, receiver.receive, message)
        odds = world.weather.ambush / 2 if voted else 0
        if not self._crashes("crash after voting", odds) and world.happens("cut off after voting", odds):
            world.isolate({self.id}, world.random.uniform(2, 9))

    def _crashes(self, event: str, probability: float) -> bool:
        if self.world.happens(event, probability):
            self.crash()
            self.world.after(self.world.random.choice((0.01, 0.5, 6)), self.restart)
        return not self.up

    def receive(self, sender: Peer, message: VoterMessage) -> None:
        if type(message) is Beat and message.round > self.round:
            self._pull(sender)
        self._carry_out(self.voter.receive(sender.id, message, self.world.now))

    def hear(self, sender: Peer, presence: Presence) -> None:
        if self.id in self.chain.voters:
            self.voter.proposal.hear(sender.id, presence, self.world.now)
        if presence.round > self.round:
            self._pull(sender)

    def hear_holder(self, sender: Peer, message: Receipts | Pieces) -> None:
        book = self.voter.proposal.slices
        if isinstance(message, Receipts):
            book.hear_receipts(sender.id, message, self.world.now)
        else:
            book.hear_pieces(sender.id, message, self.world.now)

    def amend(self, amendment: SignedAmendment) -> None:
        self.voter.proposal.propose(amendment)

    # The log

    def overhear(self, sender: Peer, record: Certificate | Seal) -> None:
        self._add(record)

    def _add(self, record: Certificate | Seal) -> bool:
        chain = self.chain
        if isinstance(record, Seal):
            if record.version.round != chain.round or chain.seal or self._write_fails():
                return False
            chain.check_seal(record)
            self.seal = chain.seal = record
            self.world.oracle.seal(record.version)
            return True
        round = record.commit.round
        if proves_fork(chain, record, self.log[round - 1].commit if round <= chain.round else None):
            raise Violation("false alarm", f"a certificate of round {round} is taken for a fork")
        if round != chain.round + 1 or self._write_fails():
            return False
        chain.check(record)
        self.world.logged(record)
        self.log.append(record)
        self.seal = None
        self._extend(record)
        return True

    def _extend(self, certificate: Certificate) -> None:
        commit = certificate.commit
        self.chain.extend(commit)
        self.round = commit.round
        if commit.sealed:
            self._needed[commit.sealed.patch.id] = commit.sealed.round
            self._unsealed = {}
        if (anchor := self.chain.anchor) and anchor.payload.id not in self._needed:
            self._needed = {id: round for id, round in self._needed.items() if round > anchor.round}
            self._needed[anchor.payload.id] = anchor.round
        if self.chain.fresh.round == commit.round:
            self._unsealed = {id: r for id, r in self._unsealed.items() if r > self.chain.fresh.after}
        self._unsealed |= {entry.payload.id: commit.round for entry in commit.entries if not entry.parts}

    def _pull(self, peer: Peer) -> None:
        world = self.world
        if world.reaches(self, peer) and world.reaches(peer, self):
            log = peer.log if isinstance(peer, Server) else world.oracle.log[: peer.round]
            for certificate in log[self.round :]:
                self._add(certificate)
            if isinstance(peer, Server) and peer.seal:
                self._add(peer.seal)

    def _check_in(self) -> None:
        world = self.world
        if world.now >= self._next_check_in:
            self._next_check_in = world.now + 2 * HEARTBEAT_SECONDS
            for id in self.chain.voters:
                voter = world.peers[id]
                assert isinstance(voter, Server)
                if voter is not self:
                    world.send(self, voter, voter.hear, self._presence)
                    if voter.round > self.round or (voter.seal and not self.seal):
                        self._pull(voter)
        self.hear(self, self._presence)

    # Payloads

    def _tend_store(self) -> None:
        world, chain, voter = self.world, self.chain, self.voter
        needed = self._needed.keys() | ({chain.seal.version.patch.id} if chain.seal else set())
        needed |= set() if chain.seal else self._unsealed.keys()
        needed |= (files := {ref.id for ref in chain.files})
        wanted: set[bytes] = set()
        if self.id in chain.voters:
            wanted = {ref.id for ref in voter.wanted()}
            if (due := chain.anchor_due) and self._needed.keys() <= self.store:
                payload = Ref(id=name("anchor", due.round, due.digest), size=due.patch.size)
                if not voter.proposal.held_anchor() and not self._write_fails():
                    self.store.add(payload.id)
                    voter.proposal.anchor = Anchor(round=due.round, digest=due.digest, payload=payload)
                wanted.add(payload.id)
        archivist = self.id in chain.voters or self.id in world.candidates
        for id in sorted((wanted | needed if archivist else wanted) - self.store - self._fetching):
            self._fetching.add(id)
            self.later(
                world.random.random() * (0.4 if id in wanted else world.weather.backlog), self._fetched, id
            )
        holds_up_to = None
        if archivist and not voter.disability:
            missing = (
                (self._needed | self._unsealed).get(id, 1 if id in files else self.round)
                for id in needed - self.store
            )
            holds_up_to = min(missing, default=self.round + 1) - 1
        if (holds_up_to, self.round) != (self._presence.holds_up_to, self._presence.round):
            self._presence = self._presence.model_copy(
                update={"holds_up_to": holds_up_to, "round": self.round}
            )
        if world.now >= self._next_sweep and not voter.disability:
            self._next_sweep = world.now + SWEEP_SECONDS
            unpinned = (
                self.store - needed - wanted - {ref.id for ref in self._doubts.payloads(self.round + 1)}
            )
            dropped, self._unpinned = unpinned & self._unpinned, unpinned
            self.store -= dropped
            world.events["pruned payload"] += len(dropped)
            world.oracle.check_kept(dropped)

    def _fetched(self, id: bytes) -> None:
        self._fetching.discard(id)
        world = self.world
        donors = (peer for peer in world.peers.values() if id in peer.store and peer.up)
        found = any(world.reaches(self, peer) and world.reaches(peer, self) for peer in donors)
        if found and not self._write_fails():
            self.store.add(id)
            self._wake()
