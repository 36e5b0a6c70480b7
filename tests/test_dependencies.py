"""Users install with no constraints file, so the package's own ranges must end at what has been tested."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from pulse_swarm.models.driver import TORCH

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = [
    line
    for name, lines in PROJECT["optional-dependencies"].items()
    if name not in ("bench", "dev")
    for line in lines
]
PINS = {
    canonicalize_name(line.partition("==")[0]): Version(line.partition("==")[2])
    for line in (ROOT / "constraints.txt").read_text().splitlines()
    if not line.startswith("#")
}
# Newer than the pin, or not pinned. scripts/check_install trains on that torch, and the kernels' tests use that triton.
ALSO_TESTED = {"torch": Version("2.14.1"), "triton": Version("3.9.0")}
BREAK_IN_MINOR_RELEASES = {"torch", "transformers", "triton"}
NUMBERED_BY_DATE = {"packaging", "regex"}


def untested_releases(requirement):
    """Examples of later releases that may break us, and that the range allows."""
    name = canonicalize_name(requirement.name)
    tested = ALSO_TESTED.get(name) or PINS[name]
    later = [f"{tested.major + ahead}" for ahead in (1, 2, 99)]
    if tested.major == 0 or name in BREAK_IN_MINOR_RELEASES:
        later += [f"{tested.major}.{tested.minor + ahead}" for ahead in (1, 2, 99)]
    return [] if name in NUMBERED_BY_DATE else list(requirement.specifier.filter(later))


@pytest.mark.parametrize("requirement", list(map(Requirement, PROJECT["dependencies"] + EXTRAS)), ids=str)
def test_a_range_holds_what_was_tested_and_nothing_later(requirement):
    name = canonicalize_name(requirement.name)
    assert all(
        versions[name] in requirement.specifier for versions in (PINS, ALSO_TESTED) if name in versions
    )
    assert not untested_releases(requirement)


@pytest.mark.parametrize("line", ["torch>=2.9", "torch<2.16", "torch!=2.15", "numpy>=2", "numba<1"])
def test_a_range_that_has_drifted_is_caught(line):
    assert untested_releases(Requirement(line))


def test_the_advice_to_reinstall_torch_keeps_to_the_range():
    assert TORCH in PROJECT["dependencies"]
