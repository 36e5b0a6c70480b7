"""Numbers as models write them: in prose, with units, in LaTeX."""

import re
from decimal import Decimal
from fractions import Fraction

# Thai and Lao, Burmese, Khmer, kana and Han: a number follows their letters with no space.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_APART = rf"(?:(?<![\w)])|(?<=[{_UNSPACED}])(?<!\d))"
NUMBER = re.compile(
    rf"(?:{_APART}-)?(?:\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+|(?=\.\d)(?<!\.)(?:{_APART}|(?<=\))))(?:\.\d+)?"
    r"(?:[eE][-+]?\d\d?(?![\da-zA-Z_])|/\d+)?"
)
SCIENTIFIC = re.compile(r"(?<![\da-zA-Z.])(?![2-9]e[-+]\d(?!\d))\d+(?:\.\d+)?[eE][-+]?\d\d?(?![\da-zA-Z])")
"""All but such as 2e-1, which may as well hold Euler's number."""
_ANY_SCIENTIFIC = re.compile(r"(?<![\da-zA-Z.])\d+(?:\.\d+)?[eE][-+]?\d\d?(?![\da-zA-Z])")
_GROUP = r"(?:\{[^{}]*\}|\w)"
_REWRITES = [
    (r"\\!|(?<=\d)\\[,; ](?=\d{3}(?!\d))", ""),  # LaTeX's spaces between thousands
    (r"(?<=\d)\s*(?:\\times|\\cdot|[x*\N{MULTIPLICATION SIGN}])\s*10\^\{?(-?\d\d?)\}?", r"e\1"),
    (r"(?<=[a-zA-Z}])\^\{?-?\d\}?|(?<=[ \d][ck]m)[23]\b|(?<=\d m)[23]\b", " "),  # a unit's power
    (r"\\[dt]?frac\s*(?:\{(-?\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))", r"\1\2/\3\4"),
    # A digit in a root, a power or a fraction of letters is not the value. This makes it no number at all.
    (rf"\\[dt]?frac{_GROUP}{{2}}|\\sqrt\s*{_GROUP}|\d\^(?:\{{-?\d+\}}|-?\d+)|(?<=\d)\s*\\pi\b", " 0/0 "),
]
_MIXED = re.compile(r"(\d+)\s*\\[dt]?frac\{(\d+)\}\{(\d+)\}")


def plain_signs(text: str) -> str:
    text = re.sub(r"[\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}]", "-", text)
    return re.sub(r"\\?[$€£]", "", text).replace("{,}", ",")


def last_box(text: str) -> str | None:
    """What the last `\\boxed{}` holds, if it is closed."""
    boxes = list(re.finditer(r"\\(?:boxed|fbox)(?:\s*\{| (\w+))", text))
    if not boxes or boxes[-1][1]:
        return boxes[-1][1] if boxes else None
    inside, depth = text[boxes[-1].end() :], 1
    for brace in re.finditer(r"\\.|[{}]", inside):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return inside[: brace.start()].strip()
    return None


def final_number(text: str) -> Fraction:
    """The last number in the last box, or else in the text. Raises an exception if there is none."""
    box = last_box(text)
    text = plain_signs(box if box and re.search(r"\d", box) else text)
    text = _MIXED.sub(lambda m: f"{int(m[1]) * int(m[3]) + int(m[2])}/{m[3]}", text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    numerator, _, denominator = NUMBER.findall(text)[-1].replace(",", "").partition("/")
    return Fraction(numerator) / int(denominator or 1)


def readings(text: str) -> list[str]:
    """The text as math-verify can read it, with no bold and no e-notation: twice, if an e is in doubt."""
    text = re.sub(r"(?<![\w)])\*\*(.+?)\*\*(?![\w(])", r"\1", text)
    spelt = (p.sub(lambda number: f"{Decimal(number[0]):f}", text) for p in (SCIENTIFIC, _ANY_SCIENTIFIC))
    return list(dict.fromkeys(spelt))
