"""Has a release write its part of the corpus. It runs on that release's code and test harness, not on today's:

    mkdir /tmp/release && git archive COMMIT | tar -xC /tmp/release && cd /tmp/release
    export PYTHONPATH=$PWD:$PWD/kernels:$PWD/peers
    python -P CHECKOUT/tests/released/write_corpus.py CHECKOUT/tests/released/corpus/COMMIT

| file | content |
| --- | --- |
| folders.tar.xz | A stopped run's folder, its peers' homes, and a folder that `follow` wrote. |
| reported.json | What the release said of that run: its status, join codes and digests. |
| exported.json | For each round that the release can export, a SHA-256 of the tensors that it wrote. |
| last.patch | `patch diff` from the release's export of round 0 to its export of the last round. |

A file that exists is never written again. The first two files of 2e3239c are of a `pulse` run with one trainer, and
come from this script as it was in commit 26552b9.
"""

import hashlib
import json
import os
import shutil
import socket
import sys
import tarfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from tests.swarm.harness import Cluster
from tests.swarm.inspection import commits
from tests.tiny import tiny_tokenizer

CONFIG = """
lr = 0.004
inner_steps = 2
prompts_per_step = 4
max_new_tokens = 24
start_trainers = 2
slack_seconds = 10.0
min_round_seconds = 1.0
"""
STORED = ("run", "recorded", "first", "second", "server", "follower", "followed", "digits.jsonl")


def tensors_hash(folder):
    """Of a model folder's weights. It uses none of our code, so no release can change what it means."""
    tensors, found = load_file(folder / "model.safetensors"), hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        found.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        found.update(tensor.view(torch.uint8).numpy().tobytes())
    return found.hexdigest()


def write_inputs():
    """A random model of under 3,000 parameters, and tasks on which its babble is sometimes right."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {"vocab_size": len(tiny_tokenizer()), "bos_token_id": None, "eos_token_id": 0}
    config = LlamaConfig(**sizes, **tokens, tie_word_embeddings=True, initializer_range=0.1)
    LlamaForCausalLM(config).bfloat16().save_pretrained("speck")
    tiny_tokenizer().save_pretrained("speck")
    for name, place in (("digits.jsonl", -1), ("tens.jsonl", 0)):
        rows = [{"prompt": f"A digit of {number}?", "answer": str(number)[place]} for number in range(40)]
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    Path("config.toml").write_text(CONFIG)


def save_payloads(source, target):
    """Copy each payload before the peer prunes it."""
    target.mkdir()
    while True:
        for path in source.glob("[0-9a-f]" * 64):
            with suppress(OSError):
                os.link(path, target / path.name)
        time.sleep(0.2)


def run_swarm(cluster):
    """A run with default settings meets all that leaves a trace in its files.

    `recorded` is a copy of the run folder from before the rollback, with every payload that it ever held.
    """
    write_inputs()
    cluster.command("init", "run", "--config", "config.toml", "--model", "speck", "--task", "digits.jsonl")
    bootstrap, saved = cluster.bootstrap(), cluster.folder / "saved"
    threading.Thread(target=save_payloads, args=(cluster.run / "payloads", saved), daemon=True).start()
    codes = {
        "trainer": cluster.command("invite", "run", "--uses", 3),
        "inference": cluster.command("invite", "run", "--role", "inference", "--uses", 0),
    }
    cluster.command("keep", "run", "--pin", 2, "--every", 5, "--budget", "1MB")
    follower = cluster.add("follow", "follower", "--out", "followed", join=codes["inference"])
    server = cluster.add("serve", "server", "--evaluate-every", 2)
    cluster.until(lambda: follower.round == server.round == 0)
    trainers = [
        cluster.add("train", name, "--name", name, join=codes["trainer"]) for name in ("first", "second")
    ]
    cluster.advance(2, *trainers)
    cluster.command("amend", "run", "--lr", 0.002)
    cluster.until(lambda: any("snapshot" in commit for commit in commits(bootstrap)))
    cluster.advance(2, *trainers)
    assert [trainer.stop() for trainer in trainers] == [0, 0]
    cluster.until(lambda: (status := cluster.status())["sealed_round"] == status["round"])
    assert bootstrap.stop() == 0
    recorded_round = len(commits(bootstrap))
    shutil.copytree(cluster.run, "recorded")
    shutil.copytree(saved, "recorded/payloads", dirs_exist_ok=True)

    for peer in (bootstrap, *trainers):
        peer.start()
    cluster.advance(1, *trainers)
    cluster.command("amend", "run", "--rollback", 5)
    cluster.advance(1, *trainers)
    Path("next.toml").write_text('task = "tens.jsonl"')
    cluster.command("amend", "run", "--config", "next.toml")
    cluster.advance(2, *trainers, follower)
    assert follower.stop() == 0
    cluster.advance(3, *trainers, server)
    assert [trainer.stop() for trainer in trainers] == [0, 0]
    time.sleep(25)  # for the last reports to arrive, and the payloads that nothing needs to be pruned
    status = cluster.status()
    assert server.stop() == bootstrap.stop() == 0
    keys = ("run", "round", "sealed_round", "snapshot_round", "lr", "task", "best", "kept", "contributors")
    return {key: status[key] for key in (*keys, "keeping", "rounds")} | {
        "trainer": trainers[0].id,
        "followed_round": follower.round,
        "recorded_round": recorded_round,
        "codes": codes,
        "digests": dict(sorted(cluster.digests().items())),
    }


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def write_folders(cluster, corpus):
    reported = run_swarm(cluster)
    private = [str(cluster.folder), sys.prefix, f"{Path.home()}/", f"/{socket.gethostname()}/"]
    for path in (path for name in STORED for path in Path(name).rglob("*") if path.is_file()):
        assert not [text for text in private if text.encode() in path.read_bytes()], path
    (corpus / "reported.json").write_text(json.dumps(reported, indent=1) + "\n")
    with tarfile.open(corpus / "folders.tar.xz", "w:xz") as archive:
        for name in STORED:
            archive.add(name, filter=anonymous)


def write_exports(cluster, corpus):
    with tarfile.open(corpus / "folders.tar.xz") as archive:
        archive.extractall("stored", filter="data")
    last, exported = json.loads((corpus / "reported.json").read_text())["sealed_round"], {}
    for round in range(last + 1):
        if cluster.spawn("export", "stored/run", "--round", round, "--out", f"round-{round}").wait() == 0:
            exported[round] = tensors_hash(Path(f"round-{round}"))
    cluster.command("patch", "diff", "round-0", f"round-{last}", "-o", corpus / "last.patch")
    (corpus / "exported.json").write_text(json.dumps(exported, indent=1) + "\n")


def main(corpus):
    corpus.mkdir(exist_ok=True)
    with TemporaryDirectory() as folder, Cluster(folder, None) as cluster:
        os.chdir(folder)  # so that the run knows its model and task by their names alone
        if not (corpus / "folders.tar.xz").exists():
            write_folders(cluster, corpus)
        if not (corpus / "exported.json").exists():
            write_exports(cluster, corpus)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
