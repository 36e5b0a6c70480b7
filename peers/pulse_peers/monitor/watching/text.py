"""Text from the run, with nothing left in it that a terminal or a browser would act on."""

from pulse_swarm.protocol.presence import is_plain


def line(text: str) -> str:
    return "".join(character if is_plain(character) else "?" for character in text)


def passage(text: str) -> str:
    return "\n".join(map(line, text.expandtabs(4).replace("\r\n", "\n").split("\n")))
