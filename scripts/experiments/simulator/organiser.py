"""A modelled owner, who rolls a run back, changes its task, and recovers a lone voter that is lost."""

from typing import Any

from pulse_swarm.protocol.forks import decide_alone
from pulse_swarm.protocol.identity import Identity
from pulse_swarm.protocol.paxos import Votes
from pulse_swarm.protocol.records import Amendment, Rollback, SignedAmendment, TaskChange
from pulse_swarm.protocol.spec import Ref, Reward, TaskSpec
from scripts.experiments.simulator.keys import name
from scripts.experiments.simulator.server import Server
from scripts.experiments.simulator.world import Peer, World


def rollback(label: str) -> Rollback:
    return Rollback(round=0, digest=name(label), patch=Ref(id=name(label, "patch"), size=1000))


def task_change(start: int) -> TaskChange:
    examples = Ref(id=name("examples"), size=1000)
    task = TaskSpec(examples=examples, rewards=(Reward(name="exact"),), max_new_tokens=8)
    return TaskChange(start=start, name="harder", task=task, group_size=3)


class Organiser(Peer):
    """It serves an amendment's payloads until a commit carries it, and no longer."""

    def __init__(self, world: World, key: Identity, servers: list[Server]) -> None:
        super().__init__(world, key.id)
        self._key, self._servers = key, servers
        self.waiting = False

    def overhear(self, sender: Peer, record: object) -> None:
        pass

    def _signed(self, changes: dict[str, Any]) -> SignedAmendment:
        body = Amendment(number=self.world.chain.amendments + 1, **changes)
        return SignedAmendment.by(self._key, self.world.run.id, body)

    def amend(self, changes: dict[str, Any], sent: tuple[SignedAmendment, ...] = ()) -> None:
        world, amendment = self.world, self._signed(changes)
        world.candidates = amendment.body.voters or ()
        self.waiting = not any(certificate.commit.amendment in sent for certificate in world.oracle.log)
        self.store.clear()
        if self.waiting:
            self.store.update(ref.id for ref in amendment.body.payloads())
            for server in self._servers:
                if server.up and not world.happens("lost message", world.weather.loss):
                    server.amend(amendment)
            world.after(2, self.amend, changes, (*sent, amendment))

    def recover(self, server: Server) -> None:
        """The lone voter loses its votes and payloads, and gets back a log that a member has too."""
        world = self.world
        copied = max(peer.round for peer in world.peers.values() if peer is not server)
        if not server.up or server.disk_full or not 0 < copied == server.round == len(world.oracle.log):
            return
        if server.round in world.oracle.sealed and not server.chain.seal:
            return  # the seal too comes back from a member
        server.crash()
        back = rollback(f"recovered at {server.round}")
        server.store.intersection_update(ref.id for ref in server.chain.files)
        server.store.add(back.patch.id)
        certificate = decide_alone(server.identity, server.chain, self._signed({"rollback": back}))
        server.chain.check(certificate)
        world.logged(certificate)
        server.log.append(certificate)
        server.seal, server.votes = None, Votes(round=certificate.commit.round + 1)
        world.events["recovery"] += 1
        world.after(world.random.uniform(0, 5), server.restart)
