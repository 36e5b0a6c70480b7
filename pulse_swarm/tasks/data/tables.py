"""Rows from JSON and CSV files, as editors and spreadsheets save them."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from pulse_swarm.errors import PulseError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")


class Row(NamedTuple):
    place: str
    """Such as "sums.csv, line 7"."""
    cells: dict[str, Any]
    foreign: bool = False
    """From a file whose cells are not split by commas, as where the comma is the decimal mark."""


def read_text(path: Path, encoding: str) -> str:
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise PulseError(f"{path} is a workbook or an archive; unpack it, or save it as CSV UTF-8")
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data[:2].find(0), encoding)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), unmarked)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise PulseError(f"data.encoding cannot be {encoding!r}; give a name such as cp1252") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PulseError(
            f'{path}, line {line}: not {encoding} text; save it as UTF-8, or set data.encoding, as in "cp1252"'
        ) from None
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\0\x1a")


def json_rows(path: Path, text: str) -> Iterator[Row]:
    """Objects one after another, on a line or several each, or in one array."""
    if text.lstrip().startswith("[") and text.rstrip().endswith("]"):
        text = text.replace("[", " ", 1).rstrip()[:-1]
    decoder, position, line, counted = json.JSONDecoder(strict=False), 0, 1, 0
    while (gap := _BETWEEN_OBJECTS.match(text, position)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        place = f"{path}, line {line}"
        try:
            cells, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise PulseError(
                f"{place}: the record is not valid JSON ({error}); correct or remove it"
            ) from None
        if not isinstance(cells, dict):
            raise PulseError(
                f'{place}: not a JSON object; write {{"prompt": ..., "answer": ...}} on each line'
            )
        yield Row(place, cells)


def csv_rows(path: Path, text: str, is_header: Callable[[Sequence[str]], bool]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, delimiter = _find_header(text, is_header)
    body = io.StringIO(text.split("\n", skipped)[-1])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise PulseError(
                f'{place}: a quote is out of place ({error}); put the cell in quotes, and write each " in it as ""'
            ) from None
        if cells is None:
            return
        names = [cell.strip("\ufeff").strip() for cell in cells]
        if not header:
            header = names
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise PulseError(f"{place}: two columns are called {twice[0]!r}; rename one")
        elif any(names[len(header) :]):
            raise PulseError(
                f"{place}: {len(cells)} cells under {len(header)} headings; "
                f"put a cell that holds {delimiter!r} in quotes"
            )
        elif names != header:  # files that were joined repeat it
            yield Row(place, dict(zip_longest(header, cells[: len(header)])), delimiter != ",")


def _find_header(text: str, is_header: Callable[[Sequence[str]], bool]) -> tuple[int, str]:
    """The lines above the header, and the delimiter. With no known heading, the widest line will do."""
    candidates = []
    for number, line in enumerate(text.split("\n", _TITLE_LINES)[:_TITLE_LINES]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(bool(cell.strip()) for cell in cells)
            candidates.append(((is_header(cells), min(width, 2), -number, width), number, delimiter))
    _, number, delimiter = max(candidates, key=lambda candidate: candidate[0])
    return number, delimiter
