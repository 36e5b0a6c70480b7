from collections import Counter
from random import Random
from unittest import mock

import pytest

from pulse_swarm.protocol.paxos import UncertainVotes
from scripts.experiments.simulator import crowd
from scripts.experiments.simulator.keys import found_run, issue_pass, name, signing
from scripts.experiments.simulator.oracle import Violation
from scripts.experiments.simulator.planted import BUGS
from scripts.experiments.simulator.schedule import EXPECTED, play
from scripts.experiments.simulator.server import Server
from scripts.experiments.simulator.trainer import Trainer, Work
from scripts.experiments.simulator.world import World


def test_schedules_keep_the_invariants_and_every_fault_fires():
    events = sum((play(seed, real_keys=seed % 100 == 0) for seed in range(250)), Counter())
    assert [event for event in EXPECTED if not events[event]] == []


class Unlucky(Server):
    """It witnesses and signs a version in one write, which lands but is said to fail. Then it is cut off."""

    def hear(self, sender, presence):
        if presence.version:
            self.store.add(presence.version.patch.id)
        super().hear(sender, presence)

    def _carry_out(self, output):
        if output.votes and output.votes.sealed and not self.world.cuts:
            self.world.isolate({self.id}, 100)
            with mock.patch.object(self.world, "happens", return_value=True):
                return super()._carry_out(output)
        super()._carry_out(output)


def test_a_failed_write_that_landed_keeps_its_payloads(monkeypatch):
    def sealed_after_a_restart():
        with signing(real=False) as key:
            owner, voter = key(name("owner")), key(name("voter"))
            world = World(found_run(owner, (voter.id,), 10**6, inner_steps=2), Random(0))
            server = Unlucky(world, voter)
            Trainer(world, name("t"), issue_pass(world.run, owner, owner, 0, name("t")), Work(0.5, 1000))
            world.run_for(40)
            assert not world.oracle.sealed
            server.crash(), server.restart()
            world.run_for(5)
        return list(world.oracle.sealed)

    assert sealed_after_a_restart() == [1]
    monkeypatch.setattr(UncertainVotes, "payloads", lambda *_: set())
    with pytest.raises(Violation, match="lost commit"):
        sealed_after_a_restart()


def test_a_seed_fixes_a_schedule():
    assert play(7) == play(7) != play(8)


@pytest.mark.parametrize("bug", BUGS.values(), ids=BUGS)
def test_a_planted_bug_is_caught(bug):
    caught = bug.catch(range(1000))
    assert caught and caught[1].kind in bug.symptoms
    play(caught[0])  # the same seed passes without the bug


@pytest.mark.parametrize(("step_seconds", "steps"), [(1.0, 20), (10.0, 1)])
def test_a_trainer_ten_times_slower_still_contributes(step_seconds, steps):
    """With the shorter step it sends part of every round. The longer one outlasts a round, and comes late."""
    with signing(real=False) as key:
        owner, voter = key(name("owner")), key(name("voter"))
        world = World(found_run(owner, (voter.id,), 10**6, inner_steps=steps, slack_seconds=1.0), Random(0))
        Server(world, voter)
        for id, seconds in ((name("fast"), step_seconds / 10), (name("slow"), step_seconds)):
            Trainer(world, id, issue_pass(world.run, owner, owner, 0, id), Work(seconds, 1000))
        world.run_for(200)
    rounds = [{entry.peer for entry in certificate.commit.entries} for certificate in world.oracle.log]
    slow = sum(name("slow") in peers for peers in rounds)
    assert all(name("fast") in peers for peers in rounds)
    assert len(rounds) > 2 * 200 / (steps * step_seconds)  # twice as many as at the slow trainer's pace
    assert slow >= 0.8 * min(len(rounds), 200 / step_seconds)


def test_traffic_is_counted_at_the_real_periods():
    report = crowd.measure(peers=23, trainers=10, rounds=1)
    costs = {cost.role: cost for cost in report.costs}
    assert report.entries == 10
    # A request and a reply to each of three voters every 4 s, then a certificate and a seal.
    assert costs["inference"].messages == pytest.approx(2 * 3 * report.round_seconds / 4 + 2, rel=0.1)
    assert costs["trainer"].messages == pytest.approx(2 * 3 * report.round_seconds / 2 + 2 + 10, rel=0.1)
    assert costs["trainer"].bytes > costs["inference"].bytes > report.certificate_bytes
