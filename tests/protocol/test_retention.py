from itertools import pairwise

import pytest

from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.forks import proves_fork
from pulse_swarm.protocol.records import Rollback, TaskChange
from pulse_swarm.protocol.reports import Score
from pulse_swarm.protocol.retention import (
    BestScore,
    Keeping,
    Kept,
    KeptVersion,
    SignedKeeping,
    by_priority,
    may_score,
    within,
)
from tests.protocol.parts import amendment, certify, digest, invite, key, make_run, next_commit, ref


def scored(name, round, accuracy):
    return BestScore(peer=key(name).id, score=Score(round=round, digest=digest(round), accuracy=accuracy))


def amend(chain, **changes):
    chain.extend(next_commit(chain, amendment=amendment(chain.run, chain.amendments + 1, **changes)))


def test_the_series_only_thins_and_leaves_no_gap_longer_than_its_age():
    kept = Kept(signed=SignedKeeping.by(key("owner"), digest("run"), Keeping()))

    def series(edge):
        return [round for round in range(1, edge) if kept.reason(round, edge)]

    assert series(50) == [16, 24, 32, 36, 40, 44, 48]
    for edge in range(5, 270):
        assert set(series(edge + 1)) <= {*series(edge), edge}
        assert all(b - a <= max(4, (edge - a) / 1.5) for a, b in pairwise([0, *series(edge), edge]))
    assert len(series(100_000)) <= 30


def test_a_budget_spreads_what_it_leaves_and_never_costs_the_best_or_a_pin():
    run = make_run()
    rules = SignedKeeping.by(key("owner"), run.id, Keeping(number=1, every=10, pinned=(7,)))
    kept = Kept().with_rules(rules, Chain(run)).with_scores([scored("s", 33, 0.9)], Chain(run))
    versions = [
        KeptVersion(round=round, digest=digest(round), reason=reason, patch=ref(round, 100))
        for round in range(1, 90)
        if (reason := kept.reason(round, 90))
    ]

    def left(budget):
        return sorted(version.round for version in within(by_priority(versions, 10), budget))

    assert left(0) == left(299) == [7, 33]
    assert left(600) == [7, 20, 33, 40, 60, 80]
    assert left(10**6) == [version.round for version in versions]


def test_only_the_owners_newer_rules_are_taken():
    chain = Chain(make_run())
    first, second, forged = (
        SignedKeeping.by(key(by), chain.run.id, Keeping(number=number, every=number))
        for by, number in (("owner", 1), ("owner", 2), ("A", 3))
    )
    kept = Kept()
    for rules in (first, second, first, forged, forged.model_copy(update={"signer": key("owner").id})):
        kept = kept.with_rules(rules, chain)
    assert kept.rules.every == 2


def test_the_best_is_the_earliest_top_score_on_the_newest_task_by_a_peer_in_good_standing():
    chain = Chain(make_run())
    kept = Kept().with_scores([scored("s", 2, 0.5), scored("s", 4, 0.8), scored("s", 6, 0.8)], chain)
    assert kept.best.round == 4
    kept = kept.with_scores([scored("liar", 5, 1.0)], chain)
    assert kept.best.round == 5
    amend(chain, revoke=key("liar").id, task_change=TaskChange(start=8, name="harder"))
    assert kept.with_scores([], chain).best.round == 4
    kept = kept.with_scores([scored("s", 9, 0.1)], chain)
    assert [best.score.round for best in kept.scores] == [9, 4]


def test_only_a_peer_that_is_trusted_to_train_may_score():
    closed, peer = Chain(make_run()), key("s").id
    passes = {g: invite(closed.run, g).pass_for(closed.run.id, peer) for g in ("trainer", "inference")}
    assert [may_score(closed, peer, shown) for shown in (*passes.values(), None)] == [True, False, False]
    anyone = Chain(make_run(verifiers="W", open=True))
    assert not may_score(anyone, peer, None) and may_score(anyone, key("W").id, None)


def test_task_changes_hold_from_their_rounds_and_leave_the_rest_alone():
    chain = Chain(make_run(group_size=8))
    amend(chain, task_change=TaskChange(start=9, name="harder", group_size=3))
    amend(chain, task_change=TaskChange(start=1, prompts_per_step=2))
    seen = [chain.spec_at(round).settings for round in (2, 3, 8, 9)]
    assert [(s.task, s.prompts_per_step, s.group_size) for s in seen] == [
        ("smaller-number", 8, 8),
        ("smaller-number", 2, 8),
        ("smaller-number", 2, 8),
        ("harder", 2, 3),
    ]


@pytest.mark.parametrize(
    "change",
    [{"rollback": Rollback(round=0, digest=digest(0), patch=ref(0))}, {"task_change": TaskChange(start=1)}],
)
def test_a_run_of_the_first_codec_takes_either_amendment(change):
    chain = Chain(make_run(codec=1))
    certificate = certify(chain, next_commit(chain, amendment=amendment(chain.run, **change)))
    chain.check(certificate)
    chain.extend(certificate.commit)
    assert chain.rolled_back == 1 or [change.start for change in chain.task_changes] == [2]


def test_only_a_majoritys_other_commit_proves_a_fork():
    ours, theirs = Chain(make_run()), Chain(make_run())
    first, other = next_commit(ours, "a"), next_commit(theirs, "b")
    assert not proves_fork(ours, certify(theirs, other), None)
    ours.extend(first)
    assert proves_fork(ours, certify(theirs, other), first)
    assert not proves_fork(ours, certify(theirs, other, "A"), first)
    assert not proves_fork(ours, certify(theirs, first, "BC", 16), first)
    theirs.extend(other)
    assert proves_fork(ours, certify(theirs, next_commit(theirs)), None)
    assert not proves_fork(ours, certify(theirs, next_commit(theirs), "ab"), None)
