"""Finding the answer that a reply states. Every built-in reward that compares answers starts here.

A reply states at most one answer, so that a model gains nothing by offering several. `statements` finds where
it does so, and the other functions read a number, an option's letter or a short text from there.
"""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction
from string import ascii_uppercase as LETTERS
from typing import Literal, NamedTuple

from pulse_swarm.tasks.rewards import notation

_TAGS = (
    r"<answer>((?:(?!<answer>).)*?)</answer>|<\|begin_of_box\|>(.*?)<\|end_of_box\|>"
    r'|"(?:final_)?answer":\s*(?:"([^"]*)"|([-\d.]+))'
)
# GSM8K's mark. Other lines that start so are Markdown headings.
_HASHES = r"(?m)####[ \t]*(?:([-$\d][\d,./]*)[ \t]*$|([^\n#]+)\s*\Z)"
_PHRASE = re.compile(
    r"(?<!wrong )(?<!incorrect )(?:\banswer(?: to (?:the|this|your) \w+)?"
    r"|\b(?:correct|right|best|my) (?:choice|option))"
    r"[*_]*(?: (?:is|would be|should be|must be)\b[*_]*:?|[ \t]*[:=]|(?=\n))(?:\*\*(?=\s))?\s*"
    r"|答案(?:是|为|為)?[:\N{FULLWIDTH COLON}]?\s*",
    re.IGNORECASE,
)
_SENTENCE_END = r"(?<!\\right)[.!?](?:\s|$)|[\n\N{IDEOGRAPHIC FULL STOP}]"
_EXPLANATION = r",? (?:because|since|which|as|not|but)\b|\s\((?=[a-zA-Z]{2})"
_BETWEEN_BOXES = re.compile(r"(?:[\s$,;&{}]|\\[()\[\],; ]|\\q?quad|\\text|and|or|\w(?:_\w)?\s*=)*")


class Statement(NamedTuple):
    text: str
    kind: Literal["marked", "phrase", "whole"]
    """Marked text is all that a box or tags hold. A phrase is all that follows words such as "The answer is"."""

    @property
    def clause(self) -> str:
        """The text without the explanation that may follow a phrase's answer."""
        if self.kind != "phrase":
            return self.text
        display = re.match(r"(?s)\$\$.+?\$\$|\\\[.+?\\\]", self.text)
        return display[0] if display else re.split(f"{_SENTENCE_END}|{_EXPLANATION}", self.text)[0]


def last_match(pattern: str, text: str) -> str | None:
    """The first group of the pattern's last match, or all of that match if no group took part in it."""
    matches = list(re.finditer(pattern, text, re.DOTALL))
    return next((g for g in matches[-1].groups() if g is not None), matches[-1][0]) if matches else None


def statements(reply: str) -> Iterator[Statement]:
    """Where the reply may state its answer, likeliest first. The first that holds one counts."""
    if (tagged := last_match(_TAGS, reply)) is not None:
        reply = tagged
    if boxed := last_boxes(reply) or last_match(_HASHES, reply):
        yield Statement(boxed.strip(), "marked")
        return
    for phrase in reversed(list(_PHRASE.finditer(reply))):
        yield Statement(reply[phrase.end() :].strip(), "phrase")
    is_bare = tagged is not None and not notation.is_prose(tagged)
    yield Statement(reply.strip(), "marked" if is_bare else "whole")


def last_boxes(reply: str) -> str:
    """The last box corrects any earlier one, but boxes side by side are the parts of one answer."""
    boxes = notation.boxes(reply)
    first = len(boxes) - 1
    while first > 0 and _BETWEEN_BOXES.fullmatch(reply, boxes[first - 1].end, boxes[first].start):
        first -= 1
    return ", ".join(dict.fromkeys(box.content for box in boxes[first:]))


def stated_number(reply: str) -> Fraction | None:
    """None if the reply gives an expression, a list or no number at all."""
    for statement in statements(reply):
        if statement.kind == "marked":
            return notation.only_number(statement.text)
        if statement.kind == "whole":
            # A number in bold is the result, unless it labels its line or a later line has numbers.
            bold = re.search(r"(?<=\S) \*\*([-$\d][^*\n]*)\*\*[^*\n]*\D*\Z", statement.text)
            return notation.last_number(bold[1] if bold else statement.text)
        if is_conclusion(statement) and (number := notation.only_number(statement.clause)) is not None:
            return number
    return None


