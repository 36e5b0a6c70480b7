"""`python -m tests.released.write_corpus` has the release write this folder's data. That is never needed again."""

import json
import subprocess
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from pulse_swarm.node.joining import Listening
from pulse_swarm.storage.home import Home
from tests.released.outputs import WATCHED, outputs
from tests.released.release import HERE, released_peers, released_python
from tests.released.surface import key_paths
from tests.swarm.harness import Cluster
from tests.swarm.inspection import commits
from tests.tiny import make_tiny_model, tiny_tokenizer

PORT = 19731  # the stored join codes name it, so it lies outside the ports that peers and connections draw
CONFIG = """
lr = 0.004
inner_steps = 2
prompts_per_step = 4
max_new_tokens = 24
slack_seconds = 2.0
min_round_seconds = 1.0
"""


def write_inputs(folder):
    """A random model of under 3,000 parameters, and a task on which its babble is sometimes right."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    tokens = {"vocab_size": len(tiny_tokenizer()), "bos_token_id": None, "eos_token_id": 0}
    config = LlamaConfig(**sizes, **tokens, tie_word_embeddings=True, initializer_range=0.1)
    LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "speck")
    tiny_tokenizer().save_pretrained(folder / "speck")
    rows = [{"prompt": f"Last digit of {number}?", "answer": str(number % 10)} for number in range(40)]
    (folder / "digits.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "config.toml").write_text(CONFIG)


def run_swarm(cluster):
    write_inputs(cluster.folder)
    cluster.command("init", "run", "--config", "config.toml", "--model", "speck", "--task", "digits.jsonl")
    Home(cluster.run).save("port", Listening(port=PORT))
    bootstrap = cluster.bootstrap()
    codes = {
        "trainer": cluster.command("invite", "run", "--uses", 2),
        "inference": cluster.command("invite", "run", "--role", "inference", "--uses", 0),
    }
    follower = cluster.add("follow", "follower", "--out", "followed", join=codes["inference"])
    server = cluster.add("serve", "server", "--evaluate-every", 1, *WATCHED)
    cluster.until(lambda: follower.round == server.round == 0)
    trainer = cluster.add("train", "trainer", *WATCHED, join=codes["trainer"])
    cluster.until(lambda: trainer.round >= 1, 400)
    cluster.command("amend", "run", "--lr", 0.002)
    shown = outputs(cluster, bootstrap, trainer, server)
    cluster.until(lambda: any("snapshot" in commit for commit in commits(bootstrap)))
    assert follower.stop() == 0
    cluster.advance(2, trainer)
    assert trainer.stop() == server.stop() == 0
    status = cluster.status()
    assert bootstrap.stop() == 0
    expected = {key: status[key] for key in ("run", "round", "sealed_round", "snapshot_round", "lr")}
    expected |= {"trainer": trainer.id, "followed_round": follower.round, "codes": codes}
    return expected | {"digests": dict(sorted(cluster.digests().items()))}, shown


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
    return member


def one_entry_a_line(value, depth):
    if not depth or not isinstance(value, dict):
        return json.dumps(value)
    entries = (f"{json.dumps(key)}: {one_entry_a_line(item, depth - 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(entries) + "\n}"


def main(folder):
    with released_python("schemas.py") as script:
        (HERE / "schemas.json").write_text(script.stdout.read())
    with released_python("surface.py") as script:
        surface = json.load(script.stdout)
    with released_peers() as released, Cluster(folder, None) as cluster:
        cluster.peer_kind = released
        expected, shown = run_swarm(cluster)
    demo = [
        "demo",
        "--model",
        make_tiny_model(folder / "tiny"),
        "--lr",
        "1e-3",
        "--rounds",
        "1",
        "--json",
        "demo.json",
    ]
    with released_python("-m", "pulse_peers", *demo, cwd=folder, stderr=subprocess.STDOUT) as script:
        print(script.stdout.read())
    shown["demo"] = key_paths(json.loads((folder / "demo.json").read_text()))
    surface |= {name: sorted(keys) for name, keys in shown.items()}
    (HERE / "surface.json").write_text(one_entry_a_line(surface, 2) + "\n")
    (HERE / "corpus.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(HERE / "corpus.tar.xz", "w:xz") as archive:
        for name in ("run", "trainer", "follower", "followed", "digits.jsonl"):
            archive.add(folder / name, name, filter=anonymous)


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        main(Path(temporary))
