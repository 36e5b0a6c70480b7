"""Output for a terminal or a pipe, in which no text from a run is taken for markup or control codes."""

import re
from collections.abc import Collection, Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text


def plain_console() -> Console:
    """Long lines are left to the terminal, so that a pipe gets each one whole."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], left: Collection[str] = ()) -> Text:
    """rich's own Table cuts cells short to fit a width, and a cut digest or number is worse than a long line."""
    lines = [columns, *([*row, *[""] * (len(columns) - len(row))] for row in rows)]
    widths = [max(map(cell_len, cells)) for cells in zip(*lines, strict=True)]

    def pad(cell: str, column: str, width: int) -> str:
        room = " " * (width - cell_len(cell))
        return cell + room if column in left else room + cell

    head, *body = ("  ".join(map(pad, line, columns, widths)).rstrip() for line in lines)
    return Text("\n").join([Text(head, "bold"), *map(Text, body)])


def quoted(label: str, text: str) -> str:
    """Whole and indented, with what could steer a terminal written as escapes."""
    shown = re.sub(r"[\0-\x08\x0b-\x1f\x7f-\x9f]", lambda control: repr(control[0])[1:-1], text)
    return f"  {label + ':':11}" + shown.replace("\n", "\n" + " " * 13)
