"""pulse-swarm as a user gets it: installed into a new environment, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

CHECKOUT = Path(__file__).parents[2]
# The hooks of git, and the editable install, must not lead back to the checkout.
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHON"))}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def commit_working_tree(folder):
    """A repository of the checkout as it is now, changes included."""
    listing = ["git", "-c", f"safe.directory={CHECKOUT}", "ls-files", "-coz", "--exclude-standard"]
    for name in run(*listing, cwd=CHECKOUT).split("\0"):
        if (CHECKOUT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Copy", "--no-verify"]):
        run(*git, *command, cwd=folder)
    return folder


def _dependencies(distribution, extras, found):
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in {"", *extras}):
            key = (requirement.name, frozenset(requirement.extras))
            if key not in found:
                found[key] = metadata.distribution(requirement.name)
                _dependencies(found[key], requirement.extras, found)
    return found.values()


class Install:
    """Downloading torch again would take minutes, so the dependencies that the package declares, and no
    others, are linked in from the tests' own environment. scripts/check_install downloads them."""

    def __init__(self, folder, source):
        venv.create(folder, symlinks=True)
        self.command = folder / "bin" / "pulse-swarm"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
        run(*pip, "install", "--no-deps", "--no-compile", "--disable-pip-version-check", source, cwd=folder)
        self.files = {
            path.relative_to(self.packages): path.read_bytes()
            for path in self.packages.glob("pulse_*/**/*")
            if path.is_file() and ".dist-info" not in str(path)
        }
        self._share_compiled_kernels()
        (installed,) = metadata.distributions(path=[str(self.packages)])
        for distribution in _dependencies(installed, (), {}):
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.packages / top).exists():
                    (self.packages / top).symlink_to(distribution.locate_file(top))

    def _share_compiled_kernels(self):
        """Or each of the demo's peers would compile them again. Numba checks its cache against the source."""
        ours, theirs = CHECKOUT / "kernels" / "pulse_kernels", self.packages / "pulse_kernels"
        (theirs / "__pycache__").mkdir(exist_ok=True)
        for compiled in ours.glob("__pycache__/*.nb[ic]"):
            shutil.copy(compiled, theirs / "__pycache__")