def is_conclusion(phrase: Statement) -> bool:
    """Whether it gives a value. Models also write "Answer:" before the first step of their working."""
    is_last = not re.search(rf"(?s)(?:{_SENTENCE_END}).*\d", phrase.text)
    words = re.findall(r"(?<![\\\w])[^\W\d]{2,}", phrase.clause)
    return is_last or (len(words) <= 2 and "=" not in phrase.clause)


# A capital that stands alone, other than the pronoun in "I think" and the article in "A sea".
_LETTER = (
    r"(?<![A-Za-z0-9'-])(?<!not )(?![AI] (?!(?:is|or|and|because|since|as|seems)\b)[a-z\d]|I['\u2019])"
    r"([A-Z])(?![A-Za-z0-9-])"
)
_LIST_OF_LETTERS = rf"{_LETTER}\)?(?:[ ,/&]|\bor\b|\band\b|maybe|it is|(?i:option))+\(?{_LETTER}"
_LISTING = r"\(?A[.):] [^\n.]*\s\(?B[.):] "  # as in a copy of the question's options
_CHOSEN = (
    rf"{_LETTER}\)? is (?:the )?(?:correct|right|best|answer)|(?:choose|pick|select|go with) (?:option )?\(?{_LETTER}"
    rf"|(?:\bis|'s|\bbe) (?:option )?\(?{_LETTER}\)?\.?\Z|\A(?i:option|choice) \(?{_LETTER}\)?(?:[.:]|\Z)"
)


def stated_letter(reply: str, options: dict[str, str]) -> str | None:
    """The option that the reply chooses, by its letter or else by its whole text."""
    for statement in statements(reply):
        text = _plain_letters(statement.clause)
        if statement.kind != "whole" and re.match(_LISTING, _plain_letters(statement.text)):
            return None
        if re.fullmatch(r"\(?[a-zA-Z][).:]*", text):
            return text.strip("().:").upper()
        if statement.kind == "whole":
            letters = _letters_in_reply(text)
        elif re.search(_LIST_OF_LETTERS, text):
            return None
        else:
            labelled = re.match(rf"(?i:option |choice )?\(?{_LETTER}", text)
            letters = {labelled[1]} if labelled else set(re.findall(_LETTER, text))
        letters = letters or {letter for letter, option in options.items() if _says(statement, option)}
        if letters:
            return letters.pop() if len(letters) == 1 else None
    return None


def _plain_letters(text: str) -> str:
    """Write 'B' as B, and b) as B)."""
    text = re.sub(r"'([A-Z])'", r"\1", _without_markup(text))
    return re.sub(r"(?<!\S)\(?[a-j]\)", lambda label: label[0].upper(), text)


def _letters_in_reply(text: str) -> set[str]:
    """With no phrase to go by: a verdict on a letter, a letter alone on a line, or one that labels a line."""
    if (chosen := last_match(_CHOSEN, text)) and not re.search(_LIST_OF_LETTERS, text):
        return {chosen}
    alone = re.findall(r"(?m)^[ \t]*\(?([A-Z])[).]*[ \t]*$", text)
    labels = re.findall(r"(?m)(?:^[ \t]*\(?|\(|[ \t](?=[A-Z]\)))([A-Z])(?:[).:]|,? because| - )", text)
    return set(alone or [*labels, *(options_in(text) if labels else ())])


def options_in(question: str) -> dict[str, str]:
    """The options that a text lists as "A) red B) blue", "(a) red (b) blue" or the like, by their letters."""
    for letters in (LETTERS, LETTERS.lower()):
        marks: list[re.Match[str]] = []
        found: list[re.Match[str]] = []
        for mark in re.finditer(rf"(?<![^\s,;])\(?([{letters}]) ?[.):]\s*", question):
            if mark[1] == letters[0]:
                marks = [mark]
            elif letters.index(mark[1]) == len(marks):
                found = marks = [*marks, mark]
        if found:
            ends = [*(mark.start() for mark in found[1:]), len(question)]
            texts = (
                question[mark.end() : end].partition("\n")[0] for mark, end in zip(found, ends, strict=True)
            )
            return {letter: text.strip(" ,;") for letter, text in zip(LETTERS, texts, strict=False)}
    return {}


