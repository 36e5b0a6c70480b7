"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal

from rich.text import Text

_STYLES = {"ok": "green", "warn": "yellow", "FAIL": "bold red", "skip": "dim"}


@dataclass(frozen=True)
class Finding:
    """FAIL stops a peer from taking part; with a warning it takes part less well."""

    verdict: Literal["ok", "warn", "FAIL", "skip"]
    check: str
    text: str
    remedy: str = ""

    def render(self) -> Text:
        remedy = f"\n{'':17}fix: {self.remedy}" if self.remedy else ""
        return Text.assemble(
            (f"{self.verdict:6}", _STYLES[self.verdict]), f"{self.check:11}{self.text}{remedy}"
        )
