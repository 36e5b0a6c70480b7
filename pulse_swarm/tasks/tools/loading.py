"""From the names in a run's spec to tools and environments. No code travels: packages offer them."""

from collections.abc import Mapping, Sequence
from importlib.metadata import entry_points
from typing import Any

from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.task import Completion, Example, NotInstalled
from pulse_swarm.tasks.tools.python import load_python
from pulse_swarm.tasks.tools.toolbox import Toolbox

ENVIRONMENT = "environment"  # the name of the reward that an environment gives
PYTHON = "python"


def load_toolbox(
    tools: Sequence[str], environment: str, max_turns: int, packages: Mapping[str, str] | None = None
) -> Toolbox | None:
    """`packages` says where the organiser's came from, as `packages_of_tools` gave it."""
    if not tools and not environment:
        return None
    functions = [load_python() if name == PYTHON else _load("tool", name, packages or {}) for name in tools]
    return Toolbox(
        functions, _load("environment", environment, packages or {}) if environment else None, max_turns
    )


def packages_of_tools(tools: Sequence[str], environment: str) -> dict[str, str]:
    return {
        f"{kind} {point.name}": f"{point.dist.name} {point.dist.version}"
        for kind, names in (("tool", {*tools} - {PYTHON}), ("environment", {environment}))
        for point in entry_points(group=f"pulse_swarm.{kind}s")
        if point.name in names and point.dist
    }


def environment_reward(_: Sequence[Example], completions: Sequence[Completion]) -> list[float | None]:
    return [completion.episode.reward if completion.episode else None for completion in completions]


def _load(kind: str, name: str, packages: Mapping[str, str]) -> Any:
    offered = entry_points(group=f"pulse_swarm.{kind}s")
    if name not in offered.names:
        if package := packages.get(f"{kind} {name}"):
            remedy = (
                f"install the package {package}, from where the run's organiser says, if you trust its code"
            )
        else:
            known = ", ".join(sorted(offered.names | ({PYTHON} if kind == "tool" else set()))) or "none"
            remedy = (
                f"install the package that offers it as a pulse_swarm.{kind}s entry point (here: {known})"
            )
        raise NotInstalled(f"the {kind} {name!r} is not installed; {remedy}")
    try:
        loaded = offered[name].load()
    except Exception as error:
        raise PulseError(
            f"the {kind} {name!r} does not load ({error!r:.200}); install its package again"
        ) from None
    if not callable(loaded) or (kind == "tool" and not hasattr(loaded, "__name__")):
        raise PulseError(f"the {kind} {name!r} is not a function or a class; tell its author")
    return loaded
