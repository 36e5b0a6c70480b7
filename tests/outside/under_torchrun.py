"""Own loops under the real torchrun. scripts/check_torchrun runs this file."""

import os
import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

import pulse_swarm
from tests.swarm import jobs, loops
from tests.swarm.harness import Cluster
from tests.swarm.inspection import commits, contributors, folder_digest
from tests.swarm.test_jobs import PATIENT, model_that_calls_tools
from tests.tiny import make_tiny_model


def torchrun(*arguments, restarts=0):
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", f"--max-restarts={restarts}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "tests.outside.ranks"]
    environment = os.environ | ({"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if restarts else {})
    with subprocess.Popen([*command, *map(str, arguments)], env=environment) as job:
        try:
            assert job.wait(300) == 0
        finally:
            job.terminate()


@pytest.mark.parametrize(("kind", "exchange"), [("fsdp", "pulse"), ("ddp", "dither")])
def test_a_job_whose_rank_dies_is_restarted_and_ends_the_run(kind, exchange, tmp_path):
    model = loops.network()
    save_file(dict(model.named_parameters()), tmp_path / "start.safetensors")
    with Cluster(tmp_path, tmp_path / "start.safetensors") as cluster:
        cluster.init(exchange=exchange, rounds=8, lr=0.01, **PATIENT)
        cluster.bootstrap()
        torchrun(kind, cluster.join, tmp_path / "job", restarts=1)
        ends = [load_file(tmp_path / f"job.{rank}.safetensors") for rank in (0, 1)]
        assert {pulse_swarm.digest(end).hex() for end in ends} == {cluster.status()["digest"]}
    before = jobs.half_loss(model, 0, 0, 3)
    model.load_state_dict(ends[0])
    assert (tmp_path / "job.died").exists() and jobs.half_loss(model, 0, 0, 3) < before / 2


def test_the_trl_example_is_one_peer_on_two_ranks(tmp_path):
    model = model_that_calls_tools(make_tiny_model(tmp_path / "tiny"), tmp_path / "model")
    with Cluster(tmp_path, model) as cluster:
        cluster.init(exchange="pulse", task="external", rounds=2, inner_steps=1, **PATIENT)
        bootstrap = cluster.bootstrap()
        flags = ["--model", model, "--lr", 1e-2, "--out", tmp_path / "out"]
        torchrun("trl", cluster.join, tmp_path / "job", *flags)
        assert [len(contributors(commit)) for commit in commits(bootstrap)] == [1, 1]
        assert folder_digest(tmp_path / "out") == cluster.status()["digest"] != folder_digest(model)
