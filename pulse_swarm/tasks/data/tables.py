"""Rows from JSON and CSV files, as editors and spreadsheets save them."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import MAX_TASK_BYTES
from pulse_swarm.text import decode_text

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_BROKEN_RECORDS = 100  # the parser counts lines from the top for each
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")
_LINE = re.compile(r"[^\n]*\n|[^\n]+")

IsHeader = Callable[[Sequence[str]], bool]


class BadRow(PulseError):
    """What is wrong with one row, which could be left out. Whoever catches it knows the place."""


class Row(NamedTuple):
    place: str
    """Such as "sums.csv, line 7"."""
    cells: dict[str, Any]
    foreign: bool = False
    """From a file whose cells are not split by commas, as where the comma is the decimal mark."""
    fault: str = ""
    """Why it has no cells."""


def read_text(path: Path, encoding: str) -> str:
    if (size := path.stat().st_size) > MAX_TASK_BYTES:
        raise PulseError(
            f"{path} has {size >> 20} MiB, and the limit is {MAX_TASK_BYTES >> 20}; use a part of it"
        )
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise PulseError(f"{path} is a workbook or an archive; unpack it, or save it as CSV UTF-8")
    try:
        text = decode_text(data, encoding)
    except LookupError:
        raise PulseError(f"data.encoding cannot be {encoding!r}; give a name such as cp1252") from None
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise PulseError(
            f"{path}, line {line}: not {error.encoding} text; "
            'save it as UTF-8, or set data.encoding, as in "cp1252"'
        ) from None
    del data
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").rstrip("\0\x1a")


def json_rows(path: Path, text: str, is_header: IsHeader, key: str | None) -> Iterator[Row]:
    """Objects one after another, in an array, or inside one object: under `key`, if it has several lists.

    The key "train" is the default, and need not be there.
    """
    rows = _records(path, text)
    first = list(islice(rows, 2))
    if len(first) == 1 and (inner := _inner_rows(path, first[0].cells, is_header, key)):
        yield from inner
    elif key not in (None, "train"):
        raise PulseError(f"{path} has no list of rows called {key!r}; check data.split and data.held_out")
    else:
        yield from first
        yield from rows


def _records(path: Path, text: str) -> Iterator[Row]:
    position, end = 0, len(text)
    if (opening := re.match(r"\s*\[", text)) and not text[(closing := text.rfind("]")) + 1 :].strip():
        position, end = opening.end(), closing
    decoder, line, counted, broken = json.JSONDecoder(strict=False), 1, 0, 0
    while (gap := _BETWEEN_OBJECTS.match(text, position)) and (start := gap.end()) < end:
        line, counted = line + text.count("\n", counted, start), start
        place = f"{path}, line {line}"
        try:
            cells, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            fault, broken = f"the record is not valid JSON ({error}); correct or remove it", broken + 1
            position = text.find("\n", start) + 1 or end
            # Only where each record has a line is it clear where the next one starts.
            if (
                broken > _BROKEN_RECORDS
                or not re.compile(r"\s*(\{|\Z)").match(text, position)
                or text[start] == "["
            ):
                raise PulseError(f"{place}: {fault}") from None
            yield Row(place, {}, fault=fault)
            continue
        fault = 'not a JSON object; write {"prompt": ..., "answer": ...} on each line'
        yield Row(place, cells) if isinstance(cells, dict) else Row(place, {}, fault=fault)


def _inner_rows(path: Path, outer: dict[str, Any], is_header: IsHeader, key: str | None) -> list[Row]:
    lists = {
        name: rows
        for name, rows in outer.items()
        if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    known = {name: rows for name, rows in lists.items() if is_header(list(rows[0]))}
    if not known and is_header(list(outer)):
        return []
    if not lists and all(isinstance(cells, dict) for cells in outer.values()):
        return [Row(f"{path}, row {name!r}", cells) for name, cells in outer.items()]
    names = [key] if key and (key in lists or key != "train") else list(known or lists)
    if len(names) > 1:
        raise PulseError(
            f"{path} has rows under {' and '.join(map(repr, names))}; "
            "name those to train on with data.split, and any to measure on with data.held_out"
        )
    # A text beside the list, such as an instruction, is a column of every row.
    shared = {name: text for name, text in outer.items() if isinstance(text, str)}
    return [
        Row(place, shared | cells) if isinstance(cells, dict) else Row(place, {}, fault="not a JSON object")
        for name in names
        for number, cells in enumerate(lists.get(name, []), 1)
        for place in [f"{path}, {name} row {number}"]
    ]


def csv_rows(path: Path, text: str, is_header: IsHeader) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    skipped, delimiter = _find_header(text, is_header)
    body = (line[0] for line in islice(_LINE.finditer(text), skipped, None))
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
            fault = f"{len(cells)} cells under {len(header)} headings; put a cell that holds {delimiter!r} in quotes"
            yield Row(place, {}, fault=fault)
        elif names != header:  # files that were joined repeat it
            yield Row(place, dict(zip_longest(header, cells[: len(header)])), delimiter != ",")


def _find_header(text: str, is_header: IsHeader) -> tuple[int, str]:
    """The lines above the header, and the delimiter. With no known heading, the widest line will do."""
    candidates = []
    for number, line in enumerate(islice(_LINE.finditer(text), _TITLE_LINES)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[0]], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(bool(cell.strip()) for cell in cells)
            candidates.append(((is_header(cells), min(width, 2), -number, width), number, delimiter))
    _, number, delimiter = max(candidates, key=lambda candidate: candidate[0], default=((), 0, ","))
    return number, delimiter
