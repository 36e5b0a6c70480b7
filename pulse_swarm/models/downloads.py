"""Fetching a model from the Hugging Face hub, which may be busy, out of reach or closed to this user."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import (
    HfApi,
    constants,
    errors,
    scan_cache_dir,
    snapshot_download,
    try_to_load_from_cache,
)

from pulse_swarm.errors import PulseError
from pulse_swarm.models.files import (
    CONFIG,
    INDEX,
    PROCESSOR_FILES,
    SUPPORT_FILES,
    WEIGHTS,
    model_files,
    read_json,
    weight_files,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

RETRY_SECONDS = (1, 2, 4, 8, 16)
_LONGEST_WAIT = 120  # whatever Retry-After asks for
_BUSY = (429, 500, 502, 503, 504)


class UnreachableError(PulseError):
    """The hub gave no answer about the model."""


class _IncompleteError(Exception):
    """When its own request fails, the hub's client returns whatever the cache holds, and says nothing."""


def resolve_revision(name: str) -> str:
    """The commit that the model's main branch is at; with the hub out of reach, the one last downloaded."""
    try:
        info = _ask(name, lambda: HfApi().model_info(name, timeout=20))
    except UnreachableError as error:
        if (revision := _cached_revision(name)) is None:
            raise
        log.warning("%s Using revision %s, which was downloaded earlier.", error, revision[:8])
        return revision
    if info.gated or info.private:
        log.warning(
            "warning: %s is %s, so every volunteer needs a Hugging Face account with access to it, and "
            "`hf auth login`",
            name,
            "gated" if info.gated else "private",
        )
    return str(info.sha)


def download(name: str, revision: str) -> Path:
    """The folder in the Hugging Face cache that holds the model's weights, config and tokenizer."""
    try:
        return _ask(name, lambda: _fetch(name, revision))
    except PulseError as error:
        if (folder := _cached(name, revision)) is None:
            raise
        log.warning("%s Using the files in %s.", error, folder)
        return folder


def require_access(name: str, revision: str) -> None:
    """Raise what `download` would about this user's account, and download nothing."""
    if _cached(name, revision) is None:
        _ask(name, lambda: HfApi().auth_check(name), pauses=())


def _fetch(name: str, revision: str) -> Path:
    known = _known_files(name, revision)
    listed = known or set(HfApi().list_repo_files(name, revision=revision))

    def get(files: list[str]) -> Path:
        wanted = sorted(listed.intersection(files))
        cached = [try_to_load_from_cache(name, file, revision=revision) for file in wanted]
        at_hand = bool(known and wanted) and all(isinstance(path, str) for path in cached)
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=files, local_files_only=at_hand)
        )
        if missing := [file for file in wanted if not (folder / file).is_file()]:
            raise _IncompleteError(f"{missing[0]} did not arrive")
        return folder

    # The index comes first because repositories often hold the same weights twice, under other names.
    folder = get([*SUPPORT_FILES, *PROCESSOR_FILES, WEIGHTS, INDEX])
    get([path.name for path in weight_files(folder)])
    model_files(folder)
    return folder


def _known_files(name: str, revision: str) -> set[str]:
    """What the repository holds, if the cache remembers. Older versions of the hub's client keep no list."""
    if listing := getattr(huggingface_hub, "get_cached_repo_tree", None):
        with suppress(errors.CachedRepoTreeNotFoundError):
            return {file.path for file in listing(name, revision=revision)}
    return set()


def _cached(name: str, revision: str) -> Path | None:
    """The cached folder, if it is sure to give the same model and prompts as other peers have."""
    with suppress(PulseError, errors.HFValidationError):
        if not isinstance(config := try_to_load_from_cache(name, CONFIG, revision=revision), str):
            return None
        folder = Path(config).parent
        present = {path.name for path in model_files(folder)}
        if listed := _known_files(name, revision):
            return folder if listed.intersection(SUPPORT_FILES) <= present else None
        # The answer is also not None where the cache has noted that there is no such file.
        if try_to_load_from_cache(name, "chat_template.jinja", revision=revision) is not None:
            return folder
        return folder if read_json(folder / "tokenizer_config.json").get("chat_template") else None
    return None


def _cached_revision(name: str) -> str | None:
    """A download by commit, as ours is, leaves no branch name in the cache. Other branches' commits have one."""
    try:
        repos = scan_cache_dir(constants.HF_HUB_CACHE).repos
    except errors.CacheNotFound:
        return None
    usable = [
        ("main" in revision.refs, revision.last_modified, revision.commit_hash)
        for repo in repos
        if (repo.repo_type, repo.repo_id) == ("model", name)
        for revision in repo.revisions
        if ("main" in revision.refs or not revision.refs) and _cached(name, revision.commit_hash)
    ]
    return max(usable)[-1] if usable else None


def _ask(name: str, request: Callable[[], T], pauses: tuple[float, ...] | None = None) -> T:
    waits = iter(RETRY_SECONDS if pauses is None else pauses)
    while True:
        try:
            return request()
        except PulseError:
            raise
        except Exception as error:
            # The hub's client raises its HTTP library's errors, and that library differs between versions.
            response: Any = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
            status = getattr(response, "status_code", None)
            wait = next(waits, None)
            if wait is None or not (status in _BUSY or isinstance(error, _IncompleteError)):
                raise _explained(name, error, status) from None
            asked = response.headers.get("Retry-After", "") if status else ""
            wait = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait
            log.warning("Hugging Face is busy; asking again in %g s", wait)
            time.sleep(wait)


def _explained(name: str, error: Exception, status: int | None) -> PulseError:
    if isinstance(error, errors.HFValidationError):
        return PulseError(f"{name!r} is neither a folder nor a model name. Give a path or OWNER/MODEL.")
    if isinstance(error, errors.GatedRepoError):
        return PulseError(f"{name} is gated. Accept its terms on Hugging Face, then run `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return PulseError(f"{name} no longer has the run's revision. Ask the run's owner for the model.")
    if status in (401, 403, 404):
        return PulseError(
            f"Hugging Face has no model {name} that you may read. Check the name, or run `hf auth login`."
        )
    cause = str(error).partition("\n")[0] or type(error).__name__
    return UnreachableError(f"Can't fetch {name} ({cause}). Check the network and free disk space.")
