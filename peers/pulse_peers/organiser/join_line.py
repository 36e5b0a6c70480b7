"""The one line that installs the organiser's release of pulse-swarm and joins a run."""

import json
import logging
import shlex
import subprocess
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from pulse_peers.organiser.needs import distributions, needs_of_run
from pulse_swarm.errors import PulseError

log = logging.getLogger(__name__)


def join_line(
    installer: Literal["uvx", "pip"],
    repository: str,
    command: str,
    code: str,
    extras: Sequence[str] = (),
    packages: Sequence[str] = (),
) -> str:
    """The code goes in the environment, because every user of a machine can read a process's arguments."""
    named = f"pulse-swarm[{','.join(extras)}] @ " if extras else ""
    sources = [shlex.quote(source) for source in (f"{named}git+{repository}", *packages)]
    variable = f"PULSE_SWARM_JOIN={code}"
    if installer == "uvx":
        return f"{variable} uvx --torch-backend auto --from {' --with '.join(sources)} pulse-swarm {command}"
    tools = "pulse-swarm-env/bin"
    install = f"python3 -m venv --upgrade-deps pulse-swarm-env && {tools}/pip install {' '.join(sources)}"
    return f"{install} && {variable} {tools}/pulse-swarm {command}"


def requirements(folder: Path, given: Sequence[str]) -> tuple[list[str], list[str]]:
    """The extras and the packages that the run's task needs. Packages that are `given` replace those found."""
    needs = needs_of_run(folder)
    packages = given or map(_requirement, distributions(needs))
    return sorted(name for kind, name in needs if kind == "extra"), list(dict.fromkeys(packages))


def _requirement(package: metadata.Distribution) -> str:
    """The same version, from where the organiser got it: a package of that name on PyPI may be a stranger's."""
    recorded = json.loads(package.read_text("direct_url.json") or "{}")
    if not recorded:
        return f"{package.name}=={package.version}"
    if recorded["url"].startswith("file:"):
        raise PulseError(
            f"the run needs {package.name}, which was installed from a local path; "
            "say where volunteers get it, as in --with git+https://HOST/REPOSITORY@COMMIT"
        )
    url, vcs = _public(recorded["url"]), recorded.get("vcs_info")
    url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}" if vcs else url
    inside = f"#subdirectory={recorded['subdirectory']}" if "subdirectory" in recorded else ""
    return f"{package.name} @ {url}{inside}"


def pinned_repository(given: str | None = None) -> str:
    """URL@COMMIT of this installation. `given` replaces the URL, and the commit too if it names one."""
    url = given and _public(given.removeprefix("git+"))
    if url and "@" in urlsplit(url).path:
        return url
    origin, commit = _own_source()
    if not (commit and (url := url or (origin and _public(origin)))):
        raise PulseError(
            f"can't tell which git {'repository' if commit else 'commit'} this pulse-swarm came from; "
            f"give --repository {'URL' if commit else 'URL@COMMIT'}"
        )
    return f"{url}@{commit}"


def _own_source() -> tuple[str, str]:
    """The URL and the commit that pip recorded, or those of the clone that it installed. Empty where unknown."""
    recorded = json.loads(metadata.distribution("pulse-swarm").read_text("direct_url.json") or "{}")
    if "vcs_info" in recorded:
        return recorded["url"], recorded["vcs_info"]["commit_id"]
    if "dir_info" not in recorded:
        return "", ""
    clone = unquote(urlsplit(recorded["url"]).path)

    def git(*arguments: str) -> str:
        try:
            return subprocess.check_output(
                ["git", "-C", clone, *arguments], text=True, stderr=subprocess.DEVNULL
            ).strip()
        except (OSError, subprocess.CalledProcessError):
            return ""

    # `pip install .` makes a copy, and the clone may have moved to another release since.
    release = f'\nversion = "{metadata.version("pulse-swarm")}"\n'
    if not recorded["dir_info"].get("editable") and release not in git("show", "HEAD:pyproject.toml"):
        return "", ""
    origin, commit = git("remote", "get-url", "origin"), git("rev-parse", "HEAD")
    if origin and not git("branch", "--remotes", "--contains", commit):
        log.warning("warning: push commit %s, or volunteers can't install it", commit[:12])
    return origin, commit


def _public(url: str) -> str:
    """The URL in the form that pip and uv take, and with no password or token of the organiser's."""
    if "://" not in url:
        host, colon, path = url.partition(":")
        if colon and "/" not in host:
            return f"ssh://{host}/{path}"
        return Path(url).absolute().as_uri().replace("%40", "@")
    parts = urlsplit(url)
    host = parts.netloc.rpartition("@")[2]
    return parts._replace(netloc=host).geturl() if parts.scheme.startswith("http") else url
