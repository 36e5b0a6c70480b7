"""Measure how long an update keeps vLLM from answering: patched in place, and by vLLM's own two ways."""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import psutil
from serve import moved
from vllm.distributed.weight_transfer.sparse_disk_engine import save_sparse_patches
from vllm.distributed.weight_transfer.sparse_nccl_engine import SparseWeightPatch

from pulse_peers.inference.vllm.supervisor import Supervisor
from pulse_peers.inference.vllm.weights import HostCopy
from pulse_swarm import sync
from pulse_swarm.models import hub
from pulse_swarm.models.files import WEIGHTS, write_support_files
from pulse_swarm.node.held_weights import HeldVersion
from pulse_swarm.sync.checkpoint import write_safetensors
from tests.outside import vllm_here

TARGET_RATIO = 5.0
SPARSE_DISK = ["--weight-transfer-config", '{"backend": "sparse_disk"}']


class Pause(NamedTuple):
    wall: float
    cpu: float
    """Of vLLM's processes. On a machine with no GPU it says what the wall clock would, if nothing else ran."""


def cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def measure(folder: Path, options: list[str], repeats: int, scratch: Path) -> dict[str, list[Pause]]:
    """Each way's pauses. Every one includes clearing the prefix cache, and none includes preparing files."""

    def export(out: Path, weights: sync.Weights, _: HeldVersion) -> None:
        out.mkdir()
        write_support_files(folder, out)
        with (out / WEIGHTS).open("wb") as file:
            write_safetensors(file, weights)

    weights = hub.base_weights(folder, scratch)
    copy = HostCopy(weights, HeldVersion(0, sync.digest(weights)), export, scratch / "vllm")
    supervisor, pauses = Supervisor(copy, [*options, *SPARSE_DISK]), defaultdict(list)

    async def time_pause(way: str, *posts: tuple[str, object]) -> None:
        server = psutil.Process(supervisor.process.child.pid)
        family = [server, *server.children(recursive=True)]
        before, started = cpu_seconds(family), time.perf_counter()
        async with supervisor.process.paused():
            for path, body in posts:
                await supervisor.process.post(path, body)
        pauses[way].append(Pause(time.perf_counter() - started, cpu_seconds(family) - before))

    async def require_same_weights(way: str) -> None:
        if not await supervisor.verify(supervisor.process):
            raise SystemExit(f"After {way}, vLLM does not hold the patched weights.")

    try:
        await supervisor.start()
        if not supervisor.in_place:
            raise SystemExit("This vLLM can't be patched in place.")
        # Each way's first round is not counted: sparse_disk builds its copy then.
        numbers = range(1, repeats + 2)
        for number in numbers:
            prepared = sync.prepare(weights, sync.diff(weights, moved(weights, number)).data)
            sparse = [
                SparseWeightPatch(name=name, full_shape=tuple(weights[name].shape), indices=at, values=values)
                for name, at, values in prepared.changes()
            ]
            save_sparse_patches(sparse, scratch, number)
            prepared.apply()
            copy.write_changes(prepared)
            await time_pause(
                "in place", ("/collective_rpc", {"method": "pulse_write", "args": [str(copy.changes)]})
            )
        await require_same_weights("patches in place")
        await supervisor.process.post(
            "/init_weight_transfer_engine", {"init_info": {"patch_dir": str(scratch)}}
        )
        for number in numbers:
            update = ("/update_weights", {"update_info": {"version": number}})
            await time_pause(
                "sparse_disk", ("/start_weight_update", {}), update, ("/finish_weight_update", {})
            )
        await require_same_weights("sparse_disk")
        copy.write_folder()
        for _ in numbers:
            await time_pause("reload_weights", ("/collective_rpc", {"method": "reload_weights"}))
    finally:
        await supervisor.stop()
    return {way: seconds[1:] for way, seconds in pauses.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to vLLM.", allow_abbrev=False
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--repeats", type=int, default=5)
    arguments, options = parser.parse_known_args()
    name = arguments.model
    folder = Path(name) if Path(name).is_dir() else hub.download(name, hub.resolve_revision(name))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(vllm_here.environment(Path(scratch)))
        pauses = asyncio.run(measure(folder, vllm_here.OPTIONS + options, arguments.repeats, Path(scratch)))
    for clock in Pause._fields:
        means = {way: statistics.fmean(getattr(p, clock) for p in found) for way, found in pauses.items()}
        for way, mean in means.items():
            ratio = mean / max(means["in place"], 1e-9)
            verdict = "" if way == "in place" else "met" if ratio >= TARGET_RATIO else "MISSED"
            print(f"{clock:5}{way:15}{1000 * mean:7.1f} ms{ratio:7.1f} times  {verdict}")


if __name__ == "__main__":
    main()
