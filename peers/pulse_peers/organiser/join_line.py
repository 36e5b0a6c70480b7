"""The one line that installs pulse-swarm and joins a run, for a volunteer with no clone."""

import json
import shlex
import subprocess
from importlib import metadata
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

Installer = Literal["uvx", "pip"]


def join_line(installer: Installer, repository: str, command: str, code: str) -> str:
    source = shlex.quote(f"git+{_public(repository.removeprefix('git+'))}")
    if installer == "uvx":
        return f"uvx --torch-backend auto --from {source} pulse-swarm {command} {code}"
    tools = "pulse-swarm-env/bin"
    return f"python3 -m venv pulse-swarm-env && {tools}/pip install {source} && {tools}/pulse-swarm {command} {code}"


def own_repository() -> str | None:
    """Where this installation came from: the git URL that pip recorded, or its clone's origin."""
    recorded = json.loads(metadata.distribution("pulse-swarm").read_text("direct_url.json") or "{}")
    if "vcs_info" in recorded:
        return f"{recorded['url']}@{recorded['vcs_info']['commit_id']}"
    if not recorded.get("dir_info", {}).get("editable"):
        return None
    try:
        ask = ["git", "remote", "get-url", "origin"]
        return (
            subprocess.run(ask, cwd=Path(__file__).parent, capture_output=True, text=True).stdout.strip()
            or None
        )
    except OSError:
        return None


def _public(url: str) -> str:
    """In the form that pip and uv take, and with no password or token of the organiser's."""
    if "://" not in url:
        host, colon, path = url.partition(":")
        return f"ssh://{host}/{path}" if colon and "/" not in host else Path(url).absolute().as_uri()
    parts = urlsplit(url)
    return (
        parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
        if parts.scheme.startswith("http")
        else url
    )
