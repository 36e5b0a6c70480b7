"""One vLLM server. Its control routes run any worker method, so it listens only on a socket file of our own."""

import asyncio
import os
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import httpx

from pulse_swarm.errors import PulseError

MODEL = "pulse"  # what requests ask for: the whole model, or the adapter
_CALL_SECONDS, _STOP_SECONDS = 1800, 10
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM can be given
# A request that leaves them out gets the same sampling settings as from the built-in engine.
_DEFAULTS = ("--generation-config=vllm", "--disable-uvicorn-access-log")
# These would open another way in, or load other weights than the run's.
_OURS = (
    "--api-key --config --grpc --grpc-port --headless --host --load-format --model --port --root-path "
    "--served-model-name --ssl-certfile --ssl-keyfile --uds --worker-extension-cls"
)


class VllmError(PulseError):
    """vLLM did not start, or did not do as told. Its weights are then of no known version."""


def check(options: Sequence[str]) -> None:
    for option in options:
        name = option.partition("=")[0].replace("_", "-")
        if len(name) > 2 and any(ours.startswith(name) for ours in _OURS.split()):  # it takes abbreviations
            raise PulseError(
                f"vLLM's {name} can't be given: `serve` chooses the model, and answers at its own --host and --port"
            )
        # Such connectors say that they have cleared their cache, and have not.
        if name.startswith("--kv-tr") or option.rpartition("=")[2] == "lmcache":
            raise PulseError(f"vLLM's {name} can't be given: an outside KV cache would outlive its weights")
    if find_spec("vllm") is None:
        raise PulseError("--engine vllm needs vLLM in this environment; run `pip install vllm==0.35.*`")


def lora_options(shapes: Mapping[str, Sequence[int]]) -> list[str]:
    """For an adapter with these tensors. Unless its layers are named, vLLM skips lm_head and any it can't adapt."""
    rank = max(shape[0] for name, shape in shapes.items() if ".lora_A." in name)
    limit = next((limit for limit in _LORA_RANKS if limit >= rank), rank)
    layers = sorted({name.split(".")[-3] for name in shapes})
    return ["--enable-lora", "--lora-target-modules", *layers, f"--max-lora-rank={limit}"]


class VllmProcess:
    def __init__(self, folder: Path, options: Sequence[str], frozen: Path | None) -> None:
        """`folder` holds the run's weights. If those are a LoRA adapter, `frozen` holds the model that it adapts."""
        self._folder, self._options, self._frozen = folder, options, frozen
        # Only this user can enter it, and its path is short enough for a socket.
        self._private = tempfile.TemporaryDirectory(prefix="pulse-vllm-")
        self._socket = f"{self._private.name}/api"
        # vLLM closes idle connections, and one that closes as a request goes out would fail it.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=1)
        transport = httpx.AsyncHTTPTransport(uds=self._socket, limits=limits, trust_env=False)
        self.client = httpx.AsyncClient(transport=transport, base_url="http://vllm", timeout=None)
        self.child: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Returns once vLLM answers."""
        loopback = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        forced = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_SERVER_DEV_MODE": "1"}
        forced["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        model, name = (self._frozen, "frozen") if self._frozen else (self._folder, MODEL)
        self.child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", f"{__package__}.launch", "serve", model),
            *(*_DEFAULTS, *self._options, "--uds", self._socket, "--served-model-name", name),
            *("--worker-extension-cls", f"{__package__}.worker.PulseWorker"),
            stdin=asyncio.subprocess.PIPE,
            env=loopback | {k: v for k, v in os.environ.items() if k != "VLLM_API_KEY"} | forced,
            start_new_session=True,
        )
        while self.child.returncode is None:
            with suppress(httpx.HTTPError):
                if (await self.client.get("/health", timeout=5)).is_success:
                    return await self.reload() if self._frozen else None
            await asyncio.sleep(0.2)
        raise VllmError(
            f"vLLM exited with status {self.child.returncode} as it started; its log above says why"
        )

    async def ended(self) -> None:
        if self.child:
            await self.child.wait()

    async def stop(self) -> None:
        if self.child:
            with suppress(ProcessLookupError, TimeoutError):
                self.child.terminate()
                await asyncio.wait_for(self.child.wait(), _STOP_SECONDS)
            with suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)  # its workers too
            await self.child.wait()
            self.child = None
        await self.client.aclose()
        self._private.cleanup()

    async def post(self, path: str, body: object = None) -> httpx.Response:
        try:
            response = await self.client.post(path, json=body, timeout=_CALL_SECONDS)
        except httpx.HTTPError as error:
            raise VllmError(f"vLLM does not answer ({error!r:.100})") from None
        if not response.is_success:
            raise VllmError(f"vLLM answered {path} with {response.status_code}: {response.text[:300]}")
        return response

    async def call(self, method: str, *arguments: str) -> Any:
        """Run a method on every worker, and return the first one's result."""
        return (await self.post("/collective_rpc", {"method": method, "args": arguments})).json()["results"][
            0
        ]

    async def reload(self) -> None:
        """Read the run's weights from their folder again."""
        if self._frozen:
            adapter = {"lora_name": MODEL, "lora_path": str(self._folder), "load_inplace": True}
            await self.post("/v1/load_lora_adapter", adapter)
        else:
            await self.call("reload_weights")

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        """For changing the weights: vLLM ends any request whose client has left, and empties its caches.

        Only then may a reload borrow the KV cache's memory, without which a full GPU refuses it.
        """
        await self.post("/pause?mode=abort")
        yield
        await self.post("/resume")
