"""The vLLM engine with a stand-in for vLLM. scripts/check_vllm tests it with the real one."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from pulse_peers.inference.vllm import gate, process, supervisor, weights
from pulse_peers.inference.vllm.worker import hash_parts
from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from tests.inference.served_by_vllm import ask, clients_at_work, running_vllm, until
from tests.inference.serving import wait_until
from tests.inference.vllm_stand_in import Worker, answer_of, stacked
from tests.swarm.harness import is_running


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes the source given vLLM's command line, for the processes that the test starts."""

    def install(source):
        (tmp_path / "vllm/entrypoints/cli").mkdir(parents=True)
        (tmp_path / "vllm/__init__.py").touch()
        (tmp_path / "vllm/entrypoints/cli/main.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[2]}")

    return install


async def test_it_is_patched_under_load_and_never_answers_with_other_weights_than_its_tag(
    install, random_model, rounds, tmp_path, monkeypatch, caplog
):
    install("from tests.inference.vllm_stand_in import main")
    caplog.set_level("INFO", "pulse_peers")
    monkeypatch.setattr(supervisor, "REST_PER_CHECK", 0)
    monkeypatch.setattr(weights, "_PART_ENTRIES", 8192)
    answers = [answer_of(stacked(entry.weights)) for entry in rounds[:12]]
    async with running_vllm(random_model, rounds[0], tmp_path / "scratch") as served:
        engine, client = served.engine, served.client
        async with clients_at_work(client, "abcdefgh") as replies:
            for number in range(1, 6):
                await served.answered(replies, number - 1)
                await served.apply(rounds, number)
            await asyncio.to_thread(engine.replace, rounds[8].anchor(tmp_path), 8, rounds[8].digest)
            await served.answered(replies, 8)
        assert "reloading" not in caplog.text and caplog.text.count("holds the sealed bits") == 7
        assert all(text == answers[number] for number, text in replies)

        with pytest.raises(PulseError, match="wrong base"):
            await served.apply(rounds, 10)
        refusal = await client.post("/v1/completions", json={"max_tokens": 0})
        assert (refusal.status_code, refusal.json()["error"]["message"]) == (400, "too few tokens")
        for path in (
            "/collective_rpc",
            "/pause",
            "/v1/completions/%2e%2e/%2e%2e/collective_rpc",
        ):
            assert (await client.post(path, json={"method": "damage", "args": []})).status_code == 404
        variables = await engine.supervisor.process.call("environment")
        assert variables["VLLM_NO_USAGE_STATS"] == variables["DO_NOT_TRACK"] == "1"

        # Weights that are not the sealed ones are found out, and from then on it reloads.
        await engine.supervisor.process.call("damage")
        await served.apply(rounds, 9)
        assert (await client.get("/health")).status_code == 503
        await until(lambda: engine.ready)
        assert "reload at each update: a patch has gone wrong" in caplog.text
        assert await ask(client, "a") == (9, answers[9])
        await served.apply(rounds, 10)
        assert await ask(client, "a") == (10, answers[10])

        body = {"prompt": "a", "max_tokens": 10**6, "stream": True}
        async with client.stream("POST", "/v1/completions", json=body) as response:
            engine.supervisor.process.child.kill()
            assert "is being started again" in (await response.aread()).decode()
        await served.apply(rounds, 11)
        await until(lambda: engine.ready)
        assert await ask(client, "a") == (11, answers[11])
        last = psutil.Process(engine.supervisor.process.child.pid)
    assert not is_running(last) and not (tmp_path / "scratch").exists()


async def test_a_vllm_that_does_not_start_is_an_error(install, random_model, rounds, tmp_path):
    install("def main(): raise SystemExit(2)")
    with pytest.raises(PulseError, match="vLLM exited with status 2"):
        async with running_vllm(random_model, rounds[0], tmp_path / "scratch"):
            pass