# What ends a clause, unless the answer is itself a list with that mark. A comma does not end one before an
# alternative or a further item.
_CLAUSE_ENDS = {
    "\n": r"[.!](?:\s|\Z)|\n| because | since ",
    ", ": r",\s(?!(?:\S+ ){0,3}or |(?:\S+ )?and |[^\s,]+(?:[,.]?\s*\Z|[,.]\s|\n))",
    **{mark: re.escape(mark) for mark in ("; ", ": ", " (", " - ")},
}


def states_text(reply: str, answer: str, ignore_case: bool = True, prompt: str = "") -> bool:
    """Whether the reply gives this short text as its answer, alone or in a sentence."""
    if _plain(reply, ignore_case) == _plain(answer, ignore_case):
        return True
    statement = next(statements(reply))
    if statement.kind == "whole":
        statement = Statement(_without_framing(statement.text, prompt), "whole")
    return _says(statement, answer, ignore_case)


def _without_framing(reply: str, prompt: str) -> str:
    """Drop an opening "Sure!", a label such as "Topic:", and the question's words in "Paris is the capital"."""
    reply = re.sub(r"\A(?:Sure|Certainly|Of course)[!,.]\s+", "", reply)
    if labelled := re.fullmatch(r"[\w* ]{1,30}:\** ((?:\S+ ){0,3}\S+)", reply):
        return labelled[1]
    words = (last_match(r"(?i)\bwh(?:at|o|ich) ([^?.\n]+)\?", prompt) or "").split()
    for repeated in (words, words[1:]):
        ending = rf"(?i)([^\n]+?),? {re.escape(' '.join(repeated))}(?:[.!,]|\Z)"
        if len(repeated) > 1 and (subject := re.match(ending, reply)):
            return subject[1]
    return reply


def _says(statement: Statement, answer: str, ignore_case: bool = True) -> bool:
    text, wanted = statement.text, _plain(answer, ignore_case)
    if _plain(text, ignore_case) == wanted:
        return True
    if statement.kind == "marked":
        return False
    bold = [span for span in re.findall(r"\*\*([^*\n]+)\*\*(?!:)", text) if not span.endswith(":")]
    concluded = last_match(r"(?:[.!?]\s+|\n)(?:So|Therefore|Thus|Hence),? ([^\n]+)\Z", text)
    if statement.kind == "whole" and (concluded or len(bold) == 1):
        text = concluded or bold[0]
    # The answer opens the first clause or follows its "is", and ends that clause, so no later one is paid too.
    ends = "|".join(end for mark, end in _CLAUSE_ENDS.items() if mark not in wanted)
    lead = rf"(?:(?:(?!{'|'.join(_CLAUSE_ENDS.values())})[^.?,])*(?:\bis|\bare|\bwas|\bwere|'s):? (?:(?i:the|an?) )?)?"
    pattern = rf"{lead}{re.escape(wanted)}(?:\Z|{ends})"
    return re.match(pattern, _plain(text, ignore_case, lines=True)) is not None


def _without_markup(text: str) -> str:
    text = re.sub(r"\\(?:text|math)[a-z]*\s*\{([^{}]*)\}", r"\1", unicodedata.normalize("NFKC", text))
    return re.sub(r"\*\*|[`$]|\\[()\[\]]|(?<!\S)\*(?=\w)|(?<=\w)\*(?!\w)", "", text).strip()


def _plain(text: str, ignore_case: bool, lines: bool = False) -> str:
    """Without what does not change an answer: markup, quotes, a leading article and a full stop."""
    plain = re.sub(r"[^\S\n]+" if lines else r"\s+", " ", _without_markup(text))
    plain = re.sub(r"(?<!\w)[\"'\u201c\u2018](?=\w)|(?<=[\w.])[\"'\u201d\u2019](?!\w)", "", plain)
    plain = (
        re.sub(r"\A(?i:the|an?) (?=\w\w)|(?<=\w)[.!\N{IDEOGRAPHIC FULL STOP}]\Z", "", plain) or text.strip()
    )
    return plain.casefold() if ignore_case else plain
