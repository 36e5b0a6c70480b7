"""Rows from JSON and CSV files, as editors and spreadsheets save them."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.spec import MAX_TASK_BYTES
from pulse_swarm.text import decode_text

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20
_BROKEN_RECORDS = 100  # each costs a pass over the file, in which the JSON parser finds the error's line
_COUNTED_ROWS = 6_000_000  # more than fit in a task file, so there is no need to count further
_BETWEEN_OBJECTS = re.compile(r"[\s,\ufeff]*")
_NO_OBJECT = 'not a JSON object; write {"prompt": ..., "answer": ...} on each line'

IsHeader = Callable[[Sequence[str]], bool]


class BadRow(PulseError):
    """A fault in one row, which could be left out. The code that catches it adds the row's place."""


class Row(NamedTuple):
    place: str
    """Such as "sums.csv, line 7"."""
    cells: dict[str, Any]
    foreign: bool = False
    """Whether the file's delimiter is not a comma, in which case a comma may be its decimal mark."""
    fault: str = ""
    """Why the row could not be read. It then has no cells."""


class Table(NamedTuple):
    rows: Iterator[Row]
    length: int
    """How many rows there are at least, found without reading each, so that a huge source is refused early."""


def read_text(path: Path, encoding: str) -> str:
    if (size := path.stat().st_size) > MAX_TASK_BYTES:
        raise PulseError(
            f"{path} has {size >> 20} MiB, and the limit is {MAX_TASK_BYTES >> 20}; use a part of it"
        )
    try:
        text = decode_text(path.read_bytes(), encoding)
    except LookupError:
        raise PulseError(f"data.encoding cannot be {encoding!r}; give a name such as cp1252") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise PulseError(
            f"{path}, line {line}: not {error.encoding} text; unpack an archive, save a workbook or a text "
            'as CSV UTF-8, or set data.encoding, as in "cp1252"'
        ) from None
    text = re.sub(r"\r(?:\r*\n)?", "\n", text).lstrip("\ufeff").rstrip("\0\x1a")
    fence = re.match(r"\s*```\w*", text)  # as around a table that was pasted from a chat
    return text[fence.end() :].rstrip().removesuffix("```") if fence else text


def json_table(path: Path, text: str, is_header: IsHeader, key: str | None) -> Table:
    """Read objects that follow one another, or fill an array, or are listed inside one outer object.

    If the outer object has several lists, `key` picks one. "train" is the default, and need not be there.
    """
    rows = _records(path, text)
    first = list(islice(rows, 2))
    if len(first) == 1 and (inner := _inner_table(path, first[0].cells, is_header, key)):
        return inner
    if key not in (None, "train"):
        raise PulseError(f"{path} has no list of rows called {key!r}; check data.split and data.held_out")
    names = [name for row in first[:1] for name in row.cells][:8]
    return Table(chain(first, rows), min((text.count(f'"{name}"') for name in names), default=0))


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
            one_line = text[start] != "[" and re.compile(r"\s*(\{|\Z)").match(text, position)
            if broken > _BROKEN_RECORDS or not one_line:
                raise PulseError(f"{place}: {fault}") from None
            yield Row(place, {}, fault=fault)
            continue
        yield Row(place, cells) if isinstance(cells, dict) else Row(place, {}, fault=_NO_OBJECT)


def _inner_table(path: Path, outer: dict[str, Any], is_header: IsHeader, key: str | None) -> Table | None:
    lists = {name: v for name, v in outer.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
    known = {name: rows for name, rows in lists.items() if is_header(list(rows[0]))}
    if not known and is_header(list(outer)):
        return None
    if not lists and all(isinstance(cells, dict) for cells in outer.values()):
        return Table((Row(f"{path}, row {name!r}", cells) for name, cells in outer.items()), len(outer))
    names = [key] if key and (key in lists or key != "train") else list(known or lists)
    if len(names) > 1:
        raise PulseError(
            f"{path} has rows under {' and '.join(map(repr, names))}; "
            "name those to train on with data.split, and any to measure on with data.held_out"
        )
    if not names or names[0] not in lists:
        return None
    # A text beside the list, such as an instruction, is a column of every row.
    shared = {name: text for name, text in outer.items() if isinstance(text, str)}
    placed = ((f"{path}, {names[0]} row {n}", cells) for n, cells in enumerate(lists[names[0]], 1))
    rows = (Row(p, shared | c) if isinstance(c, dict) else Row(p, {}, fault=_NO_OBJECT) for p, c in placed)
    return Table(rows, len(lists[names[0]]))


def csv_table(path: Path, text: str, is_header: IsHeader) -> Table:
    csv.field_size_limit(MAX_TASK_BYTES)
    skipped, delimiter, headings = _find_header(text, is_header)
    if not is_header(headings) and any(re.search(r"\?|^\W*\d+\W*$|(\S+ ){4}", cell) for cell in headings):
        raise PulseError(
            f"{path}, line {skipped + 1}: this looks like data, so the file has no header row; "
            f"add a first line that names the columns, such as {f'prompt{delimiter}answer'!r}, "
            "or else name the column of prompts with data.prompt"
        )
    records = islice(csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True), _COUNTED_ROWS)
    return Table(_csv_rows(path, text, skipped, delimiter), sum(map(any, records)) - skipped - 1)


def _lines(text: str) -> Iterator[str]:
    """A StringIO takes four bytes for each character, so each holds only a megabyte of whole lines."""
    return chain.from_iterable(
        io.StringIO(part[0]) for part in re.finditer(r"(?s).{1,999999}[^\n]*\n?", text)
    )


def _csv_rows(path: Path, text: str, skipped: int, delimiter: str) -> Iterator[Row]:
    body = islice(_lines(text), skipped, None)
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


def _find_header(text: str, is_header: IsHeader) -> tuple[int, str, list[str]]:
    """How many lines precede the header, its delimiter and its cells. A line with a known heading is preferred."""
    candidates = []
    for number, line in enumerate(islice(_lines(text), _TITLE_LINES)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(bool(cell.strip()) for cell in cells)
            candidates.append(((is_header(cells), min(width, 2), -number, width), (number, delimiter, cells)))
    return max(candidates, key=lambda candidate: candidate[0], default=((), (0, ",", [])))[1]
