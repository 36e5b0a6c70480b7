"""Requests and evaluations that outlast updates: neither waits for the other, and each keeps its version."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from pulse_peers.inference import generation
from pulse_peers.inference.engine import Engine
from pulse_peers.inference.interface import UnavailableError
from pulse_peers.inference.scheduler import Limits
from pulse_swarm import sync
from pulse_swarm.models import hub
from pulse_swarm.tasks.task import load_task
from tests.inference.serving import Request, greedy, reference_model, start_update, wait_until
from tests.tiny import tiny_tokenizer

AT_ONCE = Limits(drain_seconds=0)


@pytest.fixture
def one_token_turns(monkeypatch):
    monkeypatch.setattr("pulse_peers.inference.scheduler._LEAST_TURN_SECONDS", 0)
    monkeypatch.setattr("pulse_peers.inference.scheduler._TURN_PER_EXCHANGE", 0)


def model_at(folder, entry):
    model = reference_model(folder)
    model.load_state_dict(entry.weights, strict=False)
    model.generation_config.eos_token_id = None
    return model


def test_long_requests_keep_their_versions_while_updates_and_others_pass(
    make_engine, rounds, random_model, one_token_turns
):
    engine, log, requests = make_engine(AT_ONCE), [], []
    with ThreadPoolExecutor() as pool:
        for number in (1, 2):
            requests.append(Request(engine, 200, hold=True, log=log))
            update = start_update(pool, engine, rounds, number)
            requests[-1].release()
            update.result()
    requests.append(Request(engine, 300, log=log))
    for number, request in enumerate(requests):
        pieces = request.pieces()
        assert {piece.version.round for piece in pieces} == {number}
        assert [p.token for p in pieces[:60]] == greedy(model_at(random_model, rounds[number]), [40, 41], 60)
    assert requests[0] in log[log.index(requests[2]) :], "the newest request began before the oldest ended"
    wait_until(lambda: not engine._scheduler._past)
    assert sync.digest(engine._weights) == rounds[2].digest


def test_updates_pass_an_evaluation_which_scores_one_version(make_engine, rounds, random_model, monkeypatch):
    engine, task, model = make_engine(), load_task("smaller-number"), model_at(random_model, rounds[0])
    examples, answers = task.held_out()[:20], {}
    for example in examples:
        prompt = engine._tokenizer.encode_example(example)
        answers[id(example)] = tiny_tokenizer().decode(greedy(model, prompt, 2), True)
    task.held_out = lambda: examples
    task.reward = lambda example, text: float(answers[id(example)] == text)
    generate = generation.generate

    def after_an_update(*arguments):
        number = engine.round + 1
        engine.apply([rounds[number].patch], number, rounds[number].digest)
        return generate(*arguments)

    monkeypatch.setattr(generation, "generate", after_an_update)
    assert engine.evaluate(task) == (0, rounds[0].digest, {"": 1.0})
    assert (engine.round, Request(engine, 2).rounds()) == (2, {2})


def test_an_update_that_finds_no_room_holds_nobody_back(make_engine, rounds):
    engine = make_engine(AT_ONCE)

    def catch_up():
        for number in range(1, 9):
            engine.apply([rounds[number].patch], number, rounds[number].digest)

    with ThreadPoolExecutor() as pool:
        with engine._scheduler.pinned():
            updates = pool.submit(catch_up)
            # Each patch changes a twentieth of the weights, at six bytes each, and there is a byte a weight.
            wait_until(lambda: engine.round == 3 and engine._scheduler._update)
            assert Request(engine, 20).rounds() == {3}
        updates.result()
    assert sync.digest(engine._weights) == rounds[8].digest


def test_an_anchor_ends_a_request_that_outlasts_its_patience(make_engine, rounds, tmp_path):
    engine = make_engine(Limits(patience_seconds=0))
    running = Request(engine, 500, hold=True)
    anchor = (rounds[5].anchor(tmp_path), 5, rounds[5].digest)
    update = threading.Thread(target=engine.replace, args=anchor)
    update.start()
    wait_until(lambda: engine._scheduler._update)
    running.release()
    with pytest.raises(UnavailableError, match="waiting for too long"):
        running.pieces()
    update.join()
    assert engine.round == 5


def test_a_model_that_keeps_parameters_in_fp32_is_patched_as_on_a_gpu(tmp_path, monkeypatch):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_num_experts": 4, "moe_k": 2}
    config = transformers.Ernie4_5_MoeConfig(vocab_size=len(tiny_tokenizer()), **sizes, **heads)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(tmp_path / "m")
    tiny_tokenizer().save_pretrained(tmp_path / "m")
    old = hub.base_weights(tmp_path / "m", tmp_path / "converted")
    new = {
        name: tensor + 0.5 * (torch.arange(tensor.shape[-1]) == 1).bfloat16() for name, tensor in old.items()
    }
    (tmp_path / "patch").write_bytes(sync.diff(old, new).data)
    monkeypatch.setattr("pulse_peers.inference.engine.compute_dtype", lambda _: torch.bfloat16)
    engine = Engine(tmp_path / "m", old, "cpu", 0, sync.digest(old))
    try:
        assert {parameter.dtype for parameter in engine._parameters.values()} == {
            torch.bfloat16,
            torch.float32,
        }
        engine.apply([tmp_path / "patch"], 1, sync.digest(new))
        assert all(torch.equal(p.float(), new[name].float()) for name, p in engine._parameters.items())
    finally:
        engine.close()
