"""Rows from whatever an organiser names as the task: a file, a dataset or a reasoning-gym generator."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

import numpy as np

from pulse_swarm.errors import PulseError
from pulse_swarm.extras import install_advice
from pulse_swarm.tasks.data import tables
from pulse_swarm.tasks.data.columns import has_prompt
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.tables import Row, Table

GYM = "gym:"
Kind = Literal["file", "dataset", "gym"]

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet")
_ONLY_FOR: dict[Kind, set[str]] = {"dataset": {"subset", "split", "revision"}, "gym": {"size", "options"}}


def kind_of(source: str) -> Kind:
    path = Path(source).expanduser()
    if source.startswith(GYM):
        return "gym"
    if path.is_file():
        return "file"
    if source and path.is_dir():
        return "dataset"
    if path.suffix.lower() in _SUFFIXES or source.startswith((".", "/", "~")):
        raise PulseError(f"there is no file {source}; check the path")
    if re.fullmatch(r"[\w.-]+/[\w.-]+", source):
        return "dataset"
    raise PulseError(
        f"there is no task called {source!r}; give smaller-number, external, a JSONL, CSV or Parquet file, "
        f"a dataset as OWNER/NAME, or {GYM}NAME"
    )


def read_rows(source: str, settings: DataSettings) -> Table:
    kind, changed = kind_of(source), set(settings.model_dump(exclude_defaults=True))
    if kind == "file":
        changed.discard("split")
    for other, keys in _ONLY_FOR.items():
        if other != kind and (misplaced := sorted(keys & changed)):
            raise PulseError(f"data.{misplaced[0]} is for a {other} task, and {source} is none; remove it")
    if kind == "gym":
        return Table(_gym_rows(source.removeprefix(GYM), settings), settings.size)
    if kind == "dataset":
        return _dataset_rows(source, settings.split, settings)
    chosen = settings.held_out or "split" in settings.model_fields_set
    return _file_rows(Path(source).expanduser(), settings, settings.split if chosen else None)


def read_held_out(source: str, settings: DataSettings) -> Table:
    path = Path(settings.held_out).expanduser()
    if path.is_file():
        return _file_rows(path, settings, None)
    if kind_of(source) == "file" and source.lower().endswith(".json") and not path.suffix:
        return _file_rows(Path(source).expanduser(), settings, settings.held_out)
    if kind_of(source) != "dataset":
        raise PulseError(f"there is no file {path}; check data.held_out")
    return _dataset_rows(source, settings.held_out, settings)


def _optional(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise PulseError(f"this task needs {module}; {install_advice(extra)}") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__


def _file_rows(path: Path, settings: DataSettings, split: str | None) -> Table:
    is_parquet = path.suffix.lower() == ".parquet"
    text = "" if is_parquet else tables.read_text(path, settings.encoding)
    is_header = partial(has_prompt, settings=settings)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        return tables.json_table(path, text, is_header, split)
    if split not in (None, "train"):
        raise PulseError(f"data.split is for a dataset or a JSON object, and {path} is neither; remove it")
    return _parquet_rows(path) if is_parquet else tables.csv_table(path, text, is_header)


def _arrow_rows(place: str, batches: Iterable[Any]) -> Iterator[Row]:
    try:
        rows = (_as_written(cells, batch.schema) for batch in batches for cells in batch.to_pylist())
        yield from (Row(f"{place} row {number}", cells) for number, cells in enumerate(rows, 1))
    except (OSError, ValueError) as error:
        raise PulseError(f"{place} data is damaged ({_one_line(error)}); save it again") from None


def _as_written(value: Any, kind: Any) -> Any:
    """Turn each 16- or 32-bit float into the decimal that was saved: 0.1, and not 0.10000000149."""
    if isinstance(value, float) and str(kind) in ("halffloat", "float"):
        return float(str(np.dtype(f"float{kind.bit_width}").type(value)))
    if isinstance(value, dict) and hasattr(kind, "field"):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _parquet_rows(path: Path) -> Table:
    try:
        file = _optional("pyarrow.parquet", "data").ParquetFile(path)
        return Table(_arrow_rows(f"{path},", file.iter_batches(1024)), file.metadata.num_rows)
    except (OSError, ValueError) as error:
        raise PulseError(f"{path} is not a whole Parquet file ({_one_line(error)}); save it again") from None


def _dataset_rows(name: str, split: str, settings: DataSettings) -> Table:
    datasets, folder = _optional("datasets", "data"), Path(name).expanduser()
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    try:
        if (folder / "state.json").is_file() or (folder / "dataset_dict.json").is_file():
            loaded = datasets.load_from_disk(folder)
        else:
            revision = settings.revision or None
            loaded = datasets.load_dataset(str(folder), settings.subset or None, revision=revision)
    except Exception as error:
        raise PulseError(
            f"cannot load the dataset {name} ({_one_line(error)}); check its name, data.subset and the network"
        ) from None
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    if split not in splits:
        raise PulseError(f"{name} has no split {split!r}; choose from {', '.join(map(str, splits))}")
    batches = splits[split].with_format("arrow").iter(1024)
    return Table(_arrow_rows(f"{name}, {split}", batches), len(splits[split]))


def _gym_rows(name: str, settings: DataSettings) -> Iterator[Row]:
    """Problems are generated once, here, so that no volunteer's version of a generator matters."""
    gym = _optional("reasoning_gym", "gym")
    names = sorted(gym.factory.DATASETS.keys() - {"composite"})
    if name not in names:
        close = difflib.get_close_matches(name, names, 1, cutoff=0)
        raise PulseError(f"reasoning-gym has no generator {name!r}; did you mean {GYM}{close[0]}?")
    options = {"seed": 0} | settings.options | {"size": settings.size}
    try:
        problems = list(gym.create_dataset(name, **options))
    except Exception as error:
        known = gym.factory.DATASETS[name][1].__dataclass_fields__.keys() - {"size"}
        raise PulseError(
            f"{GYM}{name} cannot generate with these data.options ({_one_line(error)}); "
            f"it takes {', '.join(sorted(known))}"
        ) from None
    for number, entry in enumerate(problems, 1):
        scoring = {"gym": name, "options": json.dumps(options), "entry": entry}
        cells = {"question": entry["question"], "answer": entry["answer"]} | scoring
        yield Row(f"{GYM}{name}, problem {number}", cells)
