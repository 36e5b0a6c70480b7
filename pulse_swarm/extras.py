"""What to tell a user who lacks one of the package's extras."""

import shlex
from importlib import metadata

from packaging.requirements import Requirement


def install_advice(extra: str) -> str:
    """The command names the versions that this release works with, since the newest may not."""
    wanted = (
        f"{each.name}{each.specifier}"
        for each in map(Requirement, metadata.requires("pulse-swarm") or ())
        if each.marker and each.marker.evaluate({"extra": extra}) and not each.marker.evaluate({"extra": ""})
    )
    return f"install the `{extra}` extra with `pip install {shlex.join(wanted)}`"
