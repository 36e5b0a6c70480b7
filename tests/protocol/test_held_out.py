import random
from collections import Counter

import pytest

from pulse_swarm.protocol.held_out import share_of, tally
from pulse_swarm.protocol.reports import FULL_MARK, HeldOutMarks
from tests.protocol.parts import digest, ids


def reports(scorers, truth, liars=()):
    def of(peer):
        share = share_of(peer, scorers, len(truth))
        marks = bytes(FULL_MARK if peer in liars else FULL_MARK * truth[number] for number in share)
        return HeldOutMarks(
            round=1,
            digest=digest("w"),
            prompts=len(truth),
            marks=marks,
            sources=("",),
            places=bytes(len(share)),
        )

    return {peer: of(peer) for peer in scorers}


@pytest.mark.parametrize("count", [1, 2, 3, 7, 26])
@pytest.mark.parametrize("prompts", [5, 128])
def test_each_prompt_falls_to_three_scorers_or_to_all(count, prompts):
    scorers = ids("abcdefghijklmnopqrstuvwxyz"[:count])
    shares = [share_of(peer, scorers, prompts) for peer in scorers]
    assert all(len(set(share)) == len(share) for share in shares)
    assert Counter(number for share in shares for number in share) == dict.fromkeys(
        range(prompts), min(3, count)
    )


@pytest.mark.parametrize("seed", range(20))
def test_one_liar_changes_nothing(seed):
    rng = random.Random(seed)
    scorers, truth = ids("abcdefghij"[: rng.randint(3, 10)]), [rng.random() < 0.3 for _ in range(100)]
    score = tally(reports(scorers, truth, [rng.choice(scorers)]), scorers, 2)
    assert score.accuracy == pytest.approx(sum(truth) / 100)


def test_two_who_differ_settle_nothing_and_nor_does_one_of_several():
    scorers, truth = ids("ab"), [number < 30 for number in range(100)]
    assert tally(reports(scorers, truth), scorers, 2).accuracy == pytest.approx(0.3)
    told = reports(scorers, truth, scorers[:1])
    assert tally(told, scorers, 2) is None
    assert tally({scorers[0]: told[scorers[0]]}, scorers, 2) is None
