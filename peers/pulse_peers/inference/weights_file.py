"""A safetensors file whose header says which round it holds. Each change replaces it atomically."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from pulse_swarm.disk import atomic_file, atomic_path
from pulse_swarm.node.held_weights import HeldVersion, require_digest
from pulse_swarm.sync import PatchError
from pulse_swarm.sync.checkpoint import apply_to_checkpoint, write_safetensors
from pulse_swarm.sync.hashing import source_digest
from pulse_swarm.sync.shards import FileSource


def write(path: Path, weights: Mapping[str, Tensor], version: HeldVersion) -> None:
    with atomic_file(path) as file:
        write_safetensors(file, weights, {"format": "pt", **_stamp(version)})


def patch(
    path: Path, patches: Sequence[Path], version: HeldVersion, first: Callable[[Path], None] | None = None
) -> None:
    """Raises PatchError, and leaves the file as it is, unless the patches lead to `version`.

    `first` is given the verified result before that takes the file's place.
    """
    with atomic_path(path) as staged:
        require_digest(apply_to_checkpoint(path, patches, staged), version, "the patched weights")
        with staged.open("r+b") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
            for key, value in _stamp(version).items():
                opening = f'"{key}":"'.encode()
                if opening not in header:
                    raise PatchError(f"another program has replaced {path}; start again to restore it")
                file.seek(8 + header.index(opening) + len(opening))
                file.write(value.encode())
        if first:
            first(staged)


def digest_of(path: Path) -> bytes:
    with FileSource(path) as source:
        return source_digest(source)


def verified_version(path: Path) -> HeldVersion | None:
    """The version in the header, or None if the file is absent or its weights are not that version."""
    try:
        with safe_open(path, "np") as file:
            metadata = file.metadata() or {}
        version = HeldVersion(int(metadata["pulse_round"]), bytes.fromhex(metadata["pulse_digest"]))
        return version if digest_of(path) == version.digest else None
    except (OSError, SafetensorError, PatchError, KeyError, ValueError):
        return None


def _stamp(version: HeldVersion) -> dict[str, str]:
    # Fixed widths let a patched copy be stamped in place.
    return {"pulse_round": f"{version.round:020d}", "pulse_digest": version.digest.hex()}
