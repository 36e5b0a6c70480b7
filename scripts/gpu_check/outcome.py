"""How a part of the check ends, other than by passing."""


class Skipped(Exception):
    """This machine can't run it. Any other exception is a failure."""

    code, verdict = 3, "skipped"


class PartlySkipped(Skipped):
    """What this machine could run of it has passed."""

    code, verdict = 4, "passed in part"


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)
