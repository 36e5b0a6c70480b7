"""Which files and tensor names a run's weights get in a folder: those of the base checkpoint or adapter."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from pulse_swarm.disk import write_atomically
from pulse_swarm.errors import PulseError
from pulse_swarm.models import adapters, hub
from pulse_swarm.models.checkpoint_map import UnmappableError
from pulse_swarm.models.files import CONFIG, WEIGHTS, map_tensors, read_json, weight_files, write_export_files

log = logging.getLogger(__name__)


class FolderForm:
    def __init__(self, model_folder: Path, base: Mapping[str, Tensor]) -> None:
        self._folder, self._has_own_head = model_folder, hub.HEAD in base
        self._is_adapter = adapters.is_adapter(model_folder)
        self.weights_name = adapters.ADAPTER_WEIGHTS if self._is_adapter else WEIGHTS
        self.is_run_form = True
        """Whether the folder names its tensors as the run does, so that patches apply to its file directly."""
        if self._is_adapter:
            return
        stored = map_tensors(weight_files(model_folder))
        try:
            self._map = hub.checkpoint_map(model_folder, base)
            self.is_run_form = self._map.is_identity(stored)
        except UnmappableError:
            # `init` refuses such a model, but a stored run may have one.
            _require_no_buffers(stored, base)
            log.warning("warning: this model's folder gets transformers' own names, which only it may load")

    def tensors(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """The base checkpoint's tensors, with the values of the run's `weights`."""
        return self._map.checkpoint(weights, map_tensors(weight_files(self._folder)))

    def write_files(self, out: Path) -> None:
        if self._is_adapter:
            settings = adapters.read_settings(self._folder)
            write_atomically(out / adapters.ADAPTER_CONFIG, adapters.config_file(settings))
            adapters.copy_companion_files(self._folder, out)
            return
        write_export_files(self._folder, out)
        config = read_json(out / CONFIG) if (out / CONFIG).is_file() else {}
        if self._has_own_head and config.get("tie_word_embeddings"):
            # Other engines believe the config, and would skip the head that was trained.
            untied = json.dumps(config | {"tie_word_embeddings": False}, indent=2)
            write_atomically(out / CONFIG, untied.encode() + b"\n")


def _require_no_buffers(stored: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    """A run carries parameters only, and a folder without the model's other state would load wrongly."""
    # Parameters may be renamed on loading, but keep their last word. Old checkpoints also hold constants.
    known = {name.rpartition(".")[2] for name in weights} | {"bias", "masked_bias", "inv_freq"}
    for name in stored:
        if name.rpartition(".")[2] not in known:
            raise PulseError(
                f"{name} is not a parameter, so a folder would lack it. Use `serve` for this model."
            )
