"""Particular interleavings among real voters. The simulator covers the general case."""

from random import Random

from pulse_swarm.protocol.paxos import Accept, Accepted, Prepare, Promise, Votes
from pulse_swarm.protocol.sealing import SealVote
from pulse_swarm.protocol.voter import Beat, Voter
from tests.protocol.parts import (
    admitting,
    amendment,
    ids,
    key,
    make_run,
    next_commit,
    ref,
    seal,
    trainer,
    version,
)


class Council:
    """Voters after round 2, to which trainer t contributed. Each has its own chain, disk and store."""

    def __init__(self, names="ABC"):
        self.run, self.now = make_run(names), 0.0
        self.names = {key(name).id: name for name in names}
        self.chains = {name: admitting(self.run, "tu") for name in names}
        self.stores = {name: set() for name in names}
        self.disks = {name: Votes() for name in names}
        self.voters, self.seals, self.commits = {}, [], []
        self.lost = lambda sender, receiver, message: False
        self.log_is_full = ""
        for name in names:
            self.chains[name].extend(next_commit(self.chains[name], "t"))
            self.restart(name)

    def restart(self, name):
        holds = self.stores[name].__contains__
        self.voters[name] = Voter(
            key(name), self.chains[name], self.disks[name], holds, Random(name), self.now
        )

    def tell(self, names, presence, holding=(), peer="t"):
        for name in names:
            self.voters[name].proposal.hear(key(peer).id, presence, self.now)
            self.stores[name].update(holding)

    def offer(self, names, payload="work"):
        self.tell(names, trainer(ref(payload), 3), [ref(payload)])

    def attest(self, names, claim):
        self.tell(names, trainer(version=claim), [claim.patch])

    def carry_out(self, name, output):
        self.disks[name] = output.votes or self.disks[name]
        if output.seal:
            self.chains[name].check_seal(output.seal)
            self.seals.append(output.seal.version)
        if output.certificate and name not in self.log_is_full:
            self.chains[name].check(output.certificate)
            self.commits.append(output.certificate.commit)
        for id, message in output.sends:
            receiver = self.names[id]
            if receiver in self.voters and not self.lost(name, receiver, message):
                self.carry_out(receiver, self.voters[receiver].receive(key(name).id, message, self.now))

    def wait(self, seconds):
        """The first commit that is decided within the time."""
        end = self.now + seconds
        while self.now < end and not self.commits:
            self.now += 0.25
            for name, voter in self.voters.items():
                self.carry_out(name, voter.tick(self.now))
        return self.commits[0] if self.commits else None


def payloads(commit):
    return [entry.payload for entry in commit.entries]


def test_nothing_is_decided_until_a_majority_holds_the_payloads():
    council = Council()
    council.offer("A")
    assert council.wait(30) is None
    assert ref("work") in council.voters["B"].wanted()
    council.stores["B"].add(ref("work"))
    assert payloads(council.wait(1)) == [ref("work")]


def test_a_proposer_that_dies_with_the_only_copy_stalls_no_one():
    council = Council()
    council.offer("A")
    council.wait(3)
    del council.voters["A"]
    council.offer("BC", "other work")
    assert payloads(council.wait(15)) == [ref("other work")]


def test_a_commit_that_may_be_decided_is_proposed_again():
    council = Council()
    council.lost = lambda sender, receiver, message: receiver == "C" or isinstance(message, Accepted)
    council.offer("AB")
    council.offer("C", "other work")
    council.stores["B"].add(ref("other work"))
    council.stores["C"].add(ref("work"))
    assert council.wait(3) is None
    del council.voters["A"]
    council.restart("B")
    council.lost = lambda *_: False
    assert payloads(council.wait(15)) == [ref("work")]


def test_a_proposer_that_goes_deaf_stalls_no_one():
    council = Council()
    council.wait(1)
    council.lost = lambda sender, receiver, message: receiver == "A"
    council.offer("ABC")
    assert council.wait(20)


def test_a_proposer_that_cannot_write_its_log_stalls_no_one():
    council = Council()
    council.log_is_full = "A"
    council.offer("ABC")
    assert council.wait(20)


def test_a_copied_offer_does_not_hide_its_maker():
    council = Council()
    for peer in "tu":
        council.tell("A", trainer(ref("work"), 3), peer=peer)
    council.wait(1)
    assert council.voters["A"].wanted() == {ref("work"): {*ids("tu")}}


