import io

import numpy as np
import pytest
import torch

from pulse_swarm import sync
from pulse_swarm.loco import Replica
from pulse_swarm.loco.pieces import BadPiece, assemble, check_piece, verdicts
from pulse_swarm.loco.slices import BF16, SliceState, Slicing
from pulse_swarm.protocol.memory import Memory, merged
from pulse_swarm.protocol.rate_scale import RateScale, median_scale
from pulse_swarm.sync.codec import encode_block
from tests.loco.crowds import LR, SETTINGS, H, peer
from tests.loco.dithering import Trainer
from tests.loco.rounds import flat

SEED = b"seed"


def make_weights():
    generator = torch.Generator().manual_seed(0)
    sizes = {"a": 40_000, "b": 30_000, "c": 20_000, "d": 20_000, "e": 10_000, "empty": 0}
    return {name: torch.randn(size, generator=generator).mul(0.02).bfloat16() for name, size in sizes.items()}


class Round:
    """Four trainers, and one holder of all three slices."""

    def __init__(self, folder):
        self.folder, self.weights, self.round = folder, make_weights(), 0
        self.slicing, self.known = Slicing(self.weights, 3), (RateScale(), Memory())
        self.states = [SliceState(self.slicing, index, self.weights, SEED) for index in range(3)]
        self.trainers = [Trainer(make_weights(), number, SETTINGS) for number in range(4)]

    def step(self):
        self.round, self.base, self.listed = self.round + 1, sync.digest(self.weights), []
        parts = [[] for _ in self.states]
        for number, trainer in enumerate(self.trainers):
            trainer.settings = SETTINGS.at(self.known[0])
            trainer.train(trainer.settings.lr, common=trainer.settings.lr)
            self.listed.append((peer(number), trainer.send(self.folder / str(number))))
            for index, part in enumerate(self.slicing.parts(self.listed[-1][1])):
                (path := self.folder / f"{number}.{index}").write_bytes(part)
                parts[index].append((peer(number), path))
        steps = (
            s.step(p, self.round, self.base, SETTINGS, {}, *self.known)
            for s, p in zip(self.states, parts, strict=True)
        )
        return dict(enumerate(steps))

    def seal(self, pieces):
        with (path := self.folder / "patch").open("w+b") as file:
            digest = assemble(file, pieces, self.slicing, self.weights, self.base)
        assert sync.apply(self.weights, path.read_bytes()) == digest
        self.known = (
            median_scale([p.scale for p in pieces.values()]),
            merged([p.memory for p in pieces.values()]),
        )
        for trainer in self.trainers:
            trainer.settle(True)
            trainer.refund(n for index in {0, 1, 2} - {*pieces} for n in self.slicing.blocks[index])
            trainer.apply([path], self.round, digest)
        return path.read_bytes()


def test_slices_are_even_and_cover_every_block_once():
    slicing = Slicing(make_weights(), 3)
    assert slicing.sizes == [40_000, 40_000, 40_000]
    assert sorted(number for numbers in slicing.blocks for number in numbers) == list(range(5))


def test_pieces_make_the_patch_of_one_verifier_that_holds_everything_and_starts_alike(tmp_path):
    sliced, whole = Round(tmp_path), Replica(make_weights())
    whole.scatter(SEED)
    for round in range(1, 6):
        pieces, before = sliced.step(), whole.copy_of_visible()
        report = whole.step(sliced.listed, round, SETTINGS)
        for index, piece in pieces.items():
            check_piece(piece, sliced.slicing, index, sliced.weights, SETTINGS.at(sliced.known[0]), 4)
        assert sliced.seal(pieces) == sync.diff(before, whole.visible).data
        assert sliced.known[0] == whole.rate_scale == RateScale(crowd=400)
        assert (
            verdicts(pieces.values(), [*map(peer, range(4))]).work
            == report.work
            == dict.fromkeys(report.counted, H)
        )


def test_a_fresh_start_fills_each_cell_evenly_and_changes_no_visible_weight():
    words = np.concatenate([np.arange(0x7F80), np.arange(0x8000, 0xFF80)]).astype(np.uint16).repeat(4)
    weights = {"w": torch.from_numpy(words).view(torch.bfloat16)}
    (replica := Replica(weights)).scatter(SEED)
    assert np.array_equal(replica.theta["w"].bfloat16().view(torch.uint16).numpy(), words)
    inner = (words & 0x7F != 0) & (words & 0x7F80 > 0x80)  # whose cells are as wide on both sides
    cells = np.exp2((words >> 7 & 0xFF) - 134.0)
    offsets = ((replica.theta["w"].double() - weights["w"].double()).numpy() / cells)[inner]
    assert abs(offsets.mean()) < 0.003 and offsets.std() == pytest.approx(12**-0.5, rel=0.01)


def test_a_missed_slice_stays_as_it_was_and_trainers_keep_its_work(tmp_path):
    run = Round(tmp_path)
    pieces, before = run.step(), {name: tensor.clone() for name, tensor in run.weights.items()}
    live = {name: tensor.clone() for name, tensor in run.trainers[0].w.items()}
    run.seal({0: pieces[0], 2: pieces[2]})
    for index in range(3):
        old, new = (flat(run.slicing.views(index, each)) for each in (before, run.weights))
        kept, now = (flat(run.slicing.views(index, each)) for each in (live, run.trainers[0].w))
        assert np.array_equal(old, new) == np.array_equal(kept, now) == (index == 1)


def test_a_piece_that_no_honest_holders_make_is_refused(tmp_path):
    run = Round(tmp_path)
    piece, old = run.step()[0], run.weights["a"]

    def moving(value):
        new = old.clone()
        new[5] = value
        return (encode_block(BF16, *(each.view(torch.uint8).numpy() for each in (old, new)))[0],)

    def check(**changes):
        check_piece(piece.model_copy(update=changes), run.slicing, 0, run.weights, SETTINGS, 4)

    check(blocks=moving(old[5] + 8 * H * LR))
    for cause, changes in [
        ("past the bound", {"blocks": moving(old[5] + 40 * H * LR)}),
        ("NaN", {"blocks": moving(float("nan"))}),
        ("does not decode", {"blocks": (piece.blocks[0][:-9],)}),
        ("does not decode", {"blocks": (bytes(80_001),)}),
        ("not of this slice", {"blocks": piece.blocks * 2}),
        ("not of this slice", {"work": ()}),
    ]:
        with pytest.raises(BadPiece, match=cause):
            check(**changes)
    assert assemble(io.BytesIO(), {}, run.slicing, run.weights, run.base) == run.base
