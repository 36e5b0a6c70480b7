"""Own loops under torch.distributed, and TRL's trainer."""

import itertools
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import pulse_swarm
from tests.models.families import TEMPLATES
from tests.swarm import jobs, loops
from tests.swarm.inspection import commits, contributors, folder_digest
from tests.swarm.test_own_loop import plain_diloco, printed

PATIENT = {"slack_seconds": 60.0, "min_round_seconds": 0.0}


@pytest.fixture
def small(cluster):
    cluster.model = cluster.folder / "start.safetensors"
    save_file(dict(loops.network().named_parameters()), cluster.model)
    return cluster


def finish(*peers):
    assert [peer.wait() for peer in peers] == [0] * len(peers), "\n".join(peer.log for peer in peers)
    return [printed(peer) for peer in peers]


def test_a_ddp_job_and_an_fsdp_job_end_where_one_process_does(small):
    small.init(exchange="dense", rounds=4, inner_steps=3, start_trainers=2, **PATIENT)
    bootstrap = small.bootstrap()
    ddp = jobs.start(small, "ddp", jobs.train, "ddp", 1, torch.bfloat16, 0)
    fsdp = jobs.start(small, "fsdp", jobs.train, "fsdp", 2, torch.bfloat16, 0)
    assert finish(*ddp, *fsdp) == [[[4, 12, small.status()["digest"]]]] * 4
    assert [len(contributors(commit)) for commit in commits(bootstrap)] == [2] * 4
    start, result = load_file(small.model), load_file(small.folder / "fsdp.1.safetensors")
    for name, expected in plain_diloco((1, 2), 4, 3).items():
        assert (result[name].float() - expected.bfloat16()).norm() < 0.05 * (expected - start[name]).norm()


def test_a_rank_that_dies_hangs_nobody_and_the_next_job_learns_by_the_dithered_exchange(small):
    small.init(rounds=5, inner_steps=2, **PATIENT)
    small.bootstrap()
    for victim in (0, 1):
        ranks = jobs.start(small, f"lost{victim}", jobs.lose_a_rank, victim)
        finish(ranks[1 - victim])
    first, second = finish(*jobs.start(small, "job", jobs.train, "fsdp", 1, torch.float32, 3))
    assert first == second and first[0][::2] == [5, small.status()["digest"]]
    model = loops.network()
    before = jobs.half_loss(model, 0, 0, 3)
    model.load_state_dict(load_file(small.folder / "job.1.safetensors"))
    assert jobs.half_loss(model, 0, 0, 3) < before / 2


def test_a_publisher_sends_the_trained_weights_of_a_model_that_is_sharded_later(small, tmp_path):
    small.init(exchange="publish", min_round_seconds=0.0)
    small.bootstrap()
    first, second = finish(*jobs.start(small, "job", jobs.publish))
    assert first[:2] == second and len({digest for _, digest in first}) == 3
    for round, digest in first:
        small.command("export", small.join, "--round", round, "--out", tmp_path / str(round))
        assert pulse_swarm.digest(load_file(tmp_path / str(round) / "model.safetensors")).hex() == digest


def model_that_calls_tools(tiny, folder):
    """With Qwen's template. Half of its tokens are whole tool calls, so it makes some by chance."""
    tokenizer, model = AutoTokenizer.from_pretrained(tiny), AutoModelForCausalLM.from_pretrained(tiny)
    call = '<tool_call>\n{{"name": "multiply", "arguments": {{"a": {}, "b": {}}}}}\n</tool_call>'
    tokenizer.add_tokens([call.format(a, b) for a, b in itertools.product(range(16), repeat=2)])
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<|end|>"})
    model.config.update({"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id})
    model.config.update({"max_position_embeddings": 2048, "num_hidden_layers": 1, "initializer_range": 0.02})
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model.config.tie_word_embeddings = False
        model = AutoModelForCausalLM.from_config(model.config).requires_grad_(False)
    model.model.embed_tokens.weight[:, 0] = 1
    model.lm_head.weight[tokenizer.eos_token_id, 0] = 0.8  # turns end after a token or two
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    shutil.copy(TEMPLATES / "qwen2_5.jinja", folder / "chat_template.jinja")
    return folder


def test_two_of_trls_trainers_with_a_tool_share_a_run(cluster, tmp_path):
    cluster.model = model_that_calls_tools(cluster.model, tmp_path / "model")
    cluster.init(task="external", rounds=2, inner_steps=1, start_trainers=2, **PATIENT)
    bootstrap = cluster.bootstrap()
    flags = (cluster.join, "--model", cluster.model, "--lr", 1e-2, "--max-tokens", 128)
    trainers = [
        cluster.call(
            loops.example, "swarm_trl.py", *flags, "--seed", n, "--home", home, "--out", f"{home}.out"
        )
        for n, home in enumerate((tmp_path / "first", tmp_path / "second"))
    ]
    for trainer in trainers:
        assert trainer.wait() == 0, trainer.log
        assert max(map(float, re.findall(r"'reward': '?([\d.]+)", trainer.log))) > 0, "no tool has answered"
    assert [len(contributors(commit)) for commit in commits(bootstrap)] == [2, 2]
    ends = {folder_digest(tmp_path / f"{name}.out") for name in ("first", "second")}
    assert ends == {cluster.status()["digest"]} != {folder_digest(cluster.model)}
