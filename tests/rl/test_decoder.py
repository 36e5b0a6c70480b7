import pytest
import torch

from pulse_swarm.models.loading import load_model
from pulse_swarm.rl.decoder import make_decoder
from pulse_swarm.rl.rollouts import draw
from pulse_swarm.rl.tree import PrefixTree, pack
from tests.rl.architectures import ARCHITECTURES, save_architecture


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_rows_that_join_and_leave_get_the_logits_of_a_plain_forward_pass(kind, tmp_path):
    model = load_model(save_architecture(kind, tmp_path), torch.device("cpu"), torch.float32)
    decoder, rows = make_decoder(model), []

    def check(logits, sequences):
        plain = [model(torch.tensor([sequence]), use_cache=False).logits[0, -1] for sequence in sequences]
        torch.testing.assert_close(logits, torch.stack(plain), atol=1e-4, rtol=1e-4)

    for kept, prompts in [
        ([], [[5, 6, 7], [5, 6], [5, 9, 7, 8], [5, 6, 7], [8]]),
        ([0, 2, 3], [list(range(10, 22)), [10, 11, 4]]),
        ([1, 2, 4], [[7]]),
        ([], [[9, 9]]),
    ]:
        decoder.keep(kept)
        rows = [rows[i] for i in kept] + [list(prompt) for prompt in prompts]
        check(decoder.add(prompts), prompts)
        for step in range(2):
            tokens = [30 + step + 2 * i for i in range(len(rows))]
            rows = [[*row, token] for row, token in zip(rows, tokens, strict=True)]
            check(decoder.step(tokens), rows)


def test_a_tree_holds_each_prefix_once():
    assert PrefixTree([[1, 2, 3], [1, 2], [1, 4, 3], [1, 2, 3]]).paths == [
        [0, 1, 2],
        [0, 1],
        [0, 3, 4],
        [0, 1, 2],
    ]


def test_packing_respects_size_and_depth():
    sequences = [[1, 2, 3], [7] * 9, [1, 2, 4], [1, 5, 6], [7] * 9]
    assert list(pack(sequences, 4, 100)) == [[0, 2], [3], [1, 4]]
    assert list(pack(sequences, 100, 3)) == [[0, 2, 3], [1, 4]]
    assert list(pack(sequences, 100, 0)) == [[0], [2], [3], [1, 4]]


def test_draw_follows_the_weights():
    weights = torch.tensor([0.0, 1.0, 0.0, 3.0, 0.0]).expand(4000, -1)
    counts = draw(weights, torch.Generator().manual_seed(0), 2).flatten().bincount(minlength=5) / 8000
    assert counts.tolist() == [0, pytest.approx(0.25, abs=0.02), 0, pytest.approx(0.75, abs=0.02), 0]
