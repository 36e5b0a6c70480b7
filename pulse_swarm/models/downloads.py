"""Fetching a model from the Hugging Face Hub. The Hub's own library does the retrying and the caching."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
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


class UnreachableError(PulseError):
    """The Hub gave no answer about the model."""


def resolve_revision(name: str) -> str:
    """The commit that the model's main branch is at, or if the Hub is out of reach, the one in the cache."""
    with _explaining(name):
        revision = Path(hf_hub_download(name, CONFIG)).parent.name
    with suppress(Exception):  # a mirror need not serve this part of the API
        info = HfApi().model_info(name, timeout=20)
        if kind := "gated" if info.gated else "private" if info.private else None:
            needs = "a Hugging Face account with access to it, and `hf auth login`"
            log.warning("warning: %s is %s, so every volunteer needs %s", name, kind, needs)
    return revision


def require_access(name: str, revision: str) -> Path:
    """Fetch only the config, which fails as `download` would. Returns the model's folder in the cache."""
    with _explaining(name):
        return Path(hf_hub_download(name, CONFIG, revision=revision)).parent


def download(name: str, revision: str) -> Path:
    """The folder in the Hugging Face cache that holds the model's weights, config and tokenizer."""
    folder = require_access(name, revision)
    try:
        # The index comes first because repositories often hold the same weights twice, under other names.
        _fetch(name, revision, [*SUPPORT_FILES, *PROCESSOR_FILES, WEIGHTS, INDEX])
        _fetch(name, revision, [path.name for path in weight_files(folder)])
    except UnreachableError as error:
        if _listing(name, revision) or not _is_usable(folder):
            raise
        log.warning("%s Using the files in %s.", error, folder)
    model_files(folder)
    return folder


def _fetch(name: str, revision: str, files: Sequence[str]) -> None:
    """Download those of `files` that the repository has."""
    # The cache gives None for a file of which it knows nothing, not even that there is none.
    unknown = [file for file in files if try_to_load_from_cache(name, file, revision=revision) is None]
    listed = _listing(name, revision)
    if not (wanted := [file for file in unknown if not listed or file in listed]):
        return
    # This is the fast way, but it needs a file listing that some mirrors lack, and when the Hub does not answer it
    # may return half a model in silence. So each file is then asked for by name, which also gives the real error.
    with suppress(Exception):
        snapshot_download(name, revision=revision, allow_patterns=wanted)
    listed = _listing(name, revision)
    for file in (file for file in wanted if not listed or file in listed):
        with _explaining(name, may_be_absent=not listed):
            hf_hub_download(name, file, revision=revision)


def _listing(name: str, revision: str) -> set[str]:
    """The repository's files, if the cache has a list of them."""
    with suppress(errors.CachedRepoTreeNotFoundError):
        return {file.path for file in get_cached_repo_tree(name, revision=revision)}
    return set()


def _is_usable(folder: Path) -> bool:
    """Whether a cached folder has weights, a tokenizer and the chat template that other peers use."""
    with suppress(PulseError):
        names = {path.name for path in model_files(folder)}
        return "chat_template.jinja" in names or "chat_template" in read_json(
            folder / "tokenizer_config.json"
        )
    return False


@contextmanager
def _explaining(name: str, may_be_absent: bool = False) -> Iterator[None]:
    """Turn the library's errors into one line that names the cause."""
    try:
        yield
    except errors.HFValidationError:
        raise PulseError(
            f"{name!r} is neither a folder nor a model name. Give a path or OWNER/MODEL."
        ) from None
    except errors.GatedRepoError:
        raise PulseError(
            f"{name} is gated. Accept its terms on Hugging Face, then run `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise PulseError(
            f"{name} no longer has the run's revision. Ask the run's owner for the model."
        ) from None
    except errors.RepositoryNotFoundError:
        raise PulseError(
            f"Hugging Face has no model {name} that you may read. Check the name, or run `hf auth login`."
        ) from None
    except Exception as error:
        # "Not in the cache" hides why the request failed, and the HTTP library's errors have no common class.
        cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        if isinstance(cause, errors.HfHubHTTPError):
            status, url = cause.response.status_code, cause.response.url
            if status == 404 and may_be_absent:
                return
            if status in (401, 403, 404):
                remedy = "Check the name" if status == 404 else "Check your token, and any proxy"
                raise PulseError(f"Can't fetch {name}: {url} answered {status}. {remedy}.") from None
        elif isinstance(cause, OSError) and cause.errno:
            raise PulseError(f"Can't store {name} in {constants.HF_HUB_CACHE}: {cause.strerror}.") from None
        reason = str(cause).strip().partition("\n")[0] or type(cause).__name__
        raise UnreachableError(f"Can't fetch {name} ({reason}). Check the network.") from None
