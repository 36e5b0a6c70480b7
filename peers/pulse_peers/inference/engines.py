"""Opening the engine that `serve` runs. Each refuses what it can't do before the model is fetched."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pulse_peers.inference.folder import write_export
from pulse_peers.inference.vllm import process
from pulse_peers.inference.vllm.engine import VllmEngine
from pulse_peers.inference.vllm.weights import HostCopy
from pulse_swarm.models import adapters
from pulse_swarm.node import memory
from pulse_swarm.node.base_model import BaseModel, fetch_base_model, fetch_whole_model
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.node.process import compute
from pulse_swarm.node.swarm import Swarm
from pulse_swarm.sync import Weights

if TYPE_CHECKING:
    from pulse_peers.inference.engine import Engine


async def _fetch(swarm: Swarm) -> tuple[BaseModel, Path, Path | None]:
    """What the run trains, the folder of the model to load, and that of the LoRA adapter if the run trains one."""
    base = await fetch_base_model(swarm)
    if not swarm.run.spec.adapts:
        return base, base.folder, None
    frozen, out = await fetch_whole_model(swarm), base.cache.absolute() / "adapted"
    return base, await compute(adapters.base_folder_for, base.folder, frozen.folder, out), base.folder


@dataclass(frozen=True)
class BuiltIn:
    device_name: str | None
    max_gpu_memory: int | None

    async def open(self, swarm: Swarm) -> "tuple[BaseModel, Engine]":
        model = swarm.run.spec.whole_model
        device = memory.choose_device(self.device_name, self.max_gpu_memory, model.parameters)
        memory.require_room_to_serve(model.parameters, memory.Room.for_peer(swarm, "inference", device))
        (base, folder, adapter), digest = await _fetch(swarm), swarm.run.spec.model.digest

        def free_memory() -> int:
            return memory.Room.here(device, swarm.home.path).device

        def load() -> "Engine":
            from pulse_peers.inference.engine import Engine

            return Engine(folder, base.weights(), device, 0, digest, None, free_memory, adapter)

        return base, await compute(load)


@dataclass(frozen=True)
class Vllm:
    options: Sequence[str]
    rollouts: bool

    def __post_init__(self) -> None:
        process.check(self.options)

    async def open(self, swarm: Swarm) -> tuple[BaseModel, VllmEngine]:
        from pulse_swarm.models.chat import ChatTokenizer

        spec, (base, folder, adapter) = swarm.run.spec, await _fetch(swarm)
        tokenizer, weights = await compute(lambda: (ChatTokenizer(folder), base.weights()))

        def export(out: Path, weights: Weights, version: HeldVersion) -> None:
            write_export(out, base.folder, weights, [], "", spec.model.name, *version, base=base.weights())

        options = list(self.options)
        if tokenizer.options:
            options[:0] = ["--default-chat-template-kwargs", json.dumps(tokenizer.options)]
        if self.rollouts and spec.settings.temperature != 1:  # vLLM's default is from before the temperature
            options.append("--logprobs-mode=processed_logprobs")
        copy = HostCopy(weights, HeldVersion(0, spec.model.digest), export, base.cache.absolute() / "vllm")
        return base, VllmEngine(copy, tokenizer, options, folder if adapter else None)
