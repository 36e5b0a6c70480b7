"""The exchanges that a run can use, each with the rules that follow from it.

An exchange is the method by which trainers' work becomes the next version of the weights. Code that depends
on the exchange reads the rule that it needs here, and does not compare names. The arithmetic is in
`pulse_swarm.loco`, and docs/design/exchange.md explains it.
"""

from dataclasses import dataclass, replace
from typing import Literal

ExchangeName = Literal["pulse", "pulse-fp32", "dense", "publish", "dither"]

PATCH_BYTES_PER_PARAMETER = 2.02  # of a patch that stores every block raw, which is the largest
# A dithered trainer does not wait for its round to close, so it may take this many times H steps.
MAX_STEPS_FACTOR = 16


@dataclass(frozen=True)
class ExchangeRules:
    has_outer_step: bool
    """False where one trainer publishes whole versions, so that there is nothing to sum, verify or roll back."""
    trainers_step: bool
    """Whether every trainer holds the outer state, fetches all contributions and takes the outer step itself."""
    needs_verifiers: bool
    """Whether only the verifiers take the outer step. No trainer can then go on until they have sealed a round."""
    has_error_buffer: bool
    """Whether a trainer sends values from an error buffer, or else whole steps of a size that follows from `lr`."""
    can_follow_crowd: bool
    """Whether the rate can follow the crowd, which takes verifiers that measure each contribution's work."""
    steps_factor: int
    """A contribution may claim this many times H steps."""
    raw_entry_bytes: int
    """Of an entry in a block of a contribution that is stored raw."""
    dispute_rounds: int
    """Unsealed rounds in a row, after which attesters assume that their states differ."""
    saved_bytes_per_parameter: int
    """What a trainer writes to its home at a clean stop."""

    def verifies_beside(self, role: str) -> bool:
        """Whether a peer that is named as a verifier needs an outer state apart from what its role holds."""
        return role != "verifier" and not (role == "trainer" and self.trainers_step)


DITHERED = ExchangeRules(
    has_outer_step=True,
    trainers_step=False,
    needs_verifiers=True,
    has_error_buffer=False,
    can_follow_crowd=True,
    steps_factor=MAX_STEPS_FACTOR,
    raw_entry_bytes=1,
    dispute_rounds=1,
    saved_bytes_per_parameter=14,  # the sealed weights, the FP32 weights and AdamW
)
GATED = ExchangeRules(
    has_outer_step=True,
    trainers_step=True,
    needs_verifiers=False,
    has_error_buffer=True,
    can_follow_crowd=False,
    steps_factor=1,
    raw_entry_bytes=4,
    dispute_rounds=3,
    saved_bytes_per_parameter=22,  # the outer state, the sealed weights, the error buffer and AdamW
)
PUBLISHED = replace(GATED, has_outer_step=False, trainers_step=False)

EXCHANGES: dict[ExchangeName, ExchangeRules] = {
    "dither": DITHERED,
    "pulse": replace(GATED, raw_entry_bytes=1),
    "pulse-fp32": GATED,
    "dense": GATED,
    "publish": PUBLISHED,
}
