"""Numbers and boxes as models write them: in prose, with units, in LaTeX."""

import re
import unicodedata
from fractions import Fraction
from typing import NamedTuple

# Thai and Lao, Burmese, Khmer, kana and Han: a number follows their letters with no space.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_APART = rf"(?:(?<![\w)])|(?<=[{_UNSPACED}])(?<!\d))"
NUMBER = re.compile(
    rf"(?:{_APART}-)?(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+|(?=\.\d)(?<!\.)(?:{_APART}|(?<=\))))(?:\.\d+)?"
    r"(?:[eE][-+]?\d\d?(?![\da-zA-Z_])|/\d+)?"
)
_GROUP = r"(?:\{(?:[^{}]|\{[^{}]*\})*\}|\w)"
_NO_NUMBER = " 0/0 "
_REWRITES = [
    (r"<<[^<>]*>>", ""),  # GSM8K's notes to a calculator
    (r"\\!|(?<=\d)(?:\\[,; ]|[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ""),  # spaces between thousands
    (r"(?<=\d)\s*(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}])\s*10\^\{?(-?\d\d?)\}?", r"e\1"),
    (r"\^\s*\{?\\circ\}?", " "),
    # A unit's power is no number.
    (r"(?:(?<=[a-zA-Z]{2})|(?<=[m}]))\^\{?-?\d\}?|(?<=[ \d][ck]m)[23]\b|(?<=\d m)[23]\b", " "),
    (r"\\[dt]?frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    # A digit in a root, a power or a fraction of letters is not the value.
    (rf"\\[dt]?frac{_GROUP}{{2}}|(?:\\?sqrt|√)\s*(?:\(.*?\)|[\d.]+|{_GROUP})", _NO_NUMBER),
    (r"[\w)]\^(?:\{[^{}]*\}|-?\w+)|\d[²³]|(?<=\d)\s*(?:\\pi\b|π)", _NO_NUMBER),
]
_MIXED = re.compile(r"(?<![\d./])(\d+)(?:\s*\\[dt]?frac\{(\d+)\}\{(\d+)\}|(?: | and )(\d+)/(\d+))")
_OPERATOR = r"(?:[+\N{MULTIPLICATION SIGN}÷]|(?<!\*)\*(?!\*)|\\times|\\cdot|\\div|\\pm|[-x,]| / | or )"
_FUNCTIONS = r"(?:sqrt|sin|cos|tan|log|ln|exp|pi|inf|mod)\b"
# Beside a number, these make a formula of it. Other words are taken for its unit.
_FORMULA = (
    rf"[!+<>≤≥±∞|]|(?<![a-zA-Z]){_FUNCTIONS}|\d(?![ghlms])[a-z]\b|\b[a-z] ?[-/] ?\d"
    r"|\\(?!text|math|mbox|q?quad|degree|left|right|displaystyle|bf|rm|mu\b|Omega)[a-zA-Z]"
)


class Box(NamedTuple):
    start: int
    end: int
    content: str


def boxes(text: str) -> list[Box]:
    """Each `\\boxed{}` that is closed and not empty."""
    found: list[Box] = []
    for box in re.finditer(r"\\(?:boxed|fbox)(?:\s*\{| (\w+))", text):
        depth, end, content = 1, box.end(), box[1]
        for brace in () if content else re.compile(r"\\.|[{}]").finditer(text, end):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                content, end = text[end : brace.start()].strip(), brace.end()
                break
        if content:
            found.append(Box(box.start(), end, content))
    return found


def last_box(text: str) -> str | None:
    return found[-1].content if (found := boxes(text)) else None


def is_prose(text: str) -> bool:
    """Whether it has words, apart from LaTeX's commands and the names of functions."""
    text = re.sub(r"\\(?:text[a-z]*|mathrm|begin|end)\s*\{[^{}]*\}", "", text)
    return (
        re.search(rf"(?<![\\a-zA-Z])(?!{_FUNCTIONS})(?:[a-zA-Z]{{3}}|(?i:is|so|it)\b)|[{_UNSPACED}]", text)
        is not None
    )


def plain_signs(text: str) -> str:
    text = re.sub(r"[\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}]", "-", text)
    return re.sub(r"\\?[$€£]", "", text).replace("{,}", ",")


def plain_fractions(text: str) -> str:
    """Write 3 1/2, 3½ and 3\\frac{1}{2} as 7/2."""

    def improper(mixed: re.Match[str]) -> str:
        whole, numerator, denominator = map(int, filter(None, mixed.groups()))
        return f"{whole * denominator + numerator}/{denominator}" if numerator < denominator else mixed[0]

    text = re.sub(r"(?:(?<=\d) )?([¼-¾⅐-⅞])", lambda part: " " + unicodedata.normalize("NFKC", part[1]), text)
    return _MIXED.sub(improper, text.replace("\N{FRACTION SLASH}", "/"))


def only_number(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with a unit, or an equation that ends in one."""
    text = re.split(r"(?<![<>!])=|≈|\\approx", _rewritten(text))[-1]
    text = re.sub(r"(?<=\d) (?=\d{3}(?!\d))|(?<=^-) ", "", text.strip())
    numbers = NUMBER.findall(text)
    return _value(numbers[0]) if len(numbers) == 1 and not re.search(_FORMULA, text) else None


def last_number(text: str) -> Fraction | None:
    """None if it is only the last term of a sum or the like, or the last of several guesses."""
    text = _rewritten(text)
    numbers = list(NUMBER.finditer(text))
    if len(numbers) > 1 and re.fullmatch(rf" *{_OPERATOR} *", text[numbers[-2].end() : numbers[-1].start()]):
        return None
    return _value(numbers[-1][0]) if numbers else None


def _rewritten(text: str) -> str:
    text = plain_fractions(plain_signs(text))
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


def _value(number: str) -> Fraction | None:
    numerator, _, denominator = number.replace(",", "").partition("/")
    return Fraction(numerator) / int(denominator or 1) if int(denominator or 1) else None