def test_outsiders_get_no_answer():
    output = Council().voters["A"].receive(key("t").id, Prepare(round=3, ballot=8), 0)
    assert (output.votes, output.sends) == (None, [])


def test_a_voter_keeps_the_patch_that_it_signed_across_a_restart():
    council = Council()
    council.attest("A", version(2))
    council.wait(1)
    council.restart("A")
    assert version(2).patch in council.voters["A"].wanted()


def test_one_voter_passes_on_the_word_of_attesters_that_are_gone():
    council = Council()
    council.attest("A", version(2))
    council.wait(1)
    assert not council.seals
    council.stores["B"].update(council.voters["B"].wanted())
    council.wait(1)
    assert set(council.seals) == {version(2)}


def test_a_two_faced_attester_cannot_split_a_seal():
    council = Council()
    real, other = version(2), version(2, name="other")
    council.attest("A", other)
    council.attest("BC", real)
    council.wait(1)
    assert set(council.seals) == {real}
    for store in council.stores.values():
        store.update([real.patch, other.patch])
    council.offer("ABC")
    assert council.wait(10).sealed == real


def test_a_two_faced_attester_and_a_dead_voter_stall_no_round():
    council = Council()
    del council.voters["C"]
    council.attest("A", version(2, name="other"))
    council.attest("B", version(2))
    council.wait(3)
    council.stores["B"].add(version(2, name="other").patch)
    council.offer("AB")
    assert payloads(council.wait(10)) == [ref("work")]
    assert not council.seals


def test_a_promise_does_not_leave_the_last_version_unsealed():
    council = Council()
    del council.voters["A"]
    for name in "BC":
        council.carry_out(name, council.voters[name].receive(key("A").id, Prepare(round=3, ballot=8), 0))
    council.tell("BC", trainer(version=version(2), state="leaving"), [version(2).patch])
    assert council.wait(15).sealed == version(2)


def test_a_lone_voter_with_fresh_votes_honours_the_seal_in_its_log():
    council = Council("A")
    council.chains["A"].seal = seal(council.chains["A"], version(2), "A")
    council.stores["A"].add(version(2).patch)
    council.offer("A")
    assert council.wait(10).sealed == version(2)


def test_new_voters_accept_nothing_until_they_hold_the_history():
    council = Council()
    for chain in council.chains.values():
        chain.extend(next_commit(chain, "t", amendment=amendment(council.run, voters=ids("CBA"))))
    council.tell("ABC", trainer(ref("work"), 4), [ref("work")])
    council.tell("A", trainer(state="starting", holds_up_to=3), peer="A")
    council.tell("B", trainer(state="starting", holds_up_to=2), peer="B")
    assert council.wait(20) is None
    council.tell("B", trainer(state="starting", holds_up_to=3), peer="B")
    assert council.wait(5)


def test_a_voter_without_its_votes_sits_out_two_rounds_past_fresh_word_from_the_others():
    council = Council()
    council.disks["C"] = None
    council.restart("C")
    voter, chain = council.voters["C"], council.chains["C"]
    for name in "AB":  # sent before the loss, so they do not echo this life
        voter.receive(key(name).id, Beat(round=0, life=1, echo=1, able=True, anchor=None), 0)
    for name in "ABC":
        for _ in range(2):
            council.chains[name].extend(next_commit(council.chains[name], "t"))
    spoken = []
    council.lost = lambda sender, receiver, message: sender == "C" and spoken.append(message)
    for _ in range(2):
        council.wait(3)
        council.carry_out(
            "C", voter.receive(key("A").id, Prepare(round=chain.round + 1, ballot=8), council.now)
        )
        assert voter.disability
        chain.extend(next_commit(chain, "t"))
    assert not any(isinstance(message, Promise | Accepted | Accept | SealVote) for message in spoken)
    council.wait(1)
    assert voter.disability is None
    assert council.disks["C"] == Votes(round=7)


def test_a_voter_whose_log_ends_before_its_votes_sits_out():
    council = Council()
    council.disks["A"] = Votes(round=4, promised=8)
    council.restart("A")
    voter = council.voters["A"]
    assert voter.receive(key("B").id, Prepare(round=3, ballot=17), 0).sends == []
    council.chains["A"].extend(next_commit(council.chains["A"], "t"))
    assert voter.receive(key("B").id, Prepare(round=4, ballot=17), 0).votes == Votes(round=4, promised=17)
