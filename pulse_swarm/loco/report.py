"""What an outer step made of each contribution."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class StepReport:
    """Everything is by peer id."""

    counted: tuple[bytes, ...]  # those in the sum
    left_out: dict[bytes, str]  # the reason
    clipped: dict[bytes, float]  # the factor by which it was scaled down; these are counted too
    silent: tuple[bytes, ...] = ()  # those that are counted and hold nothing, or next to it
    agreement: dict[bytes, float] = field(default_factory=dict)  # from -1 to 1, where it can be measured
    work: dict[bytes, int] = field(default_factory=dict)  # the local steps that a counted one shows
