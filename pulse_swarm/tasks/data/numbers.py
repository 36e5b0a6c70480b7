"""Numeric answers as people write them, with no guess where a comma or a point could mean two things."""

import re

from pulse_swarm.errors import PulseError
from pulse_swarm.tasks.data.tables import BadRow
from pulse_swarm.tasks.rewards.notation import NUMBER, plain_fractions, plain_signs

# Words after a number that do not change its value, as in "6 (eggs)" and "12 square feet".
_UNIT = re.compile(
    r"(?<=[\d%])(?:\s*\([^\d()]{2,30}\)|\s*°[CF]?|(?: (?!(?:hundred|thousand|[mb]illion|trillion|dozen|[ap]\.?m"
    r"|pi|[abinxyz]|or|and|to|squared|cubed|half|third|quarter|fourth)s?\b)[a-z]+(?:/[a-z]+|\^?[23²³])?){1,3}\.?)\Z"
)


def _bare(answer: str) -> str:
    text = (
        _UNIT.sub("", plain_fractions(plain_signs(answer)).strip())
        .removeprefix("+")
        .removesuffix("%")
        .strip()
    )
    text = re.sub(r"(?<=\d)[\s'\N{RIGHT SINGLE QUOTATION MARK}](?=\d{3}(?![\d/]))", "", text)
    return re.sub(r"^(?:\(([\d.,]+)\)|([\d.,]+)-)$", r"-\1\2", text)  # as accountants write a negative


def looks_numeric(answer: str) -> bool:
    return re.fullmatch(r"-?[\d.,]*\d\.?([eE][-+]?\d+|/\d+)?", _bare(answer)) is not None


def plain_number(answer: str, decimal: str | None) -> str:
    """The answer with a point as its decimal mark, and no separators. None is a mark in doubt."""
    text = _bare(answer).removesuffix(".")
    if decimal == ",":
        text = text.translate(str.maketrans(".,", ",."))
    elif decimal is None and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", text):
        raise PulseError(f'{answer!r} can be read in two ways; set data.decimal to "." or ","')
    if NUMBER.fullmatch(text) and not re.match(r"-?0,|.*/0+$", text):
        return text.replace(",", "")
    if looks_numeric(answer) and "/" not in text:
        mark = "." if decimal == "," else ","
        raise PulseError(
            f'cannot read {answer!r} as a number; if "{mark}" is the decimal mark, '
            f'set data.decimal = "{mark}"; if the answers are lists or codes, give --reward text'
        )
    raise BadRow(
        f"the answer {answer[:60]!r} is not a number; "
        "correct it, pick the number out with data.answer_pattern, or choose another reward"
    )
