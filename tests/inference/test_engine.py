"""Updates, batching and fairness. Tests hold the engine's thread in a listener, so none depends on timing."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import openai
import pytest
import torch
from transformers import LlamaForCausalLM

from pulse_peers.inference.app import create_app
from pulse_peers.inference.engine import Engine
from pulse_peers.inference.folder import write_export
from pulse_peers.inference.interface import Sampling, UnavailableError
from pulse_peers.inference.scheduler import Limits
from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.task import load_task
from tests.inference.serving import Request, greedy, reference_model, serve, start_update, wait_until
from tests.tiny import tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def forwards(monkeypatch):
    """The shape of every input that a model is run on."""
    shapes, forward = [], LlamaForCausalLM.forward

    def counted(self, input_ids, position_ids=None, **inputs):
        shapes.append(tuple(input_ids.shape))
        return forward(self, input_ids, position_ids=position_ids, **inputs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", counted)
    return shapes


def test_eight_clients_and_fifty_patches(make_engine, rounds, random_model, tmp_path):
    engine, replies, finished = make_engine(), [], threading.Event()
    turns = [threading.Semaphore(0) for _ in range(8)]
    prompts = [tiny_tokenizer().encode(f"Client {i % 3} says" + "!" * (i % 3)) for i in range(8)]

    def ask(client, i):
        while not finished.is_set():
            # One request for each patch, sent as it is applied, keeps the two racing and the test short.
            turns[i].acquire()
            request = {"model": "m", "prompt": prompts[i], "temperature": 0, "max_tokens": 4, "stream": i < 4}
            reply = client.completions.create(**request)
            chunks = list(reply) if request["stream"] else [reply]
            assert len({chunk.system_fingerprint for chunk in chunks}) == 1
            replies.append((chunks[0].pulse, i % 3, "".join(chunk.choices[0].text for chunk in chunks)))

    with serve(create_app(lambda: engine, lambda: 0, "m", None)) as client, ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(ask, client, i) for i in range(8)]
        try:
            for number in range(1, 51):
                earlier = len(replies)
                for turn in turns:
                    turn.release()
                wait_until(lambda: engine._scheduler._rows or len(replies) > earlier or clients[0].done())  # noqa: B023
                engine.apply([rounds[number].patch], number, rounds[number].digest)
        finally:
            finished.set()
            for turn in turns:
                turn.release()
        for future in clients:
            future.result()

    answers = {}
    for number in {version["round"] for version, _, _ in replies}:
        folder = tmp_path / str(number)
        write_export(
            folder, random_model, rounds[number].weights, [], "run", "m", number, rounds[number].digest
        )
        model = reference_model(folder)
        for version, i, text in replies:
            if version["round"] == number:
                if (number, i) not in answers:
                    answers[number, i] = tiny_tokenizer().decode(greedy(model, prompts[i], 4), True)
                assert (text, version["digest"]) == (answers[number, i], rounds[number].digest.hex())
    assert engine.digest == rounds[50].digest
    assert len({number for number, _ in answers}) >= 10
    assert len(set(answers.values())) > len(answers) / 2, "versions must differ in what they write"


def test_a_chain_applies_at_once_and_an_anchor_may_go_back(make_engine, rounds, tmp_path):
    engine, stepwise = make_engine(), make_engine()
    first = Request(engine, 12).text()
    engine.apply([entry.patch for entry in rounds[1:6]], 5, rounds[5].digest)
    stepwise.replace(rounds[4].anchor(tmp_path), 4, rounds[4].digest)
    stepwise.apply([rounds[5].patch], 5, rounds[5].digest)
    assert (engine.round, engine.digest) == (5, rounds[5].digest)
    assert Request(engine, 12).text() == Request(stepwise, 12).text() != first
    engine.replace(rounds[0].anchor(tmp_path), 0, rounds[0].digest)
    assert (engine.round, Request(engine, 12).text()) == (0, first)


def test_a_bad_update_leaves_the_old_version_serving(make_engine, rounds, tmp_path):
    engine = make_engine()
    before = Request(engine, 12).text()
    damaged = tmp_path / "damaged"
    damaged.write_bytes(rounds[1].patch.read_bytes()[:-1] + b"?")
    for update, source, digest in [
        (engine.apply, [rounds[2].patch], rounds[2].digest),
        (engine.apply, [rounds[1].patch], rounds[2].digest),
        (engine.apply, [rounds[1].patch, rounds[3].patch], rounds[3].digest),
        (engine.apply, [damaged], rounds[1].digest),
        (engine.apply, [tmp_path / "absent"], rounds[1].digest),
        (engine.replace, rounds[1].anchor(tmp_path), rounds[2].digest),
        (engine.replace, damaged, rounds[1].digest),
        (engine.replace, tmp_path / "absent", rounds[1].digest),
    ]:
        with pytest.raises(sync.PatchError):
            update(source, 1, digest)
        assert (engine.version, Request(engine, 12).text()) == ((0, rounds[0].digest), before)
    engine.apply([rounds[1].patch], 1, rounds[1].digest)


def test_weights_are_verified_at_the_start(random_model, rounds):
    with pytest.raises(sync.PatchError, match="digest"):
        Engine(random_model, rounds[1].weights, "cpu", 0, rounds[0].digest)
    with pytest.raises(PulseError, match="differ at"):
        Engine(random_model, {}, "cpu", 0, rounds[0].digest)


def test_the_gpus_bf16_arithmetic_runs_on_the_cpu(make_engine, rounds, monkeypatch):
    monkeypatch.setattr("pulse_peers.inference.engine.compute_dtype", lambda _: torch.bfloat16)
    engine, fresh = make_engine(), Request(make_engine(), 12).text()
    engine.apply([rounds[1].patch], 1, rounds[1].digest)
    engine.apply([rounds[2].patch], 2, rounds[2].digest)
    assert Request(engine, 12).text() != fresh
    assert sync.digest(engine._weights) == sync.digest(engine._mirror) == rounds[2].digest


def test_requests_join_a_running_batch_and_get_their_own_text(make_engine, forwards):
    engine = make_engine()
    prompts = [list(range(50 + i, 52 + 3 * i)) for i in range(8)]
    alone = [Request(engine, 20, prompt).text() for prompt in prompts]
    forwards.clear()
    requests = [Request(engine, 20, prompt, hold=i == 0) for i, prompt in enumerate(prompts)]
    requests[0].release()
    assert [request.text() for request in requests] == alone
    assert forwards.count((8, 1)) == 18
    assert len(forwards) == 22


def test_an_update_waits_for_running_requests_and_only_short_ones_overtake_it(make_engine, rounds):
    engine = make_engine()
    with ThreadPoolExecutor() as pool:
        running = Request(engine, 30, hold=True)
        update = start_update(pool, engine, rounds, 1)
        long, short = Request(engine, 30), Request(engine, 5)
        assert engine.round == 0
        running.release()
        update.result()
    assert (running.rounds(), short.rounds(), long.rounds()) == ({0}, {0}, {1})


def test_overlapping_traffic_cannot_starve_an_update(make_engine, rounds):
    engine, sent = make_engine(Limits(drain_seconds=600)), count()

    def resend(piece):
        if piece.finish_reason is None and piece.version.round == 0 and next(sent) < 2000:
            engine.submit([[40]], Sampling(2, ignore_eos=True), resend)

    with ThreadPoolExecutor() as pool:
        running = Request(engine, 10, hold=True)
        update = start_update(pool, engine, rounds, 1)
        engine.submit([[40]], Sampling(2, ignore_eos=True), resend)
        running.release()
        update.result()
    assert 1 < next(sent) <= 10


def test_back_to_back_updates_cannot_starve_a_request(make_engine, rounds):
    engine = make_engine()

    def catch_up():
        for number in range(1, 6):
            engine.apply([rounds[number].patch], number, rounds[number].digest)

    with ThreadPoolExecutor() as pool:
        running = Request(engine, 2, hold=True)
        updates = pool.submit(catch_up)
        wait_until(lambda: engine._scheduler._update is not None)
        waiting = Request(engine, 30)
        running.release()
        updates.result()
    assert (waiting.rounds(), engine.round) == ({1}, 5)


@pytest.mark.parametrize("limits", [Limits(batch=1), Limits(cache_tokens=20)])
def test_a_full_batch_makes_requests_take_turns(make_engine, limits):
    engine, log = make_engine(limits), []
    requests = [Request(engine, 10, hold=i == 0, log=log) for i in range(3)]
    requests[0].release()
    requests[2].pieces()
    assert log == [request for request in requests for _ in range(10)]


def test_a_full_queue_answers_429(make_engine):
    engine = make_engine(Limits(queue=1))
    with serve(create_app(lambda: engine, lambda: 0, "m", None)) as client:
        running, waiting = Request(engine, 2, hold=True), Request(engine, 2)
        with pytest.raises(openai.RateLimitError) as refusal:
            client.completions.create(model="m", prompt="x")
        running.release()
        waiting.pieces()
        assert refusal.value.response.headers["retry-after"] == "1"
        assert client.completions.create(model="m", prompt="x").choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("started", [False, True])
def test_a_client_that_leaves_stops_costing(make_engine, forwards, stream, started):
    engine = make_engine()
    body = json.dumps({"prompt": "x", "max_tokens": 500, "ignore_eos": True, "stream": stream})
    with serve(create_app(lambda: engine, lambda: 0, "m", None)) as client:
        holder = Request(engine, 1, hold=True)
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as connection:
            head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall((head + body).encode())
            wait_until(lambda: engine._scheduler._waiting)
            job = engine._scheduler._waiting[0]
            if started:
                gate, released = threading.Event(), holder.release
                engine.submit([[40]], Sampling(1), lambda _: gate.wait(120))
                released()
                wait_until(lambda: job.choices[0].remaining < 500)
                holder.release = gate.set
                assert not stream or connection.recv(15) == b"HTTP/1.1 200 OK"
        wait_until(lambda: job.cancelled)
        holder.release()
        Request(engine, 3).pieces()
    assert job.choices[0].remaining == 500 - started
    assert len(forwards) == 4 + started


def test_running_out_of_memory_fails_only_the_new_request(make_engine, monkeypatch):
    engine, forward = make_engine(), LlamaForCausalLM.forward

    def small_memory(self, input_ids, position_ids=None, **inputs):
        if input_ids.shape[1] > 100:
            raise torch.OutOfMemoryError
        return forward(self, input_ids, position_ids=position_ids, **inputs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", small_memory)
    expected = Request(engine, 10).text()
    running, large = Request(engine, 10, hold=True), Request(engine, 10, [40] * 200)
    running.release()
    with pytest.raises(UnavailableError, match="out of memory"):
        large.pieces()
    assert running.text() == expected


def test_a_lost_gpu_stops_the_engine(make_engine, monkeypatch):
    def lost(self, input_ids, position_ids=None, **inputs):
        raise torch.AcceleratorError("CUDA error: unspecified launch failure")

    engine = make_engine()
    monkeypatch.setattr(LlamaForCausalLM, "forward", lost)
    with pytest.raises(torch.AcceleratorError):
        Request(engine, 10).pieces()
    wait_until(lambda: engine.failure)
    assert "launch failure" in str(engine.failure)


def test_closing_ends_requests_and_updates(make_engine, rounds):
    engine = make_engine()
    with ThreadPoolExecutor() as pool:
        running = Request(engine, 500, hold=True)
        update = start_update(pool, engine, rounds, 1)
        pool.submit(engine.close)
        wait_until(lambda: engine._scheduler._closed)
        running.release()
        for call in (update.result, running.pieces, lambda: Request(engine, 1)):
            with pytest.raises(UnavailableError):
                call()


def test_evaluate_scores_greedy_answers(make_engine, random_model, rounds):
    task, model, tokenizer = load_task("smaller-number"), reference_model(random_model), tiny_tokenizer()
    examples, answers = task.held_out()[:40], {}
    for example in examples[:30]:
        prompt = tokenizer.encode(f"<|user|>{example.messages[0]['content']}<|end|><|assistant|>Answer: ")
        answers[id(example)] = tokenizer.decode(greedy(model, prompt, 2), True)
    task.held_out = lambda: examples
    task.reward = lambda example, text: float(answers.get(id(example)) == text)
    assert make_engine().evaluate(task) == (0, rounds[0].digest, {"": 0.75})


def test_batches_are_kept_to_the_memory_that_is_free(random_model, rounds):
    sizes = []
    for free in (0, 10**12):
        engine = Engine(random_model, rounds[0].weights, "cpu", 0, rounds[0].digest, None, lambda n=free: n)
        sizes.append(engine.batch_size(512))
        engine.close()
    assert sizes == [4, 32]


def test_a_write_that_fails_stops_the_engine_and_says_why(make_engine, rounds, monkeypatch):
    engine = make_engine()
    monkeypatch.setattr(sync.PreparedPatch, "apply", lambda _: 1 / 0)
    with pytest.raises(UnavailableError):
        engine.apply([rounds[1].patch], 1, rounds[1].digest)
    assert isinstance(engine.failure, ZeroDivisionError)
