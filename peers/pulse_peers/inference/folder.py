"""A run's weights as a Hugging Face folder: written once by `export`, or kept current by `follow`.

All weights are in one file, whose header names the round and digest. A single rename therefore switches
version, and a reader that has the old file open keeps a whole old version. The file's tensors are named as in
the base checkpoint. If the run names them otherwise, patches go to a hidden second file, which is converted.
"""

import json
import logging
import os
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from pulse_peers.inference import weights_file
from pulse_peers.inference.folder_form import FolderForm
from pulse_swarm import sync
from pulse_swarm.disk import TEMPORARY_SUFFIX, atomic_path, write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.models import adapters
from pulse_swarm.models.files import CONFIG, read_json
from pulse_swarm.node.held_weights import HeldVersion, read_anchor, require_digest
from pulse_swarm.sync.checkpoint import read_checkpoint

logger = logging.getLogger(__name__)

_MARKER = ".pulse-follow.json"
_MARKER_VERSION = 1
_LOCK = ".pulse-follow.lock"
_RUN_WEIGHTS = ".pulse-follow.weights"  # servers load every file that ends in .safetensors
_COMMAND_SECONDS = 600
_ID_DIGITS = 12  # folders get published, and the whole run id admits its reader to an open run


class FollowedFolder:
    """Applies patches from disk to disk. It starts at the version that `out` holds, or else at `base`."""

    def __init__(
        self,
        out: Path,
        model_folder: Path,
        base: Mapping[str, Tensor],
        run_id: str,
        model_name: str,
        on_update: str | None,
    ) -> None:
        self._out, self._run_id, self._model_name = out.absolute(), run_id[:_ID_DIGITS], model_name
        self._on_update = on_update
        self._form = FolderForm(model_folder, base)
        self._public = self._out / self._form.weights_name
        self._weights = self._public if self._form.is_run_form else self._out / _RUN_WEIGHTS
        self._like = {name: torch.empty_like(tensor, device="meta") for name, tensor in base.items()}
        self._switching = threading.Lock()
        self._lock = FileLock(self._out / _LOCK, thread_local=False)
        try:
            with _writing(out):
                reported = self._claim()
                self._form.write_files(self._out)
                held = weights_file.verified_version(self._weights)
                resumed = held is not None
                if held is not None:
                    self._convert(self._weights, held)
                elif self._weights != self._public and (held := weights_file.verified_version(self._public)):
                    self._write(read_checkpoint(self._public), held)  # a folder that has the run's own names
                self._version = held or HeldVersion(0, sync.digest(base))
                if held is None:
                    self._write(base, self._version)
                self._finish_switch(run_command=not resumed or reported != self.round)
        except BaseException:
            self.close()
            raise

    @property
    def round(self) -> int:
        return self._version.round

    @property
    def digest(self) -> bytes:
        return self._version.digest

    def apply(self, patches: Sequence[Path], round: int, digest: bytes) -> None:
        version = HeldVersion(round, digest)
        with self._switching, _writing(self._out):
            weights_file.patch(self._weights, patches, version, lambda result: self._convert(result, version))
            self._version = version
            self._finish_switch()

    def replace(self, anchor: Path, round: int, digest: bytes) -> None:
        version = HeldVersion(round, digest)
        with self._switching, _writing(self._out):
            require_digest(weights_file.digest_of(anchor), version, f"the weights in {anchor}")
            self._write(read_anchor(anchor, self._like), version)
            self._version = version
            self._finish_switch()

    def close(self) -> None:
        """Let another follower have the folder. The end of the process does so too."""
        self._lock.release()

    def _write(self, weights: Mapping[str, Tensor], version: HeldVersion) -> None:
        weights_file.write(self._weights, weights, version)
        self._convert(self._weights, version)

    def _convert(self, run_weights: Path, version: HeldVersion) -> None:
        if not self._form.is_run_form:
            weights_file.write(self._public, self._form.tensors(read_checkpoint(run_weights)), version)

    def _claim(self) -> object:
        """Make sure that the folder is ours alone. Returns the round that the command last succeeded for."""
        out, marker = self._out, {}
        out.mkdir(parents=True, exist_ok=True)
        if (out / _MARKER).exists():
            marker = read_json(out / _MARKER)
            if marker.get("version") != _MARKER_VERSION:
                raise PulseError(f"{out} was written by a newer pulse-swarm. Upgrade, or choose another.")
            if str(marker.get("run"))[:_ID_DIGITS] != self._run_id:
                raise PulseError(f"{out} follows another run. Choose an empty folder.")
        elif any(not path.name.lstrip(".").startswith("pulse-follow.") for path in out.iterdir()):
            raise PulseError(f"{out} holds files that `follow` did not write. Choose an empty folder.")
        try:
            self._lock.acquire(timeout=0)
        except Timeout:
            raise PulseError(
                f"Another `follow` is writing to {out}. Stop it, or choose another folder."
            ) from None
        for leftover in out.glob(f".*{TEMPORARY_SUFFIX}"):
            leftover.unlink()
        self._write_marker(marker.get("reported"))
        return marker.get("reported")

    def _write_marker(self, reported: object) -> None:
        marker = {"version": _MARKER_VERSION, "run": self._run_id, "reported": reported}
        write_atomically(self._out / _MARKER, json.dumps(marker).encode())

    def _finish_switch(self, run_command: bool = True) -> None:
        _write_card(self._out, self._run_id, self._model_name, self._version)
        if self._on_update is None or not run_command:
            return
        facts = {
            "PULSE_DIR": str(self._out),
            "PULSE_ROUND": str(self.round),
            "PULSE_DIGEST": self.digest.hex(),
        }
        try:
            subprocess.run(
                self._on_update,
                shell=True,
                env=os.environ | facts,
                stdin=subprocess.DEVNULL,
                timeout=_COMMAND_SECONDS,
                check=True,
            )
        except (subprocess.SubprocessError, OSError) as error:
            logger.warning(
                "--on-update failed for round %d, and runs again at the next: %s", self.round, error
            )
        else:
            self._write_marker(self.round)


