import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pulse_swarm.models.loading import load_model
from pulse_swarm.rl import linear, row_cache
from pulse_swarm.rl.decoder import can_batch, make_decoder
from pulse_swarm.rl.logprobs import LogprobReader
from pulse_swarm.rl.rollouts import Rollout, draw, sample
from pulse_swarm.rl.tree import PrefixTree, pack
from tests.rl.architectures import ARCHITECTURES, save_architecture


@pytest.mark.parametrize("kind", ARCHITECTURES)
@torch.no_grad()
def test_rows_that_join_and_leave_get_the_logits_of_a_plain_forward_pass(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(row_cache, "SPARE_COLUMNS", 3)
    model = load_model(save_architecture(kind, tmp_path), torch.device("cpu"), torch.float32)
    decoder, rows = make_decoder(model), []
    assert can_batch(model) == (kind != "bloom")

    def check(logits, sequences):
        plain = [model(torch.tensor([sequence]), use_cache=False).logits[0, -1] for sequence in sequences]
        torch.testing.assert_close(logits, torch.stack(plain), atol=1e-4, rtol=1e-4)

    for kept, prompts in [
        ([], [[5, 6, 7], [5, 6], [5, 9, 7, 8], [5, 6, 7], [8]]),
        ([0, 2, 3], [list(range(10, 22)), [10, 11, 4]]),
        ([1, 2, 4], [[7]]),
        ([3, 0], [[7], [4, 5, 6]]),
        ([], [[9, 9]]),
    ]:
        decoder.keep(kept)
        rows = [rows[i] for i in kept] + [list(prompt) for prompt in prompts]
        check(decoder.add(prompts), prompts)
        for step in range(2):
            tokens = [30 + step + 2 * i for i in range(len(rows))]
            rows = [[*row, token] for row, token in zip(rows, tokens, strict=True)]
            check(decoder.step(tokens), rows)


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gemma4_text", "gpt_bigcode"])
def test_one_kv_head_never_reaches_attention_as_a_broadcast_view(kind, monkeypatch):
    """CUDA's attention is wrong for such keys at lengths of 1 modulo 32: pytorch issue 191937."""
    shape = ARCHITECTURES.get(kind, ARCHITECTURES["llama"] | {"head_dim": 8}) | {"num_key_value_heads": 1}
    sizes = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2} | shape
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes)).eval()
    attend, calls = torch.nn.functional.scaled_dot_product_attention, []

    def spy(query, key, value, attn_mask=None, **options):
        calls.append((query.shape[2], attn_mask is not None, key.stride(1) * value.stride(1)))
        return attend(query, key, value, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    prompts = [list(range(1, 34)), list(range(100, 132))]
    with torch.no_grad():
        decoder = make_decoder(model)
        logits = decoder.add(prompts)
        decoder.step([5, 6])
    LogprobReader(model, 1.0, 512).logprobs([Rollout(prompt, [5]) for prompt in prompts])
    assert any(masked and queries % 32 == 1 for queries, masked, _ in calls)
    assert all(stride for *_, stride in calls)
    model.set_attn_implementation("eager")
    torch.testing.assert_close(logits, torch.stack([model(torch.tensor([p])).logits[0, -1] for p in prompts]))


def test_rows_outlive_an_add_that_runs_out_of_memory(tmp_path, monkeypatch):
    model = load_model(save_architecture("falcon_h1", tmp_path), torch.device("cpu"), torch.float32)
    resize, calls = row_cache.RowCache._resize, []

    def fail_third(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise torch.OutOfMemoryError
        resize(*arguments)

    with torch.no_grad():
        decoder = make_decoder(model)
        decoder.add([[5, 6]])
        monkeypatch.setattr(row_cache.RowCache, "_resize", fail_third)
        with pytest.raises(torch.OutOfMemoryError):
            decoder.add([[1, 2, 3, 4]])
        decoder.add([[8]])
        plain = [model(torch.tensor([row]), use_cache=False).logits[0, -1] for row in ([5, 6, 7], [8, 9])]
        torch.testing.assert_close(decoder.step([7, 9]), torch.stack(plain), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "phi3"])
@torch.no_grad()
def test_waiting_prompts_take_the_places_of_rows_that_end(kind, tmp_path):
    model = load_model(save_architecture(kind, tmp_path), torch.device("cpu"), torch.float32)
    prompts = [prompt for prompt in ([5, 6], list(range(10, 30)), [7, 8, 9], [5]) for _ in range(4)]
    decoder, ends, batches = make_decoder(model), range(0, 300, 6), []
    step = decoder.step
    decoder.step = lambda tokens: batches.append(len(tokens)) or step(tokens)
    generator = torch.Generator().manual_seed(0)
    rollouts, table = sample(decoder, prompts, 9, ends, 0.7, generator, lambda length: 2 if length > 3 else 5)
    assert batches[0] == 2 and max(batches) == 5  # the long prompt narrows the batch only while it is there
    assert [rollout.prompt for rollout in rollouts] == prompts
    for rollout, row in zip(rollouts, table, strict=True):
        *before, last = rollout.tokens
        assert not set(before) & set(ends) and (last in ends or len(before) == 8)
        assert row.tolist() == rollout.logprobs + [0] * (len(row) - len(rollout.tokens))
        for n, token in enumerate(rollout.tokens):
            logits = model(torch.tensor([[*rollout.prompt, *before[:n]]]), use_cache=False).logits[0, -1]
            assert rollout.logprobs[n] == pytest.approx((logits / 0.7).log_softmax(0)[token].item(), abs=1e-3)
    sampled = [logprob for rollout in rollouts for logprob in rollout.logprobs]
    assert LogprobReader(model, 0.7, 64).logprobs(rollouts).tolist() == pytest.approx(sampled, abs=1e-3)


@pytest.mark.parametrize("onednn", {False, linear._ONEDNN})
@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (2, 40)])
@torch.no_grad()
def test_the_faster_products_are_torchs(onednn, shape, monkeypatch):
    monkeypatch.setattr(linear, "_ONEDNN", onednn)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(torch.nn.Linear(33, 70), torch.nn.Linear(70, 5, bias=False))
    inputs = torch.randn(*shape, 66)[..., ::2]
    expected = layers(inputs)
    linear.speed_up_decoding(layers)
    torch.testing.assert_close(layers(inputs), expected)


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
