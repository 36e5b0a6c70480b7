"""The vLLM engine behind the real API, and clients that keep it busy."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from dataclasses import dataclass

import httpx

from pulse_peers.http_server import serve_http
from pulse_peers.inference.app import create_app
from pulse_peers.inference.folder import write_export
from pulse_peers.inference.vllm.engine import VllmEngine
from pulse_peers.inference.vllm.weights import HostCopy
from pulse_swarm.models.chat import ChatTokenizer
from pulse_swarm.node.held_weights import HeldVersion


async def until(condition, seconds=120):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.005)


@dataclass
class Served:
    engine: VllmEngine
    client: httpx.AsyncClient

    async def apply(self, rounds, number):
        await asyncio.to_thread(self.engine.apply, [rounds[number].patch], number, rounds[number].digest)

    async def answered(self, replies, number):
        await until(lambda: any(round == number for round, _ in replies))


@asynccontextmanager
async def running_vllm(model, base, scratch, options=(), frozen=None):
    def export(out, weights, version):
        write_export(out, model, weights, [], "run", "m", *version)

    weights = {name: tensor.clone() for name, tensor in base.weights.items()}
    copy = HostCopy(weights, HeldVersion(0, base.digest), export, scratch)
    engine = VllmEngine(copy, ChatTokenizer(frozen or model), options, frozen)
    app = create_app(lambda: engine if engine.ready else None, lambda: 0, "m", None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with serve_http(app, listener, engine.close):
            await engine.start()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            async with httpx.AsyncClient(base_url=url, timeout=300) as client:
                yield Served(engine, client)


async def ask(client, prompt, stream=False, tokens=4):
    """The round and the text of a greedy reply, which must be whole and of one version."""
    body = {"model": "any", "prompt": prompt, "temperature": 0, "max_tokens": tokens, "stream": stream}
    response = (await client.post("/v1/completions", json=body)).raise_for_status()
    lines = response.text.split("\n\n")[:-1] if stream else [response.text, "data: [DONE]"]
    assert lines.pop() == "data: [DONE]"
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    number, digest = int(response.headers["x-pulse-round"]), response.headers["x-pulse-digest"]
    for chunk in chunks:
        assert (chunk["pulse"], chunk["model"]) == ({"round": number, "digest": digest}, "m")
        assert chunk["system_fingerprint"] == f"round-{number}-{digest}"
    assert chunks[-1]["choices"][0]["finish_reason"] in ("stop", "length")
    return number, "".join(chunk["choices"][0]["text"] for chunk in chunks)


@asynccontextmanager
async def clients_at_work(client, prompts):
    """One client a prompt asks again and again, every other one for streams. Yields the list of their replies."""
    replies, finished = [], asyncio.Event()

    async def work(prompt, stream):
        while not finished.is_set():
            replies.append(await ask(client, prompt, stream))

    async with asyncio.TaskGroup() as group:
        for i, prompt in enumerate(prompts):
            group.create_task(work(prompt, i % 2 == 1))
        yield replies
        finished.set()
