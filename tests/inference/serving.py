"""A real server on loopback, versions to patch it with, and an independent reference."""

import queue
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import uvicorn
from openai import OpenAI
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from pulse_peers.inference.interface import Sampling
from pulse_swarm import sync


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


@contextmanager
def serve(app, api_key="none"):
    """Yield the official client, connected to `app`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # asyncio leaves Nagle's algorithm on for a socket made this way, which delays replies by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            with OpenAI(base_url=url, api_key=api_key, max_retries=0, timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


class Request:
    """A greedy request. A held one stops the engine's thread at its first token, until `release`."""

    def __init__(self, engine, tokens, prompt=(40, 41), hold=False, log=None):
        self._events, self._released, self._log = queue.SimpleQueue(), threading.Event(), log
        self.started, self.release = threading.Event(), self._released.set
        if not hold:
            self.release()
        self.cancel = engine.submit([prompt], Sampling(tokens, temperature=0, ignore_eos=True), self._listen)
        if hold:
            assert self.started.wait(120)

    def _listen(self, event):
        self.started.set()
        self._released.wait(120)
        if self._log is not None:
            self._log.append(self)
        self._events.put(event)

    def pieces(self):
        pieces = []
        while not pieces or pieces[-1].finish_reason is None:
            pieces.append(self._events.get(timeout=120))
            if isinstance(pieces[-1], Exception):
                raise pieces[-1]
        return pieces

    def text(self):
        return "".join(piece.text for piece in self.pieces())

    def rounds(self):
        return {piece.version.round for piece in self.pieces()}


def start_update(pool, engine, rounds, number):
    future = pool.submit(engine.apply, [rounds[number].patch], number, rounds[number].digest)
    wait_until(lambda: engine._scheduler._update is not None)
    return future


@dataclass
class Round:
    weights: dict
    digest: bytes
    patch: Path | None

    def anchor(self, folder):
        save_file(self.weights, folder / "anchor.safetensors")
        return folder / "anchor.safetensors"


def make_rounds(model, folder, count):
    """Round 0 is the model. Each later one moves 5% of the weights, far enough to change what it writes."""
    generator = torch.Generator().manual_seed(0)
    weights = load_file(model / "model.safetensors")
    rounds = [Round(weights, sync.digest(weights), None)]
    for number in range(1, count + 1):
        old, weights = weights, {}
        for name, tensor in old.items():
            moved = torch.rand(tensor.shape, generator=generator) < 0.05
            weights[name] = (tensor + moved * 0.3 * torch.randn(tensor.shape, generator=generator)).bfloat16()
        patch = folder / f"{number}.patch"
        patch.write_bytes(sync.diff(old, weights).data)
        rounds.append(Round(weights, sync.digest(weights), patch))
    return rounds


def reference_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, use_kernels=False)


def greedy(model, prompt, count):
    """The tokens that transformers' own generate gives."""
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return output[0, len(prompt) :].tolist()
