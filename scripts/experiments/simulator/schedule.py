"""One seeded schedule: a swarm, a storm of faults, and then calm in which the run must move on."""

from collections import Counter
from random import Random
from typing import Any

from pulse_swarm.protocol.identity import Identity
from scripts.experiments.simulator.holder import Holder
from scripts.experiments.simulator.keys import found_run, issue_pass, name, signing
from scripts.experiments.simulator.oracle import Violation
from scripts.experiments.simulator.organiser import Organiser, rollback, task_change
from scripts.experiments.simulator.server import Server
from scripts.experiments.simulator.trainer import Follower, Lie, Trainer, Verifier, Work
from scripts.experiments.simulator.world import Weather, World

STORM_SECONDS = 20
RECOVERY_SECONDS = 120
PARAMETERS = 1000  # with payloads this large, an anchor falls due every few rounds
PAYLOAD_BYTES = 3000
LIES: tuple[Lie, ...] = ("withholds", "hurries", "equivocates")
HOLDERS_LIES: tuple[Lie, ...] = ("withholds", "equivocates", "bends its pieces", "takes no parts", "lags")
CHANGES = {
    "voters": "voter change",
    "verifiers": "verifier change",
    "revoke": "revocation",
    "rounds": "end of run",
    "rollback": "rollback",
    "task_change": "task change",
    "slices": "switch to slices",
}

# A batch of schedules proves nothing about a fault that never fired or a path that was never taken.
EXPECTED = (
    *(
        "lost message",
        "repeated message",
        "overtaken message",
        "cut message",
        "partition",
        "one-way partition",
    ),
    *("voter crash", "crash between storing and sending", "crash after voting", "crash before announcing"),
    *("cut off after voting", "failed write", "failed write that landed", "full disk", "voter gone for good"),
    *("lost votes", "lost log tail", "trainer crash", "clean leave", "withheld contribution"),
    *("false attestation", "voter change", "revocation", "end of run", "anchor", "pruned payload"),
    *("contested round", "1 voter", "3 voters", "5 voters"),
    *("dithered run", "verifier crash", "verifier gone for good", "verifier change"),
    *("rollback", "task change", "recovery", "lost outer state", "fresh start"),
    *("sliced run", "switch to slices", "false piece", "lost slice", "missed slice", "holder gone for good"),
)


