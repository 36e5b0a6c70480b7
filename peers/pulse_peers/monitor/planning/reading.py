"""The inputs of `plan` that a config or a run can give."""

from pathlib import Path
from statistics import median
from typing import Any

from pulse_peers.monitor.planning.costs import METHODS
from pulse_swarm.node import process
from pulse_swarm.node.config import PeerConfig, named_home, read_join_to_look

RECENT_ROUNDS = 16


def _count_parameters(model: str) -> int:
    """A model on the Hub is counted from its config, so nothing large is downloaded."""
    from pulse_swarm.models.adapters import ADAPTER_WEIGHTS, is_adapter
    from pulse_swarm.models.downloads import require_access, resolve_revision
    from pulse_swarm.models.files import bare_file, map_tensors
    from pulse_swarm.models.loading import parameter_shapes

    path = Path(model).expanduser()
    if file := path / ADAPTER_WEIGHTS if is_adapter(path) else bare_file(path):
        return sum(tensor.numel() for tensor in map_tensors([file]).values())
    shapes, tied = parameter_shapes(path if path.is_dir() else require_access(model, resolve_revision(model)))
    return sum(shape.numel() for name, shape in shapes.items() if name not in tied)


def from_config(path: Path) -> dict[str, Any]:
    from pulse_peers.organiser.config import load_config

    config = load_config(path, {})
    return {
        "parameters": _count_parameters(config.model),
        "inner_steps": config.inner_steps,
        "trainers": config.start_trainers if config.start_trainers > 1 else None,
    }


def from_run(join: str) -> dict[str, Any]:
    """Medians over its newest rounds. A run folder is read without its bootstrap."""
    from pulse_peers.monitor.watching.stored import stored_status
    from pulse_peers.monitor.watching.table import look

    code, home = read_join_to_look(join), named_home(join)
    status = process.run(stored_status(home, code.run)) if home else None
    status = status or process.completed(look(PeerConfig(code, None), None))
    rounds = [row for row in status["rounds"] if row["contributions"]][-RECENT_ROUNDS:]
    counted = [row for row in status["contributors"] if row["steps"]]
    steps = (
        sum(row["steps"] for row in counted) / sum(row["contributions"] for row in counted) if counted else 0
    )
    times = [row["phase_seconds"] for row in rounds if row["phase_seconds"]]
    method, parameters = METHODS["dither"], status["parameters"]

    def usual(values: list[float | None], unit: float = 1) -> float | None:
        known = [value for value in values if value]
        return median(known) / unit if known and unit else None

    trainers = usual([row["contributions"] for row in rounds])
    return {
        "parameters": parameters,
        "inner_steps": status["inner_steps"],
        "trainers": trainers and round(trainers),
        "step_seconds": usual([each["steps"] for each in times], steps),
        "coding_seconds": usual([each["coding"] + each["applying"] for each in times]),
        "sent": usual([row["contribution_bytes"] for row in rounds], method.entry_bytes * parameters),
        "changed": usual([row["patch_bytes"] for row in rounds], method.weight_bytes * parameters),
    }
