"""Whether this volunteer may download the run's model."""

from pulse_peers.monitor.doctor.findings import Finding
from pulse_swarm.errors import PulseError


def check_model_access(name: str, revision: str) -> Finding:
    from pulse_swarm.models.downloads import UnreachableError, require_access

    try:
        require_access(name, revision)
    except PulseError as error:
        return Finding("warn" if isinstance(error, UnreachableError) else "FAIL", "model", str(error))
    return Finding("ok", "model", f"you have {name}, or may download it")
