"""Checks of this machine: versions, the GPU and the kernels."""

import platform
import shutil
from importlib import metadata
from typing import TYPE_CHECKING

from packaging.requirements import Requirement
from rich.filesize import decimal

from pulse_peers.monitor.doctor.findings import Finding
from pulse_swarm.errors import PulseError
from pulse_swarm.models.driver import torch_remedy

if TYPE_CHECKING:
    import torch

SHOWN = ("pulse-swarm", "torch", "transformers", "hivemind")


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200]


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def check_versions() -> Finding:
    problems, wanted = [], []
    for requirement in map(Requirement, metadata.requires("pulse-swarm") or ()):
        version = _version(requirement.name)
        is_needed = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if is_needed and not (version and requirement.specifier.contains(version, prereleases=True)):
            problems.append(f"{requirement.name} is {version or 'missing'}")
            wanted.append(f"'{requirement.name}{requirement.specifier}'")
    if problems:
        return Finding("FAIL", "versions", ", ".join(problems), f"pip install {' '.join(wanted)}")
    versions = ", ".join(f"{name} {_version(name)}" for name in SHOWN)
    return Finding("ok", "versions", f"{versions}, Python {platform.python_version()}")


def check_gpu(name: str | None, training: bool = True) -> tuple[Finding, "torch.device | None"]:
    """Also gives the device that a peer would use."""
    try:
        import torch

        from pulse_swarm.models.devices import pick_device

        device = pick_device(name)
    except PulseError as error:
        return Finding("FAIL", "GPU", str(error), f"name another --device, or {torch_remedy()}"), None
    except Exception as error:  # a broken install can raise anything
        return Finding(
            "FAIL", "GPU", f"torch or transformers does not load: {first_line(error)}", "reinstall it"
        ), None
    if device.type == "cuda":
        return _check_cuda(device, training), device
    if name is None and shutil.which("nvidia-smi"):
        build = f"for CUDA {torch.version.cuda} finds no GPU" if torch.version.cuda else "has no CUDA"
        return Finding(
            "warn", "GPU", f"there is an NVIDIA driver, but this torch {build}", torch_remedy()
        ), device
    return Finding("ok", "GPU", "none is in use, so the CPU computes"), device


def _check_cuda(device: "torch.device", training: bool) -> Finding:
    import torch

    from pulse_swarm.models.devices import require_working
    from pulse_swarm.rl import eight_bit

    try:
        require_working(device)
        if training:
            eight_bit.check(device)
    except PulseError as error:
        cause, _, remedy = str(error).partition("); ")
        return Finding("FAIL", "GPU", f"{cause})", remedy)
    card = torch.cuda.get_device_properties(device)
    text = f"{card.name}, {decimal(card.total_memory)}, CUDA {torch.version.cuda}"
    if card.major < 8:
        return Finding(
            "warn",
            "GPU",
            f"{text}, with no BF16 instructions",
            "use an Ampere or later card, or expect slow steps",
        )
    return Finding("ok", "GPU", text)


def check_kernels(device: "torch.device") -> Finding:
    from pulse_kernels import backend

    wanted, found = backend.preferred(device), backend.check(device).name
    if found == wanted:
        return Finding("ok", "kernels", f"{found} gives the reference's bits on {device}")
    remedy = (
        "install a C compiler, which Triton needs"
        if wanted == "triton"
        else "pip install --force-reinstall numba"
    )
    return Finding("warn", "kernels", f"{wanted} fails on {device}, so slower plain torch is used", remedy)
