"""Which prompts a trainer draws: its own share of the task's, and mostly those that it can still learn from.

None of this is consensus. Each trainer decides from the log's contributors and from its own rewards.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import chain, islice
from typing import TypeVar

from pulse_swarm.rl.metrics.samples import ScoredGroup
from pulse_swarm.tasks.task import Example

Played = TypeVar("Played")

# A step samples at most this many times its prompts, in at most this many batches.
MOST_SAMPLED, MOST_BATCHES = 2, 3
# A prompt whose group has no signal sits out its next turn, then its next 3, and then 7 each time.
LONGEST_REST = 7
# A trainer keeps its share for this many passes over it, which lets it learn which prompts to rest. Then all are
# dealt again, so that a slow trainer's share is not neglected for good.
PASSES = 8
# Prompts passed over for each trainer in the swarm, after which a draw takes any. A tiny task can leave a share empty.
PATIENCE = 256
REMEMBERED = 1 << 18  # prompts

# A task has labels if its first `PROBE` prompts have a number of different answers in this range. With fewer,
# chance alone finds each answer. With more, one prompt says little about the next with the same answer.
PROBE, LABELS, PROMPTS_PER_LABEL = 2048, range(8, 257), 8
# A label is drawn in proportion to this power of its recent share of failures, and at least this often.
FOCUS, RAREST = 4, 0.05
RECENT = 0.6  # the weight of what was known of a label, against 1 for its newest group
# A group that all fails is worth less than one with a rare success, and less again for each such group in a row.
HOPE, FADING = 0.85, 0.98


def _hash(data: bytes) -> int:
    return int.from_bytes(blake2b(data, digest_size=8).digest())


def _key(example: Example) -> int:
    texts = "".join([example.answer, *(str(message.get("content")) for message in example.messages)])
    return _hash(texts.encode(errors="replace"))


@dataclass
class _Label:
    share: float  # of its source's prompts
    failures: float = 0.1  # both decay, and start as if a tenth of a group had failed
    groups: float = 0.1
    hopeless: int = 0  # groups in a row in which every sample failed

    @property
    def weight(self) -> float:
        return max(RAREST, (self.failures / self.groups) ** FOCUS)


def _labels_in(examples: Sequence[Example]) -> dict[str, dict[str, _Label]]:
    """By source and answer, for the sources that have labels."""
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for example in examples:
        answers[example.source][example.answer] += 1
    return {
        source: {answer: _Label(count / counts.total()) for answer, count in counts.items()}
        for source, counts in answers.items()
        if len(counts) in LABELS and counts.total() >= PROMPTS_PER_LABEL * len(counts)
    }


class PromptDeck:
    """Draws from `examples`, an endless stream in this trainer's own order. Without `choose`, it only deals."""

    def __init__(self, examples: Iterator[Example], seed: int, choose: bool = True) -> None:
        self._random, self.choose = random.Random(seed), choose
        first = list(islice(examples, PROBE))
        self._examples, self._labels = chain(first, examples), _labels_in(first)
        self._mine, self._rivals = 0, list[int]()
        self._deal, self._turns, self._share = 0, 0, set[int]()
        self._resting: dict[int, tuple[int, int]] = {}  # turns left to sit out, and how many it was given
        self._stands_for: dict[int, float] = {}  # of those drawn and not yet noted
        self._worst, self._best = math.inf, -math.inf  # of all rewards so far
        self._signal = 1.0  # the recent share of groups that have any

    def deal(self, peer: bytes, trainers: Collection[bytes]) -> None:
        """From now on, draw only the prompts that fall to `peer` among these trainers."""
        self._mine = _hash(peer) | 1
        self._rivals = [_hash(other) | 1 for other in trainers if other != peer]

    def _is_mine(self, key: int) -> bool:
        """Rendezvous hashing: a prompt goes to the highest bidder, so few change hands when trainers come and go."""
        ticket = (key + self._deal * 0x9E3779B97F4A7C15) % 2**64
        bid = ticket * self._mine % 2**64
        for rival in self._rivals:  # noqa: SIM110, since this runs for every prompt of the whole swarm
            if ticket * rival % 2**64 > bid:
                return False
        return True

    def draw(self, count: int) -> list[Example]:
        # Weights average 1 within a source, so that a mix keeps its proportions.
        weights: dict[tuple[str, str], float] = {}
        for source, labels in self._labels.items():
            mean = sum(label.share * label.weight for label in labels.values())
            weights |= {(source, answer): label.weight / mean for answer, label in labels.items()}
        most = max([1.0, *weights.values()])
        return [self._next(weights, most) for _ in range(count)]

    def _next(self, weights: dict[tuple[str, str], float], most: float) -> Example:
        for example in islice(self._examples, PATIENCE * (1 + len(self._rivals))):
            weight = weights.get((example.source, example.answer), 1.0)
            if self._random.random() * most >= weight or not self._is_mine(key := _key(example)):
                continue
            self._count_turn(key)
            left, rest = self._resting.get(key, (0, 0))
            if not left:
                self._stands_for[key] = (1 + rest) / weight
                return example
            self._resting[key] = left - 1, rest
        self._deal_again()
        return next(self._examples)

    def _count_turn(self, key: int) -> None:
        self._turns += 1
        if len(self._share) < REMEMBERED:
            self._share.add(key)
        if self._turns >= PASSES * len(self._share):
            self._deal_again()

    def _deal_again(self) -> None:
        self._deal, self._turns, self._share = self._deal + 1, 0, set()

    def fill(
        self,
        count: int,
        play: Callable[[list[Example]], Sequence[Played]],
        scored: Callable[[Played], ScoredGroup],
        given: int = 0,
    ) -> tuple[list[Played], list[ScoredGroup]]:
        """Draw prompts and `play` them, until `count` groups have signal or the step has sampled its most.

        The first call of `play` adds `given` groups that were sampled elsewhere. Returns the batch to learn from,
        which groups with no signal bring up to `count`, and every group that was played.
        """
        played = list(play(self.draw(count - given)))
        groups = self._note(list(map(scored, played)))
        # What was sampled elsewhere is not replaced here, since this trainer may be too slow to sample.
        room = (MOST_SAMPLED - 1) * (count - given) if self.choose else 0
        for _ in range(MOST_BATCHES - 1):
            missing = count - sum(group.has_signal for group in groups)
            if (wanted := min(room, int(missing / max(self._signal, 0.01)))) <= 0:
                break
            played += (more := play(self.draw(wanted)))
            groups += self._note(list(map(scored, more)))
            room -= wanted
        dull = [index for index, group in enumerate(groups) if not group.has_signal]
        replaced = dull[: len(groups) - count]
        return [each for index, each in enumerate(played) if index not in replaced], groups

    def _note(self, groups: list[ScoredGroup]) -> list[ScoredGroup]:
        """Learn from the groups' rewards. Returns them, each with the number of prompts that it stands for."""
        drawn, self._stands_for = self._stands_for, {}
        if not self.choose:
            return groups
        rewards = [sample.reward for group in groups for sample in group.samples]
        self._worst, self._best = min([self._worst, *rewards]), max([self._best, *rewards])
        for group in groups:
            self._signal += (group.has_signal - self._signal) / 16
            _, rest = self._resting.pop(key := _key(group.example), (0, 0))
            if not group.has_signal:
                self._resting[key] = (min(2 * rest + 1, LONGEST_REST),) * 2
            label = self._labels.get(group.example.source, {}).get(group.example.answer)
            if label and self._best > self._worst:
                failed = (self._best - group.reward) / (self._best - self._worst)
                label.hopeless = 0 if group.has_signal or not failed else label.hopeless + 1
                worth = failed if group.has_signal else failed * HOPE * FADING ** (label.hopeless - 1)
                label.failures, label.groups = RECENT * label.failures + worth, RECENT * label.groups + 1
        if len(self._resting) > REMEMBERED:
            self._resting = dict(islice(self._resting.items(), REMEMBERED // 2, None))
        return [replace(group, stands_for=drawn.get(_key(group.example), 1.0)) for group in groups]
