"""NVIDIA's driver: what it takes of a card, and which build of torch suits it.

scripts/setup runs this before anything is installed, so it imports only the standard library.
"""

import os
import platform
import subprocess
import sys
from importlib.util import find_spec

from pulse_swarm.errors import PulseError

# The driver's context and kernels, which torch's allocator does not count.
CONTEXT_BYTES = 600 * 10**6
# For what the driver, cuBLAS and bitsandbytes load later. They cannot make torch give up cached blocks.
SPARE_BYTES = 400 * 10**6

TORCH = "torch>=2.9,<2.15"  # as in pyproject.toml
TORCH_INDEX = "https://download.pytorch.org/whl"
# The least driver, and the compute capabilities, of the default build (CUDA 13) and of the one for older machines.
_BUILDS = {None: (580, 7.5, 99.0), "cu126": (525, 5.0, 9.9)}


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def avoid_fragmentation() -> None:
    """Call this before torch first uses a GPU. The user's own setting stays.

    Caches that grow with the tokens never fit the blocks that they have freed, so torch's allocator would strand
    much of a card. Expandable segments prevent that, but need driver calls that are unreliable under WSL.
    """
    if "PYTORCH_ALLOC_CONF" not in os.environ and not is_wsl():
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def torch_build() -> str | None:
    """The build to install in place of the default one, if the driver or a card calls for that."""
    query = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30, check=True).stdout
        cards = [line.split(",") for line in answer.strip().splitlines()]
        driver, capabilities = int(cards[0][0].partition(".")[0]), [float(card[1]) for card in cards]
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None
    for build, (least, oldest, newest) in _BUILDS.items():
        if driver >= least and oldest <= min(capabilities) and max(capabilities) <= newest:
            return build
    raise PulseError(
        f"no build of torch suits driver {driver} with compute capability {', '.join(map(str, capabilities))}; "
        "update the driver to 580 or later, and use cards from 2014 on"
    )


def torch_remedy() -> str:
    """The command to run on a machine whose torch can't use its GPU."""
    try:
        build = torch_build()
    except PulseError as error:
        return str(error)
    if build and os.environ.get("PULSE_SWARM_IMAGE"):
        return f"TORCH_BUILD={build} docker compose up --build --detach"
    if not find_spec("pip"):  # as under uvx
        return f"the same command with uv's --torch-backend {build or 'auto'}"
    index = f" --index-url {TORCH_INDEX}/{build}" if build else ""
    # Debian 12's own pip can't install from PyTorch's index.
    install = f"{sys.executable} -m pip install"
    return f"{install} --upgrade pip && {install} --force-reinstall '{TORCH}'{index}"


if __name__ == "__main__":
    try:
        print(torch_build() or "")
    except PulseError as error:
        print(f"warning: {error}", file=sys.stderr)
