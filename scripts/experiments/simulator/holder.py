"""A modelled trainer that also holds slices: it fetches parts, reports them, and names a piece for each slice."""

from pulse_swarm.protocol.records import Version
from pulse_swarm.protocol.slices import Pieces, Receipts, delivery_key
from pulse_swarm.protocol.spec import MAX_SLICES, Ref
from scripts.experiments.simulator.keys import name
from scripts.experiments.simulator.server import Server
from scripts.experiments.simulator.trainer import Trainer

TICK_SECONDS = 0.5
PATIENCE_SECONDS = 5.0  # for a listed part


class Holder(Trainer):
    def start(self) -> None:
        self.parts: set[tuple[bytes, int]] = set()
        self._states: dict[int, tuple[int, int]] = {}  # by slice: since when, and the last round stepped
        self._receipts: list[bytes] = []
        self._pieces, self._seen = Pieces(round=0, pieces=()), (0, 0.0)
        super().start()
        self.presence = self.presence.model_copy(update={"room": MAX_SLICES})
        self.later(TICK_SECONDS * self.world.random.random(), self._tick)

    def _others(self) -> list["Holder"]:
        world = self.world
        peers = (peer for peer in world.peers.values() if isinstance(peer, Holder) and peer.up)
        return [
            peer
            for peer in peers
            if peer is self or (world.reaches(self, peer) and world.reaches(peer, self))
        ]

    def _supplies(self, key: bytes, index: int) -> bool:
        offer = self.presence.offer
        own = offer and offer.parts and self.lie != "withholds" and delivery_key(self.id, offer.parts) == key
        return bool(own) or (key, index) in self.parts

    def _tick(self) -> None:
        self.later(TICK_SECONDS, self._tick)
        if self._seen[0] != self.round:
            self._seen, self._receipts = (self.round, self.world.now), []
        if not self.world.views[self.round].slices:
            return
        if not self._awaits_seal:
            if table := self.world.oracle.sealed.get(self.round):
                self._take_parts(table)
        elif (table := self.world.oracle.sealed.get(self.round - 1)) and table.held_by(self.id):
            self._step_slices(table)

    def _voters(self) -> list[Server]:
        voters = (self.world.peers[id] for id in self.world.oracle.voters[self.round])
        return [voter for voter in voters if isinstance(voter, Server)]

    def _take_parts(self, table: Version) -> None:
        slices = table.held_by(self.id)
        for trainer in self._others() if slices and self.lie != "takes no parts" else ():
            offer = trainer.presence.offer
            if offer and offer.parts and offer.round == self.round + 1:
                key = delivery_key(trainer.id, offer.parts)
                if key not in self._receipts and trainer._supplies(key, slices[0]):
                    self.parts.update((key, index) for index in slices)
                    self._receipts.append(key)
        message = Receipts(round=self.round + 1, start=0, keys=tuple(self._receipts))
        for voter in self._voters() if self._receipts else ():
            self.world.send(self, voter, voter.hear_holder, message)

    def _step_slices(self, table: Version) -> None:
        world, round = self.world, self.round
        keys = [delivery_key(e.peer, e.parts or b"") for e in world.oracle.log[round - 1].commit.entries]
        if not keys or (self.lie == "lags" and world.now < self._seen[1] + 30):
            return
        if self._pieces.round != round:
            slices, others = table.held_by(self.id), self._others()
            wanted = {(key, index) for key in keys for index in slices}
            self.parts |= {part for part in wanted if any(other._supplies(*part) for other in others)}
            if wanted - self.parts and world.now < self._seen[1] + PATIENCE_SECONDS:
                return
            self._pieces = Pieces(round=round, pieces=tuple((i, self._piece(table, i, keys)) for i in slices))
        for seat, voter in enumerate(self._voters()):
            bends = self.lie == "bends its pieces" or (self.lie == "equivocates" and seat % 2)
            pieces = tuple(
                (index, Ref(id=name("bent", ref.id), size=ref.size) if ref and bends else ref)
                for index, ref in self._pieces.pieces
            )
            for index, ref in pieces:
                world.oracle.claims[round, index][self.id].add(ref)
                self.store.update([ref.id] if ref else [])
            world.events["false piece"] += bends
            world.send(self, voter, voter.hear_holder, Pieces(round=round, pieces=pieces))

    def _piece(self, table: Version, index: int, keys: list[bytes]) -> Ref | None:
        """It depends on every round that went into the slice's state, so holders that are out of step differ."""
        since, log = table.slices[index].since, self.world.oracle.log
        stepped = [r for r in range(since + 1, self.round) if log[r - 1].commit.entries]
        if stepped and self._states.get(index) != (since, stepped[-1]):
            self.world.events["lost slice"] += 1
            return None
        if any((key, index) not in self.parts for key in keys):
            return None
        self._states[index] = since, self.round
        return Ref(id=name("piece", self.round, index, since), size=1000)
