"""Measure the inference server over HTTP: throughput, time to first token, and the pause for an update."""

import argparse
import json
import socket
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import torch
import uvicorn

from pulse_peers.inference.app import create_app
from pulse_peers.inference.engine import Engine
from pulse_swarm import sync
from pulse_swarm.errors import PulseError
from pulse_swarm.models import hub
from pulse_swarm.models.devices import pick_device
from pulse_swarm.models.loading import compute_dtype, load_model
from pulse_swarm.sync.checkpoint import write_safetensors

# No two prompts start alike, so batching gains nothing from a shared prefix.
TOPICS = ("Rivers", "Bread", "Chess", "Music", "Glass", "Winter", "Maps", "Trains")
# The share of weights that one GRPO step changes at learning rate 3e-6.
STEP_DENSITY = 0.005
TARGET_SPEEDUP, TARGET_PAUSE_MS = 3.0, 50.0


@contextmanager
def serving(engine: Engine) -> Iterator[httpx.Client]:
    app = create_app(lambda: engine, lambda: 0, "bench", None)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        # asyncio leaves Nagle's algorithm on for a socket made this way, which delays replies by 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, timeout=600, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def stream(client: httpx.Client, topic: str, tokens: int) -> list[float]:
    """The seconds from sending a request to each of its tokens."""
    prompt = f"{topic} matter more than most people think, because"
    body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
    started = time.perf_counter()
    with client.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        times = [time.perf_counter() - started for line in response.iter_lines() if '"choices"' in line]
    if len(times) != tokens:
        raise SystemExit(f"A request gave {len(times)} tokens, not {tokens}.")
    return times


def load(client: httpx.Client, clients: int, tokens: int) -> tuple[float, float]:
    """Tokens a second, prompts included in the time, and the median seconds to the first token."""
    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        streams = list(pool.map(lambda topic: stream(client, topic, tokens), TOPICS[:clients]))
    return clients * tokens / (time.perf_counter() - started), statistics.median(s[0] for s in streams)


def moved(weights: Mapping[str, torch.Tensor], seed: int) -> dict[str, torch.Tensor]:
    """The weights with STEP_DENSITY of them, at random places, changed by one BF16 step."""
    generator, result = torch.Generator().manual_seed(seed), {}
    for name, tensor in weights.items():
        result[name] = tensor.clone()
        places = torch.randint(tensor.numel(), (int(tensor.numel() * STEP_DENSITY),), generator=generator)
        result[name].view(torch.int16).view(-1)[places] ^= 1
    return result


def updates(
    engine: Engine, weights: Mapping[str, torch.Tensor], scratch: Path, repeats: int
) -> dict[str, float]:
    pauses, preparations, copies = [], [], []
    patch, anchor = scratch / "patch", scratch / "anchor.safetensors"
    for number in range(1, repeats + 1):
        old, weights = weights, moved(weights, number)
        patch.write_bytes(sync.diff(old, weights).data)
        digest, started = sync.digest(weights), time.perf_counter()
        engine.apply([patch], number, digest)
        preparations.append(time.perf_counter() - started - engine.last_pause)
        pauses.append(engine.last_pause)
    with anchor.open("wb") as file:
        write_safetensors(file, weights)
    for _ in range(repeats):
        engine.replace(anchor, engine.round, engine.digest)
        copies.append(engine.last_pause)
    return {
        "patch_prepare_ms": 1000 * statistics.median(preparations),
        "patch_pause_ms": 1000 * statistics.median(pauses),
        "patch_pause_worst_ms": 1000 * max(pauses),
        "anchor_pause_ms": 1000 * statistics.median(copies),
    }


def measure(folder: Path, device: torch.device, tokens: int, repeats: int, scratch: Path) -> dict[str, float]:
    weights = hub.base_weights(folder, scratch)
    figures: dict[str, float] = {"threads": torch.get_num_threads()}
    with (
        closing(Engine(folder, weights, device, 0, sync.digest(weights))) as engine,
        serving(engine) as client,
    ):
        load(client, len(TOPICS), 2)
        # Alternating the two loads spreads a noisy machine's slow spells over both.
        runs = [{clients: load(client, clients, tokens) for clients in (1, 8)} for _ in range(repeats)]
        for clients in (1, 8):
            figures[f"tokens_per_second_{clients}"] = statistics.median(run[clients][0] for run in runs)
            figures[f"first_token_ms_{clients}"] = 1000 * statistics.median(run[clients][1] for run in runs)
        figures["speedup"] = figures["tokens_per_second_8"] / figures["tokens_per_second_1"]
        figures |= updates(engine, weights, scratch, repeats)
    reloads = []
    for _ in range(repeats):
        started = time.perf_counter()
        load_model(folder, device, compute_dtype(device))
        reloads.append(time.perf_counter() - started)
    figures["reload_ms"] = 1000 * statistics.median(reloads)
    figures["reload_over_patch_pause"] = figures["reload_ms"] / figures["patch_pause_ms"]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench_serve", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--device")
    parser.add_argument("--tokens", type=int, default=64, help="to generate for each request")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.repeats) < 1:
        parser.error("--tokens and --repeats must be 1 or more")
    name, device = arguments.model, pick_device(arguments.device)
    folder = Path(name) if Path(name).is_dir() else hub.download(name, hub.resolve_revision(name))
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(folder, device, arguments.tokens, arguments.repeats, Path(scratch))
    for key, value in figures.items():
        print(f"{key:26}{value:9.1f}")
    for target, met in (
        (f"8 clients get {TARGET_SPEEDUP:g} times the tokens of one", figures["speedup"] >= TARGET_SPEEDUP),
        (f"a patch pauses for under {TARGET_PAUSE_MS:g} ms", figures["patch_pause_ms"] < TARGET_PAUSE_MS),
    ):
        print(f"{'met' if met else 'MISSED'}: {target}")
    if arguments.json:
        arguments.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    try:
        main()
    except PulseError as error:
        raise SystemExit(str(error)) from None