def write_export(
    out: Path,
    model_folder: Path,
    weights: Mapping[str, Tensor],
    patches: Sequence[Path],
    run_id: str,
    model_name: str,
    round: int,
    digest: bytes,
    base: Mapping[str, Tensor] | None = None,
    about: str = "",
) -> None:
    """Write `weights` with `patches` applied. `out` appears only once it is whole and has `digest`.

    `base` is the run's round 0, where `weights` are another round's. `about` ends the model card.
    """
    version, target = HeldVersion(round, digest), out.resolve()
    form = FolderForm(model_folder, base or weights)
    with _writing(out):
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise PulseError(f"{out} exists and is not an empty folder. Remove it, or choose another name.")
        with atomic_path(target) as staging:
            staging.mkdir(parents=True)
            path = staging / form.weights_name
            weights_file.write(path, weights, version)
            if patches:
                weights_file.patch(path, patches, version)
            else:
                require_digest(weights_file.digest_of(path), version, "the weights to export")
            if not form.is_run_form:
                weights_file.write(path, form.tensors(read_checkpoint(path)), version)
            form.write_files(staging)
            _write_card(staging, run_id, model_name, version, about)


def _write_card(folder: Path, run_id: str, model_name: str, version: HeldVersion, about: str = "") -> None:
    is_adapter = adapters.is_adapter(folder)
    if not is_adapter and not (folder / CONFIG).exists():  # bare weights are no model that a card describes
        return
    card = f"""---
library_name: {"peft" if is_adapter else "transformers"}
pipeline_tag: text-generation
tags: [pulse-swarm, grpo]
---

# {model_name}, round {version.round}

Post-trained from {model_name} by a pulse-swarm run. The base model's licence applies.

- Run: `{run_id[:_ID_DIGITS]}`
- Round: {version.round}
- Digest of the BF16 weights: `{version.digest.hex()}`
"""
    write_atomically(folder / "README.md", (card + about).encode())


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise PulseError(
            f"Can't write to {out} ({cause}). Make room there, or choose another folder."
        ) from None
