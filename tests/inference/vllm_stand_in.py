"""A stand-in for `vllm serve`, with its routes and its stacked matrices. The real one is in tests/outside.

Its answer is a hash of the weights that it holds. Like vLLM it caches by prompt until it is paused, and
reloads only while it is paused, as on a full GPU.
"""

import argparse
import asyncio
import hashlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import torch
import uvicorn
from safetensors.torch import load_file
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from pulse_peers.inference.vllm.worker import PulseWorker

STACKS = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}


def stacked(weights):
    weights = {name: tensor.clone() for name, tensor in weights.items()}
    for stack, members in STACKS.items():
        for name in [name for name in weights if members[0] in name]:
            parts = [weights.pop(name.replace(members[0], member)) for member in members]
            weights[name.replace(members[0], stack)] = torch.cat(parts)
    embeddings = weights["model.embed_tokens.weight"]
    padded = torch.cat([embeddings, embeddings.new_zeros(5, embeddings.shape[1])])
    return weights | {"model.embed_tokens.weight": padded, "lm_head.weight": padded}


def answer_of(parameters):
    data = b"".join(parameters[name].view(torch.uint8).numpy().tobytes() for name in sorted(parameters))
    return hashlib.sha256(data).hexdigest()


class Worker(PulseWorker):
    def __init__(self, parameters, model_type="llama", quantization=None, workers=1):
        self.parameters = parameters
        model = SimpleNamespace(
            packed_modules_mapping=STACKS, named_parameters=lambda **_: self.parameters.items()
        )
        self.model_runner = SimpleNamespace(get_model=lambda: model)
        self.vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(
                hf_config=SimpleNamespace(model_type=model_type), quantization=quantization
            ),
            parallel_config=SimpleNamespace(world_size=workers, data_parallel_size=1),
            speculative_config=None,
        )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--uds")
    options = parser.parse_known_args()[0]

    def load():
        return stacked(load_file(options.folder / "model.safetensors"))

    def reload_weights():
        assert worker.paused
        worker.parameters.update(load())

    worker, cache = Worker(load()), {}
    worker.paused, worker.reload_weights = False, reload_weights
    worker.damage = lambda: worker.parameters["model.norm.weight"].neg_().tolist()
    worker.environment = lambda: dict(os.environ)

    async def call(request):
        body = await request.json()
        return JSONResponse({"results": [getattr(worker, body["method"])(*body["args"])]})

    async def pause(request):
        worker.paused = request.url.path == "/pause"
        if worker.paused:
            cache.clear()
        return JSONResponse({})

    async def complete(request):
        body = await request.json()
        assert not worker.paused
        if body["max_tokens"] < 1:
            return JSONResponse({"error": {"message": "too few tokens"}}, 400)
        start = cache.setdefault(body["prompt"], answer_of(worker.parameters))[:32]

        def chunk(text, reason):
            return {"model": body["model"], "choices": [{"text": text, "finish_reason": reason}]}

        async def rest():
            await asyncio.sleep(0.005 * body["max_tokens"])
            return answer_of(worker.parameters)[32:]

        async def events():
            yield f"data: {json.dumps(chunk(start, None))}\n\n"
            yield f"data: {json.dumps(chunk(await rest(), 'length'))}\n\ndata: [DONE]\n\n"

        if body["stream"]:
            return StreamingResponse(events(), media_type="text/event-stream")
        return JSONResponse(chunk(start + await rest(), "length"))

    posts = {"/collective_rpc": call, "/pause": pause, "/resume": pause, "/v1/completions": complete}
    routes = [Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()]
    app = Starlette(routes=[*routes, Route("/health", lambda _: JSONResponse({}))])
    uvicorn.run(app, uds=options.uds, log_level="critical", timeout_graceful_shutdown=0)