def test_vllm_and_its_workers_end_with_the_peer(install):
    install(
        "import os, time\ndef main():\n    if not os.fork(): print(os.getpid(), flush=True)\n    time.sleep(300)"
    )
    command = [sys.executable, "-m", "pulse_peers.inference.vllm.launch"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    ) as child:
        worker = psutil.Process(int(child.stdout.readline()))
    wait_until(lambda: not is_running(worker))


@pytest.mark.parametrize(
    "option",
    [
        "--host",
        "--port=1",
        "--load_format",
        "--grpc",
        "--served-model",
        "--model",
        "--kv-transfer-config.kv_role=x",
        "--kv-offloading-backend=lmcache",
    ],
)
def test_options_that_would_get_round_the_peer_are_refused(option):
    with pytest.raises(PulseError, match="can't be given"):
        process.check(["--max-model-len", "8", option])


def test_other_options_pass_and_a_missing_vllm_is_named(monkeypatch):
    monkeypatch.setattr(process, "find_spec", lambda _: None)
    with pytest.raises(PulseError, match="pip install vllm"):
        process.check(["--model-impl", "vllm", "-tp", "2", "--enforce-eager"])


@pytest.mark.parametrize(
    ("settings", "changed", "obstacle"),
    [
        ({"model_type": "gemma"}, {}, "layout of gemma is unknown"),
        ({"quantization": "fp8"}, {}, "quantised"),
        ({"workers": 2}, {}, "several workers"),
        ({}, {"model.layers.1.self_attn.qkv_proj.weight": torch.empty(0).bfloat16()}, "repacked"),
        ({}, {"model.norm.weight": torch.ones(64).half()}, "float16"),
        ({}, {"lm_head.weight": torch.ones(3, 64).bfloat16()}, "lm_head.weight is none"),
    ],
)
def test_what_cannot_be_patched_in_place_is_named(rounds, settings, changed, obstacle):
    shapes = json.dumps({name: tensor.shape for name, tensor in rounds[0].weights.items()})
    assert (
        obstacle in Worker(stacked(rounds[0].weights) | changed, **settings).pulse_locate(shapes)["obstacle"]
    )


@pytest.mark.parametrize("steps", [0, 1, 30])
def test_empty_sparse_and_dense_changes_reach_the_stacked_matrices(rounds, tmp_path, steps):
    old, new = {name: tensor.clone() for name, tensor in rounds[0].weights.items()}, rounds[steps].weights
    worker, copy = Worker(stacked(old)), weights.HostCopy(old, None, None, tmp_path)
    assert worker.pulse_locate(json.dumps({name: tensor.shape for name, tensor in old.items()})) == {}
    prepared = sync.prepare(old, sync.diff(old, new).data)
    prepared.apply()
    copy.write_changes(prepared)
    worker.pulse_write(str(copy.changes))
    assert answer_of(worker.parameters) == answer_of(stacked(new))


def test_a_proof_reads_every_row_once(rounds, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_PART_ENTRIES", 1000)
    held = rounds[0].weights
    parts = [part for group in weights.HostCopy(held, None, None, tmp_path).parts() for part in group]
    assert hash_parts(held, parts) == hash_parts(held, [(name, 0, None) for name in held])


async def test_a_long_reply_holds_others_back_only_briefly_and_an_update_only_so_long(monkeypatch):
    monkeypatch.setattr(gate, "BRIEF_SECONDS", 0.01)
    both, log = gate.Gate(), []

    async def inside(context, name, seconds=0):
        async with context:
            log.append(name)
            await asyncio.sleep(seconds)

    long = asyncio.create_task(inside(both.request(), "long", 600))
    update = asyncio.create_task(inside(both.update(), "update"))
    await asyncio.create_task(inside(both.request(), "short"))
    assert log == ["long", "short"]
    update.cancel()
    await asyncio.wait([update])

    monkeypatch.setattr(gate, "LULL_SECONDS", 0)
    monkeypatch.setattr(gate, "PATIENCE_SECONDS", 0)
    await inside(both.update(), "update")
    assert long.cancelled() and log[-1] == "update"
