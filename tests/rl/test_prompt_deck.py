import random
from collections import Counter
from itertools import combinations

import pytest

from pulse_swarm.rl.metrics.samples import ScoredCompletion, ScoredGroup, mean_reward
from pulse_swarm.rl.prompt_deck import PromptDeck
from pulse_swarm.tasks.task import Example

PEERS = [bytes([n]) * 32 for n in range(8)]


def deck(count, seed=0, labels=None, choose=True, source=lambda n: ""):
    examples = [
        Example([{"role": "user", "content": str(n)}], str(n % labels if labels else n), source=source(n))
        for n in range(count)
    ]

    def stream(rng):
        while True:
            yield from rng.sample(examples, count)

    return PromptDeck(stream(random.Random(seed)), seed, choose)


def number(example):
    return int(example.messages[0]["content"])


def steps(cards, count, right, prompts=4):
    """Each step's batch and groups, where `right` gives how many of a prompt's four samples are."""

    def play(examples):
        rewards = [[float(i < right(number(each))) for i in range(4)] for each in examples]
        return [
            ScoredGroup(each, [ScoredCompletion("", 1, False, reward, {}) for reward in own])
            for each, own in zip(examples, rewards, strict=True)
        ]

    return [cards.fill(prompts, play, lambda group: group) for _ in range(count)]


def drawn(taken):
    return [group for _, groups in taken for group in groups]


def test_trainers_draw_different_prompts_and_few_change_hands_when_one_leaves():
    def shares(peers):
        decks = [deck(4000, seed) for seed in range(len(peers))]
        for each, peer in zip(decks, peers, strict=True):
            each.deal(peer, peers)
        return [{*map(number, each.draw(1200))} for each in decks]

    eight, seven = shares(PEERS), shares(PEERS[:7])
    assert all(not one & other for one, other in combinations(eight, 2))
    assert set().union(*eight) == set(range(4000)) and min(map(len, eight)) > 420
    assert all(before <= after for before, after in zip(eight, seven, strict=False))


@pytest.mark.parametrize("count", [3, 200])
def test_no_prompt_is_left_for_good_to_a_trainer_that_is_idle(count):
    (cards := deck(count)).deal(PEERS[0], PEERS)
    assert {*map(number, cards.draw(14_000))} == set(range(count))


def test_prompts_that_are_always_or_never_solved_rest_and_come_back():
    groups = drawn(steps(deck(300), 1500, lambda n: (0, 2, 4)[n % 3]))[-3000:]
    times = Counter(number(group.example) for group in groups)
    never, mixed, always = (sum(times[n] for n in range(kind, 300, 3)) for kind in range(3))
    assert len(times) == 300 and 6 < mixed / never < 10 and 6 < mixed / always < 10


def test_the_reported_reward_is_that_of_an_even_draw():
    for cards in deck(320), deck(320, labels=16):
        groups = drawn(steps(cards, 2000, lambda n: 1 if n % 16 < 4 else 4))
        assert mean_reward(groups) == pytest.approx(0.25 * 0.25 + 0.75, abs=0.04)
        assert sum(group.reward for group in groups) / len(groups) < 0.6


def test_labels_that_the_model_gets_wrong_are_drawn_more_but_a_mix_keeps_its_shares():
    cards = deck(40_000, labels=16, source=lambda n: "a" if n < 20_000 else "b")
    groups = drawn(steps(cards, 700, lambda n: 1 if n < 20_000 and n % 16 == 0 else 3))[-2000:]
    first = Counter(group.example.answer for group in groups if group.example.source == "a")
    assert first["0"] > 4 * first["1"] > 0 and first.total() == pytest.approx(1000, abs=80)


@pytest.mark.parametrize(("choose", "most"), [(True, 16), (False, 8)])
def test_groups_with_no_signal_are_replaced_within_a_bound(choose, most):
    taken = steps(deck(10_000, choose=choose), 50, lambda n: 0 if n % 4 == 0 else 2, prompts=8)
    assert all(len(batch) >= 8 and len(groups) <= most for batch, groups in taken)
    useful = sum(group.has_signal for batch, _ in taken for group in batch) / 50
    assert useful == pytest.approx(8 if choose else 6, abs=0.5)
    for batch, groups in steps(deck(100, choose=choose), 5, lambda n: 4, prompts=8):
        assert (len(batch), len(groups)) == (8, most)
