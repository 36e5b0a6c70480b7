"""The keys and names that a running swarm's peers give to programs."""

import json
import re
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.released.surface import key_paths
from tests.swarm.inspection import http

WATCHED = ("--prometheus", 0)
_EVENTS = ("commit", "trained", "applied", "listening", "evaluated")
_QUESTION = {"max_tokens": 2, "temperature": 0}


def released(part):
    return json.loads(Path(__file__).with_name("surface.json").read_text())[part]


def get(url):
    return httpx.get(url, trust_env=False, timeout=60).raise_for_status()


def _prometheus_names(peer):
    text = get(re.findall(r"Prometheus metrics are at (\S+)", peer.log)[-1]).text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return {" ".join([s.name, *sorted(s.labels)]) for s in samples if s.name.startswith("pulse_swarm")}


def _api_keys(server):
    with http(server) as client:
        replies = {path: client.get(path) for path in ("/health", "/v1/models")}
        asked = _QUESTION | {"model": replies["/v1/models"].json()["data"][0]["id"]}
        replies["/v1/models/{name}"] = client.get(f"/v1/models/{asked['model']}")
        replies["/v1/completions"] = client.post("/v1/completions", json=asked | {"prompt": "1"})
        chat = asked | {"messages": [{"role": "user", "content": "1"}]}
        replies["/v1/chat/completions"] = client.post("/v1/chat/completions", json=chat)
    return {
        key
        for path, reply in replies.items()
        for key in key_paths(reply.raise_for_status().json(), f"{path} ")
    }


def outputs(cluster, bootstrap, trainer, server):
    """The trainer and the server were started with `WATCHED`, and the server evaluates."""
    dashboard = cluster.spawn("dashboard", cluster.join, "--port", 0)
    (url,) = cluster.until(lambda: re.findall(r"dashboard is at (http://[\d.:]+)", dashboard.log))
    assert "<title>" in get(f"{url}/").text
    cluster.until(lambda: trainer.events("trained") and server.events("evaluated"))

    def shown():
        keys = key_paths(httpx.get(f"{url}/status.json", trust_env=False, timeout=60).json())
        nested = {"peers.score.round", "peers.phase_seconds.steps", "rounds.phase_seconds.steps"}
        return nested <= keys and keys

    found = {"dashboard": cluster.until(shown), "status": key_paths(cluster.status()), "metrics": set()}
    dashboard.stop()
    for role, peer in {"bootstrap": bootstrap, "trainer": trainer, "server": server}.items():
        for event in peer.events(*_EVENTS):
            found["metrics"] |= key_paths(event, f"{role} {event['event']} ")
    found["prometheus"] = _prometheus_names(trainer) | _prometheus_names(server)
    return found | {"api": _api_keys(server)}
