"""Runs the demo: found a run, start its peers, and measure the model through the inference peer's API."""

import asyncio
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import httpx

from pulse_peers.demo import metrics
from pulse_peers.demo.children import Child
from pulse_peers.organiser.config import Config, load_config
from pulse_peers.organiser.founding import found_run
from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.listening import LOOPBACK, Listener, url_of
from pulse_swarm.models.devices import pick_device
from pulse_swarm.node.config import PeerConfig, read_join
from pulse_swarm.tasks.task import Example, Task, load_task

T = TypeVar("T")

TRAINERS = 2
CLIENTS = 32
STALL_SECONDS = 900.0
EVALUATE_EVERY = 5  # rounds; a scoring takes as long as a round
# The slack keeps both trainers in every round on a busy machine, and the floor lets the inference peer
# apply each version of a very small model by itself.
SETTINGS = {"inner_steps": 4, "start_trainers": TRAINERS, "slack_seconds": 60.0, "min_round_seconds": 1.0}
# On a CPU a step's cost is its prompts; further samples of one are nearly free.
SETTINGS |= {"prompts_per_step": 8, "group_size": 16}

say = partial(print, flush=True)


class Demo:
    def __init__(self, folder: Path, dashboard: bool, device: str | None) -> None:
        self._device = ["--device", device] if device else []
        # Trainers that start together would each count the same free GPU memory as their own.
        self._placing = ["--outer-state", "host"] if pick_device(device).type == "cuda" else []
        self._folder, self._wants_dashboard = folder, dashboard
        self.dashboard: asyncio.Task[None] | None = None
        self.children: list[Child] = []
        self._cores = (
            len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        )

    def _start(self, name: str, threads: int, *arguments: object) -> Child:
        self.children.append(child := Child(name, self._folder, arguments, threads))
        return child

    def _join(self, name: str, threads: int, *arguments: object) -> Child:
        return self._start(
            name, threads, *arguments, *self._device, "--home", self._folder / name, "--name", name
        )

    async def _show(self, join: Path) -> None:
        from pulse_peers.monitor.watching.dashboard import serve_dashboard

        with Listener(LOOPBACK, 0, "port").bind() as listening:
            say(f"The dashboard is at {url_of(listening)}")
            await serve_dashboard(PeerConfig(read_join(str(join)), self._folder / "dashboard"), listening)

    async def close(self) -> None:
        for child in self.children:
            child.kill()
        if self.dashboard:
            self.dashboard.cancel()
            await asyncio.wait([self.dashboard])

    async def _wait(self, what: str, result: Callable[[], T | None]) -> T:
        deadline = time.monotonic() + STALL_SECONDS
        while not (value := result()):
            for child in self.children:
                child.check()
            if self.dashboard and self.dashboard.done():
                self.dashboard.result()
            if time.monotonic() > deadline:
                raise PulseError(f"gave up waiting for {what}; free some cores and memory, and try again")
            await asyncio.sleep(0.2)
        return value

    async def run(self, config: Config) -> dict[str, Any]:
        say(f"Founding a run on {config.model}")
        folder = self._folder / "run"
        run = found_run(folder, config)
        parameters, task, join = run.spec.model.parameters, load_task(config.task), folder / "join.txt"
        say("Starting a bootstrap and an inference peer")
        self._start("bootstrap", 1, "bootstrap", folder, "--name", "bootstrap")
        await self._wait("the bootstrap", join.exists)
        flags: list[object] = ["--port", 0]
        if self._wants_dashboard:
            self.dashboard = asyncio.create_task(self._show(join))
            flags += ["--evaluate-every", min(EVALUATE_EVERY, max(1, config.rounds // 2))]
        server = self._join("inference peer", self._cores, "serve", join, *flags)
        await self._wait("the inference peer", lambda: server.events("applied"))
        url = server.events("listening")[0]["url"]
        before = await _accuracy(url, run.spec.model.name, task)
        say(f"Held-out accuracy before training: {before:.2f}\nStarting {TRAINERS} trainers\n")
        share = max(1, self._cores // TRAINERS)
        trainers = [
            self._join(f"trainer {seed}", share, "train", join, "--seed", seed, *self._placing)
            for seed in range(1, TRAINERS + 1)
        ]
        say(metrics.HEADER)
        rounds = []
        for number in range(1, config.rounds + 1):
            rounds.append(
                await self._wait(f"round {number}", partial(metrics.gather, number, trainers, server))
            )
            say(rounds[-1].row(parameters))
        after = await _accuracy(url, run.spec.model.name, task)
        say(f"\nHeld-out accuracy: {before:.2f} before, {after:.2f} after")
        outside = metrics.outside_steps(trainers)
        say(f"Time outside steps: {outside:.1%}")
        return {
            "version": 1,
            "accuracy_before": before,
            "accuracy_after": after,
            "outside_steps": outside,
            "parameters": parameters,
            "rounds": [asdict(round) for round in rounds],
        }


async def _accuracy(url: str, model: str, task: Task) -> float:
    room = asyncio.Semaphore(CLIENTS)

    async def score(client: httpx.AsyncClient, example: Example) -> float:
        request = {
            "model": model,
            "messages": example.conversation(),
            "continue_final_message": bool(example.prefill),
            "max_tokens": task.max_new_tokens,
            "temperature": 0,
        }
        async with room:
            response = (await client.post(f"{url}/chat/completions", json=request)).raise_for_status()
        return task.reward(example, response.json()["choices"][0]["message"]["content"])

    try:
        async with httpx.AsyncClient(timeout=300, trust_env=False) as client:
            return fmean(await asyncio.gather(*(score(client, example) for example in task.held_out())))
    except httpx.HTTPError as error:
        raise PulseError(f"the inference peer did not answer: {str(error).splitlines()[:1]}") from None


async def run_demo(
    rounds: int, model: str | None, lr: float, json_file: Path | None, dashboard: bool, device: str | None
) -> dict[str, Any]:
    config = load_config(None, {"model": model, "rounds": rounds, "lr": lr, **SETTINGS})
    if json_file and (json_file.is_dir() or not json_file.absolute().parent.is_dir()):
        raise PulseError(f"cannot write {json_file}; name a file in a folder that exists")
    os.environ.pop("PULSE_SWARM_API_KEY", None)
    with TemporaryDirectory(prefix="pulse-swarm-demo-") as folder:
        demo = Demo(Path(folder), dashboard, device)
        try:
            result = await demo.run(config)
            if json_file:
                write_atomically(json_file, json.dumps(result, indent=2).encode())
            if split := [row["round"] for row in result["rounds"] if len(set(row["digests"].values())) > 1]:
                raise PulseError(f"peers held different weights in round {split[0]}; please report this")
            if demo.dashboard and sys.stdout.isatty():  # a script is not kept waiting
                say("The dashboard stays up until Ctrl-C")
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(demo.dashboard)
        finally:
            await demo.close()
    return result
