from collections import Counter
from random import Random

import pytest

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.holders import Candidate, appoint
from pulse_swarm.protocol.memory import STRIKE, Memory, Rewards, merged
from pulse_swarm.protocol.presence import Offer, Presence
from pulse_swarm.protocol.proposal import Proposal
from pulse_swarm.protocol.rate_scale import RateScale
from pulse_swarm.protocol.records import Admission, Seal
from pulse_swarm.protocol.slices import Pieces, Receipts, delivery_key
from tests.protocol.parts import amendment, digest, ids, invite, key, make_run, next_commit, ref, version


def appointed(count, round, before, candidates, restarted=()):
    holders, slices = appoint(count, round, before, restarted, candidates, digest(round))
    return version(round).model_copy(update={"holders": holders, "slices": slices})


def loads(table):
    return Counter(peer for index in range(len(table.slices)) for peer in table.holders_of(index))


@pytest.mark.parametrize("seed", range(8))
def test_as_trainers_come_and_go_each_slice_has_two_holders_and_few_move(seed):
    random, table, present = Random(seed), None, {}
    for round in range(1, 40):
        before = {*present}
        present |= {
            digest((round, n)): Candidate(40, random.random() < 0.5) for n in range(random.choice((0, 0, 5)))
        }
        present = {peer: each for peer, each in present.items() if random.random() > 0.02}
        old, table = table, appointed(40, round, table, present)
        assert all(len({*table.holders_of(i)}) == min(2, len(present)) for i in range(40))
        assert loads(table).keys() <= present.keys()
        assert max(loads(table).values(), default=0) <= 1 + 1.25 * 80 / max(1, len(present))
        for index, each in enumerate(table.slices):
            assert (each.since < round) == bool(
                old and {*old.holders_of(index)} == {*table.holders_of(index)}
            )
        assert before != {*present} or not old or table.slices == old.slices


def test_holders_are_reachable_have_room_and_have_not_just_failed_unless_there_is_no_other():
    hidden = dict.fromkeys(ids("abcd"), Candidate(2, False))
    reachable = dict.fromkeys(ids("efgh"), Candidate(2, True))
    assert {*appointed(2, 5, None, hidden | reachable).holders} == {*reachable}
    barred = dict.fromkeys(reachable, Candidate(2, True, barred_until=9))
    assert {*appointed(2, 5, None, hidden | barred).holders} == {*hidden}
    assert len(appointed(2, 5, None, barred).holders) == 2
    small = appointed(4, 5, None, {key("a").id: Candidate(1, True), key("b").id: Candidate(3, True)})
    assert sorted(loads(small).values()) == [1, 3] and all(each.holders for each in small.slices)


class Table:
    """A voter of a run with four trainers and six slices, whose holders have been appointed."""

    def __init__(self):
        self.chain, self.now = Chain(make_run(verifiers="V", exchange="dither", slack_seconds=1.0)), 1.0
        ticket = invite(self.chain.run).ticket
        admissions = tuple(Admission(peer=peer, ticket=ticket) for peer in ids("abcd"))
        self.chain.extend(
            next_commit(self.chain, admissions=admissions, amendment=amendment(self.chain.run, slices=6))
        )
        self.proposal = Proposal(self.chain, lambda _: True, self.now)
        self.book, self.up, self.offers = self.proposal.slices, {*"abcd"}, {}
        self.wait(0)
        self.table = self.seal()

    def wait(self, seconds):
        self.now += seconds
        for name in self.up:
            presence = Presence(
                sequence=0, role="trainer", state="ready", room=6, offer=self.offers.get(name)
            )
            self.proposal.hear(
                key(name).id, presence.model_copy(update={"round": self.chain.round}), self.now
            )
        self.proposal.observe(self.now)

    def seal(self):
        assert self.book.gathered_at
        sealed = self.book.version(
            digest("w"), ref("p"), dict.fromkeys(self.book.pieces(), (RateScale(), Memory()))
        )
        self.chain.seal = Seal(version=sealed, signatures=())
        return sealed

    def offer(self, name, to="abcd", parts=None):
        round = self.chain.round + 1
        self.offers[name] = Offer(round=round, payload=ref(name), full=True, parts=parts or digest(name))
        for holder in to:
            keys = (delivery_key(key(name).id, digest(name)),)
            self.book.hear_receipts(key(holder).id, Receipts(round=round, start=0, keys=keys), self.now)
        self.wait(0)

    def listed(self):
        return {entry.peer for entry in self.proposal.deadline.entries()}

    def commit(self):
        for name in self.up:
            self.offer(name)
        assert self.proposal.is_ready(self.now, False)
        self.chain.extend(self.proposal.commit(self.chain.seal.version, None, self.now))
        self.proposal.deadline.next_round(self.chain.contributors, self.now)
        self.wait(0)

    def report(self, name, kind="right"):
        pieces = tuple((index, kind and ref((kind, index))) for index in self.table.held_by(key(name).id))
        self.book.hear_pieces(key(name).id, Pieces(round=self.chain.round, pieces=pieces), self.now)
        self.wait(0)


def test_an_offer_is_listed_only_if_every_slice_can_get_its_part():
    table = Table()
    table.offer("a")
    table.offer("b", to="b")
    table.offer("c", to="abc")
    table.offer("d", to="", parts=digest("a"))  # a copy of another's offer
    assert table.listed() == {*ids("ac")} and not table.proposal.is_ready(table.now, False)
    table.wait(60)
    assert table.proposal.is_ready(table.now, False)


@pytest.mark.parametrize("fault", ["differs", "fails", "dies", "lags"])
def test_a_faulty_holders_slices_are_missed_and_go_to_others(fault):
    table = Table()
    table.commit()
    own = table.table.held_by(key("d").id)
    for name in "abc":
        table.report(name)
    assert not table.book.gathered_at
    if fault in ("differs", "fails"):
        table.report("d", "wrong" if fault == "differs" else None)
    else:
        table.up -= {"d"} if fault == "dies" else set()
        table.wait(12)
    sealed = table.seal()
    assert list(sealed.missed) == own and key("d").id not in sealed.holders
    assert [index for index, each in enumerate(sealed.slices) if each.since == 2] == own


def test_a_holder_speaks_only_for_its_own_slices_and_only_once():
    table = Table()
    table.commit()
    everything = Pieces(round=2, pieces=tuple((index, ref(("right", index))) for index in range(6)))
    for name in "aax":
        table.book.hear_pieces(key(name).id, everything, table.now)
    assert not table.book.pieces()
    table.report("a", "wrong")
    for name in "bcd":
        table.report(name)
    assert not table.seal().missed


def test_no_minority_of_slices_sets_what_is_remembered():
    def memory(spread, best, *strikes):
        rewards = best and Rewards(level=best, best=best, deviation=0.0)
        return Memory(
            spread=spread, rewards=rewards, strikes=b"".join(STRIKE.pack(*each) for each in strikes)
        )

    honest, rebel = b"h" * 16, b"r" * 16
    found = merged(
        [
            memory(10, 0.5, (rebel, 70, False)),
            memory(12, 0.5, (rebel, 60, False), (honest, 3, False)),
            memory(10**9, 1e9, (honest, 240, True)),
            memory(11, None, (rebel, 80, False)),
            memory(9, 0.5, (rebel, 90, False)),
        ]
    )
    assert found == memory(11, 0.5, (rebel, 70, False))
