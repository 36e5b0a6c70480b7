"""How a part of the check ends, other than by passing."""


class Skipped(Exception):
    """This machine can't run it. Any other exception is a failure."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)
