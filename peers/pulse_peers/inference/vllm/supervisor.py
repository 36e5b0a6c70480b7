"""Keeps a vLLM server running with the same weights as our copy in host memory. It runs on the event loop."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import httpx

from pulse_peers.inference.interface import UnavailableError
from pulse_peers.inference.vllm.gate import Gate
from pulse_peers.inference.vllm.process import VllmError, VllmProcess, lora_options
from pulse_peers.inference.vllm.weights import HostCopy
from pulse_peers.inference.vllm.worker import hash_parts
from pulse_swarm.concurrency import retry
from pulse_swarm.errors import PulseError
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.sync import PreparedPatch

log = logging.getLogger(__name__)

RESTARTING = "vLLM has stopped, and is being started again. Try again shortly."
# Checking vLLM's weights reads them all, so after a check that took a second the next is due ten seconds later.
REST_PER_CHECK = 10


class Supervisor:
    def __init__(self, copy: HostCopy, options: Sequence[str], frozen: Path | None = None) -> None:
        """If the weights are a LoRA adapter, `frozen` is the folder of the model that it adapts."""
        self.version: HeldVersion | None = None
        """What vLLM holds, or None while it must not be asked."""
        self.in_place = False
        self.process: VllmProcess | None = None
        self._copy, self._shapes = copy, {name: tensor.shape for name, tensor in copy.weights.items()}
        self._options, self._frozen = [*lora_options(self._shapes), *options] if frozen else options, frozen
        self._gate, self._changing = Gate(), asyncio.Lock()
        self._trusted = True  # no check has failed
        self._next_check = 0.0

    @asynccontextmanager
    async def request(self) -> AsyncIterator[tuple[httpx.AsyncClient, HeldVersion]]:
        async with self._gate.request():
            if self.process is None or self.version is None:
                raise UnavailableError(RESTARTING)
            try:
                yield self.process.client, self.version
            except httpx.HTTPError:
                raise UnavailableError(RESTARTING) from None

    async def start(self) -> None:
        async with self._changing:
            await self.stop()
            await asyncio.to_thread(self._copy.remove)  # the disk may have room for only one
            await asyncio.to_thread(self._copy.write_folder)
            log.info("starting vLLM at round %d", self._copy.version.round)
            self.process = VllmProcess(self._copy.folder, self._options, self._frozen)
            await self.process.start()
            reason = await self._reason_to_reload(self.process)
            self.in_place = not reason
            log.info("vLLM will %s", f"reload at each update: {reason}" if reason else "be patched in place")
            self.version = self._copy.version

    async def supervise(self) -> None:
        """Start vLLM again whenever it ends. Raises PulseError if it won't start."""
        while True:
            if self.process:
                await self.process.ended()
            self.version = None
            log.warning("vLLM has stopped")
            warn = partial(log.warning, "%s")
            await retry(self.start, PulseError, seconds=10, longest=20, attempts=3, on_error=warn)

    async def stop(self) -> None:
        self.version = None
        if self.process:
            await self.process.stop()

    async def update(
        self, version: HeldVersion, write: Callable[[], object], patch: PreparedPatch | None
    ) -> None:
        """`write` takes the host's copy to `version`. If vLLM can't follow, it is restarted from that copy."""
        async with self._changing:
            await asyncio.to_thread(write)
            self._copy.version = version
            if self.process is None or self.version is None:
                return
            try:
                await self._bring_up_to_date(self.process, patch)
            except (PulseError, OSError) as error:
                log.warning("vLLM could not be brought to round %d: %s", version.round, error)
                await self.stop()

    async def verify(self, process: VllmProcess) -> bool:
        """Whether vLLM computes with the bits of the host's copy, which has the sealed digest."""
        started = time.monotonic()
        for parts in self._copy.parts():
            ours = await asyncio.to_thread(hash_parts, self._copy.weights, parts)
            if await process.call("pulse_hash", json.dumps(parts)) != {"hash": ours}:
                return False
        self._next_check = time.monotonic() + REST_PER_CHECK * (time.monotonic() - started)
        log.info("vLLM holds the sealed bits of round %d", self._copy.version.round)
        return True

    async def _bring_up_to_date(self, process: VllmProcess, patch: PreparedPatch | None) -> None:
        copy = self._copy
        if self.in_place:
            await asyncio.to_thread(copy.write_changes, patch)
        else:
            log.info("reloading vLLM for round %d", copy.version.round)
            await asyncio.to_thread(copy.write_folder)
        async with self._gate.update():
            try:
                async with process.paused():
                    await (
                        process.call("pulse_write", str(copy.changes)) if self.in_place else process.reload()
                    )
            except BaseException:
                self.version = None  # before the gate opens on half a version
                raise
            self.version = self.version and copy.version  # unless it has crashed meanwhile
        if self.in_place and time.monotonic() >= self._next_check and not await self.verify(process):
            self._trusted = False
            raise VllmError("its weights are not the sealed ones")

    async def _reason_to_reload(self, process: VllmProcess) -> str | None:
        """None if patches can be written straight into vLLM's tensors."""
        if self._frozen:
            return "it packs a LoRA adapter in its own way"
        if not self._trusted:
            return "a patch has gone wrong"
        if obstacle := (await process.call("pulse_locate", json.dumps(self._shapes))).get("obstacle"):
            return str(obstacle)
        return None if await self.verify(process) else "it changes the weights as it loads them"
