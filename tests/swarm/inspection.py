"""Looking at what peers have stored and served."""

import sqlite3
from contextlib import closing

import httpx
import msgpack
import torch
from transformers import AutoModelForCausalLM

from pulse_swarm import sync
from pulse_swarm.protocol.identity import peer_name


def commits(peer):
    """The peer's log as plain dicts, read the way the documented format says."""
    with closing(sqlite3.connect(f"file:{peer.home / 'log.sqlite'}?mode=ro", uri=True)) as log:
        rows = log.execute("SELECT data FROM certificates ORDER BY round").fetchall()
    return [msgpack.unpackb(data)[2]["commit"] for (data,) in rows]


def contributors(commit):
    return {peer_name(entry["peer"]) for entry in commit.get("entries", ())}


def round_of(output):
    """The round after which `amend` said that its change holds."""
    return int(output.split("after round ")[1].rstrip("."))


def folder_digest(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return sync.digest({name: weight.detach() for name, weight in model.named_parameters()}).hex()


def http(server):
    url = server.events("listening")[-1]["url"]
    return httpx.Client(base_url=url.removesuffix("/v1"), trust_env=False, timeout=60)