class Schedule:
    def __init__(self, seed: int, key: type[Identity], sliced: bool) -> None:
        self._random = random = Random(seed)
        # Verifiers and accidents have a stream of their own, so that a seed without them keeps its schedule.
        self._chance = chance = Random(-seed - 1 << 20)
        self._owner = key(name("owner", seed))
        seats = random.choice((1, 3, 3, 3, 5))
        changing = random.random() < 0.25
        keys = [key(name("server", seed, index)) for index in range(seats + 2 * changing)]
        ids = [identity.id for identity in keys]
        self._voter_sets = [tuple(ids[:seats])]
        self._changes: dict[str, Any] = {}
        if changing:
            self._voter_sets.append(tuple(random.sample(ids, random.choice((1, 3, min(5, seats + 2))))))
            self._changes["voters"] = self._voter_sets[1]
        named = tuple(name("verifier", seed, index) for index in range(chance.choice((0, 0, 0, 0, 1, 3, 3))))
        self._sliced, slices = sliced, chance.choice((1, 2, 5)) if sliced else 0
        if named and sliced:
            self._changes["slices"], slices = slices, 0
        settings: dict[str, Any] = {
            "exchange": "dither" if named or sliced else "pulse",
            "slack_seconds": 1.0,
        }
        settings |= {"inner_steps": 2, "max_round_seconds": 40.0 if sliced else 3600.0}
        run = found_run(self._owner, self._voter_sets[0], PARAMETERS, named, slices, **settings)
        self.world = world = World(run, random)
        world.events["1 voter" if seats == 1 else f"{seats} voters"] += 1
        self._servers = [Server(world, identity) for identity in keys]
        self._trainers: list[Trainer] = []
        count = random.choice((1, 2, 3, 3, 4, 6) if sliced else (1, 2, 2, 3))
        uses = random.choice((0, 0, max(1, count - 1)))
        invite = key(name("invite", seed))
        for index in range(count):
            id = name("trainer", seed, index)
            work = Work(random.uniform(0.3, 1.0) * random.choice((1, 1, 1, 4)), PAYLOAD_BYTES)
            shown = issue_pass(run, self._owner, invite, uses, id)
            self._trainers.append((Holder if sliced else Trainer)(world, id, shown, work))
        if count > 1 and not uses and random.random() < 0.1:
            self._changes["revoke"] = self._trainers[0].id
        if random.random() < 0.1:
            self._changes["rounds"] = random.randint(1, 6)
        invite = key(name("the verifiers' invite", seed))
        self._verifiers = [
            Verifier(world, id, issue_pass(run, self._owner, invite, 0, id), Work(seconds, PAYLOAD_BYTES))
            for id, seconds in zip(named, (chance.uniform(0.1, 3) for _ in named), strict=True)
        ]
        if len(named) > 1 and chance.random() < 0.2 and not sliced:
            self._changes["verifiers"] = named[:1]
        if chance.random() < 0.2:
            self._changes["rollback"] = rollback("kept")
        if chance.random() < 0.15:
            self._changes["task_change"] = task_change(chance.randint(0, 8))
        self._organiser = Organiser(world, self._owner, self._servers)
        self._unreliable: set[bytes] = set()  # voters with a damaged disk, or gone for good
        self._lie = random.choice(LIES) if random.random() < 0.3 else None
        if len(named) > 1 and chance.random() < 0.6:
            self._lie = "equivocates"
        self._liar: Follower = (
            self._verifiers[0] if named and self._lie == "equivocates" else self._trainers[-1]
        )
        if sliced and chance.random() < 0.6:
            self._lie, self._liar = chance.choice(HOLDERS_LIES), self._trainers[-1]

    def play(self) -> Counter[str]:
        self._storm()
        self._calm()
        self._await_progress()
        oracle, events = self.world.oracle, self.world.events
        events["commit"], events["seal"] = len(oracle.log), len(oracle.sealed)
        events["anchor"] = sum(bool(certificate.commit.anchor) for certificate in oracle.log)
        events["fresh start"] = sum(certificate.commit.restart for certificate in oracle.log)
        stepped = [v for v in oracle.sealed.values() if oracle.log[v.round - 1].commit.entries]
        events["missed slice"] = sum(len(version.missed) for version in stepped)
        events["sealed piece"] = sum(len(version.slices) - len(version.missed) for version in stepped)
        events["sliced run"] = int(self._sliced)
        events["contested round"] = sum(certificate.ballot >= 16 for certificate in oracle.log)
        events["dithered run"] = int(bool(self._verifiers))
        for change, event in CHANGES.items():
            events[event] = int(change in self._changes)
        return events

    def _storm(self) -> None:
        world, random = self.world, self._random
        world.weather = Weather(
            loss=random.choice((0, 0.05, 0.25)),
            duplication=random.choice((0, 0.2)),
            delay=random.choice((0, 0.1, 0.4)),
            failed_write=random.choice((0, 0, 0.05)),
            backlog=random.choice((1, 3, 10)),
            ambush=random.choice((0, 0.1, 0.25)),
        )
        self._liar.lie = self._lie
        faults = (self._crash, self._crash, self._partition, self._partition, self._damage, self._damage)
        for _ in range(random.randint(1, 6)):
            fault = random.choice((*faults, self._fill_disk, self._stop_trainer, self._stop_trainer))
            world.after(random.uniform(0, STORM_SECONDS), fault)
        for _ in range(self._chance.randint(0, 2 * len(self._verifiers))):
            world.after(self._chance.uniform(0, STORM_SECONDS), self._stop_verifier)
        for _ in range(self._chance.randint(0, 3) if len(self._servers) == 1 else 0):
            world.after(self._chance.uniform(0, STORM_SECONDS), self._organiser.recover, self._servers[0])
        if self._changes:
            world.after(random.uniform(0, STORM_SECONDS * 0.7), self._organiser.amend, self._changes)
        world.run_for(
            STORM_SECONDS * (2 if self._sliced else 1)
        )  # since holders are given up only after a wait

    def _crash(self) -> None:
        everyone = self._random.random() < 0.15
        for server in self._servers if everyone else [self._random.choice(self._servers)]:
            self.world.events["voter crash"] += server.up
            server.crash()
            self.world.after(self._random.uniform(0, 10), server.restart)

    def _partition(self) -> None:
        random = self._random
        deaf, mute = random.choice(((True, True), (True, True), (True, False), (False, True)))
        self.world.events["partition" if deaf and mute else "one-way partition"] += 1
        group = {id for id in self.world.peers if random.random() < 0.4}
        self.world.isolate(group, random.uniform(2, 15), deaf, mute)

    def _fill_disk(self) -> None:
        server = self._random.choice(self._servers)
        server.disk_full = True
        self.world.events["full disk"] += 1
        self.world.after(self._random.uniform(2, 15), setattr, server, "disk_full", False)

    def _stop_trainer(self) -> None:
        trainer = self._random.choice(self._trainers)
        if trainer.up:
            clean = self._random.random() < 0.3
            self.world.events["clean leave" if clean else "trainer crash"] += 1
            trainer.leave() if clean else trainer.crash()
            self.world.after(self._random.uniform(1, 15), trainer.restart)

    def _stop_verifier(self) -> None:
        verifier = self._random.choice(self._verifiers)
        self.world.events["verifier crash"] += verifier.up
        verifier.crash()
        if self.world.happens("lost outer state", 0.5):
            verifier.lost = self.world.views[verifier.round].fresh
        self.world.after(self._random.uniform(1, 15), verifier.restart)

    def _can_spare(self, server: Server) -> bool:
        unreliable = self._unreliable | {server.id}
        return all(2 * len(unreliable.intersection(voters)) < len(voters) for voters in self._voter_sets)

    def _damage(self) -> None:
        """Only damage that a run is meant to outlive: to a minority, or one kind to a lone voter."""
        world, random = self.world, self._random
        # Votes of the open round are the ones whose loss can do harm.
        busy = [s for s in self._servers if s.votes and s.votes.accepted and s.votes.round > s.round]
        server = random.choice(busy or self._servers)
        lone = len(self._servers) == 1 and not self._unreliable
        if not lone and not self._can_spare(server):
            return
        self._unreliable.add(server.id)
        server.crash()
        world.after(random.uniform(0, 2), server.restart)
        votes, tail = random.choice(((True, False), (False, True), (True, not lone)))
        if votes:
            server.votes = None
            world.events["lost votes"] += 1
        copied = max(peer.round for peer in world.peers.values() if peer is not server)
        if tail and server.log and (not lone or copied >= len(server.log)):
            del server.log[-random.randint(1, 3) :]
            server.seal, server.log_damaged = None, True
            world.events["lost log tail"] += 1

    def _calm(self) -> None:
        world, random = self.world, self._random
        world.weather = Weather()
        world.cuts.clear()
        self._liar.lie = None
        for peer in (*self._servers, *self._trainers, *self._verifiers):
            peer.restart()
        for server in self._servers:
            server.disk_full = False
        # Whoever was proposing is the voter whose loss the others find hardest.
        gone = max(
            self._servers, key=lambda s: (s.votes.round, bool(s.votes.accepted)) if s.votes else (0, 0)
        )
        if random.random() < 0.5 and self._can_spare(gone):
            self._unreliable.add(gone.id)
            gone.crash()
            gone.restart = lambda: None  # type: ignore[method-assign]
            world.events["voter gone for good"] += 1
        if len(self._verifiers) > 1 and random.random() < 0.5:
            self._verifiers[-1].crash()
            self._verifiers[-1].restart = lambda: None  # type: ignore[method-assign]
            world.events["verifier gone for good"] += 1
        if (
            self._sliced
            and len(self._trainers) > 2
            and world.chain.uses.total() > 2
            and random.random() < 0.5
        ):
            self._trainers[1].crash()
            self._trainers[1].restart = lambda: None  # type: ignore[method-assign]
            world.events["holder gone for good"] += 1
        if self._lie == "withholds":
            self._trainers[-1].crash()  # its offer of the open round stands until it makes another
            self._trainers[-1].restart()

    def _await_progress(self) -> None:
        world, chain = self.world, self.world.chain
        calm_round = chain.round
        for _ in range(RECOVERY_SECONDS):
            world.run_for(1)
            sealed = max(world.oracle.sealed, default=0)
            # Voters that were told different things about the last round may never seal it.
            told_apart = self._lie == "equivocates" and not self._verifiers
            excused = chain.ended and not chain.slices and (not chain.attesters or told_apart)
            whole = sealed > calm_round and not world.oracle.sealed[sealed].missed
            moved = sealed == chain.round if chain.ended else whole and chain.contributors
            handed_over = chain.ended or not chain.handing_over
            healed = chain.ended or not any(
                server.up and server.id in chain.voters and server.voter.disability
                for server in self._servers
            )
            if (moved or excused) and not self._organiser.waiting and handed_over and healed:
                return
        raise Violation("no progress", f"at round {chain.round}, {RECOVERY_SECONDS} s after the last fault")


def play(seed: int, real_keys: bool = False, sliced: bool | None = None) -> Counter[str]:
    """Raises Violation, or returns how often each fault fired. By default one seed in three is a sliced run."""
    with signing(real_keys) as key:
        return Schedule(seed, key, seed % 3 == 2 if sliced is None else sliced).play()
