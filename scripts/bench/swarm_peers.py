"""Real bootstraps and trainers of a dithered run, whose steps take a set time and move the weights at random."""

import asyncio
import random
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO, cast

import psutil
import torch
from network_lab import SERVER_IP, Orders
from torch import Tensor

from pulse_peers.bootstrap import bootstrap
from pulse_swarm.net.options import Options
from pulse_swarm.node.base_model import fetch_base_model
from pulse_swarm.node.config import PeerConfig, read_join
from pulse_swarm.node.process import compute
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.protocol.addresses import Address
from pulse_swarm.telemetry.metrics import Metrics
from pulse_swarm.trainer.building import build_trainer
from pulse_swarm.trainer.interfaces import Step

LR = 5e-6
SLACK = 1 << 20  # entries of noise beyond the model's, so that each step can take another stretch


def make_movements(parameters: int) -> tuple[Tensor, Tensor]:
    """A direction that all trainers share and a pool of noise, sized to send about what the demo's trainers do."""
    generator = torch.Generator().manual_seed(0)
    shared, noise = (torch.randn(parameters + extra, generator=generator) for extra in (0, SLACK))
    return 0.15 * LR * shared, 0.5 * LR * noise


class PacedSteps:
    """Waits as a trainer does for its GPU, so that many fit on a few cores."""

    def __init__(self, base: Mapping[str, Tensor], movements: tuple[Tensor, Tensor], seconds: float) -> None:
        self.weights = {name: tensor.float() for name, tensor in base.items()}
        self._movements, self._seconds = movements, seconds
        self._random = random.Random(secrets.randbits(62))
        self.taken = 0

    def load(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.copy_(weights[name])

    def begin_round(self, lr: float) -> None:
        pass

    async def take(self, give_up: Callable[[], bool]) -> Step:
        await asyncio.gather(asyncio.sleep(self._seconds), compute(self._move))
        return Step()

    async def hand_over(self) -> None:
        pass

    def _move(self) -> None:
        (shared, noise), start = self._movements, self._random.randrange(SLACK)
        moves = (
            each.tensor_split(len(self.weights)) for each in (shared, noise[start : start + len(shared)])
        )
        for weight, common, own in zip(self.weights.values(), *moves, strict=True):
            weight.add_(common).add_(own)
        self.taken += 1

    def save_optimizer(self, file: BinaryIO) -> None:
        pass

    def load_optimizer(self, path: Path) -> None:
        pass


class RoundLog(Metrics):
    """Keeps each round's figures, with the peer's running totals."""

    def __init__(self) -> None:
        super().__init__()
        self.rounds: dict[int, dict[str, Any]] = {}

    def write(self, event: str, **figures: Any) -> None:
        super().write(event, **figures)
        if event in ("trained", "commit", "verified"):
            assert self._swarm
            traffic, me = self._swarm.client.traffic, psutil.Process()
            cpu = sum(sum(process.cpu_times()[:2]) for process in (me, *me.children()))
            totals = {"at": time.monotonic(), "out": traffic.sent, "in": traffic.received, "cpu": cpu}
            swarm = cast(Swarm, self._swarm)
            totals |= {"payloads out": swarm.transfer.sent, "payloads in": swarm.mesh.received.total()}
            if event == "verified" and (version := swarm.history.version(figures["round"])):
                totals["missed"] = len(version.missed)
            self.rounds.setdefault(figures["round"], {}).update(figures | totals)


async def server(orders: Orders, folder: Path) -> None:
    log, options = RoundLog(), Options(listen=(Address("ip4", SERVER_IP, 4001),))
    running = asyncio.create_task(bootstrap(folder, None, options, log))
    while not (folder / "join.txt").exists() and not running.done():
        await asyncio.sleep(0.1)
    orders.reply(running.result() if running.done() else None)
    async for _ in orders:
        orders.reply(log.rounds)
    running.cancel()
    await asyncio.wait([running])


async def trainer(
    orders: Orders, run: Path, home: Path, movements: tuple[Tensor, Tensor], step_seconds: float
) -> None:
    log = RoundLog()
    async with PeerConfig(read_join(str(run)), home, metrics=log).join("trainer") as swarm:
        base = await fetch_base_model(swarm)
        steps = PacedSteps(base.weights(), movements, step_seconds)
        trainer = await build_trainer(swarm, base, steps, torch.device("cpu"), "host", log)
        agree = trainer._agree

        async def timed(offer: Any) -> Any:
            started, round = time.monotonic(), trainer.exchange.round + 1
            commit = await agree(offer)
            log.rounds.setdefault(round, {})["exchange_seconds"] = time.monotonic() - started
            return commit

        trainer._agree = timed  # type: ignore[method-assign]
        await swarm.require_sync()
        orders.reply(None)
        async for _ in orders:
            await trainer.run()
            orders.reply(log.rounds)
