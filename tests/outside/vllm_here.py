"""Settings under which the real vLLM runs on this machine: as it is on a GPU, and otherwise on `cpu_platform`."""

import os
from pathlib import Path

import torch

ON_GPU = torch.cuda.is_available()
OPTIONS = ["--max-model-len=256", "--kv-cache-memory-bytes=100000000", "--uvicorn-log-level=warning"]
OPTIONS += [] if ON_GPU else ["--enforce-eager", "--kernel-config", '{"enable_jit_warmup": false}']


def platform():
    return "tests.outside.cpu_platform.TorchPlatform"


def environment(folder):
    """Variables for a process that starts vLLM. vLLM finds platforms by entry point, so one is put in `folder`."""
    if ON_GPU:
        return {"VLLM_BATCH_INVARIANT": "1"}  # so that greedy text does not depend on the other clients
    listing = folder / "torch_platform-0.dist-info"
    listing.mkdir(exist_ok=True)
    (listing / "METADATA").write_text("Metadata-Version: 2.1\nName: torch-platform\nVersion: 0\n")
    (listing / "entry_points.txt").write_text(f"[vllm.platform_plugins]\ntorch = {__name__}:platform\n")
    paths = os.pathsep.join(map(str, [folder, Path(__file__).parents[2]]))
    return {"PYTHONPATH": paths, "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
