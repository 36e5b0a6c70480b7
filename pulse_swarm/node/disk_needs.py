"""The disk that each role needs, in bytes a parameter."""

from dataclasses import dataclass

from pulse_swarm.protocol.exchanges import DITHERED, GATED, ExchangeRules

# Two anchors of 2 while one replaces the other, 4 of patches since the older and 2 before it, 8 of recent
# contributions, and 4 of scratch while an anchor is made. While anchors fail, the patches grow past that.
DISK_BYTES_PER_PARAMETER = 22
VERIFIER_BYTES_PER_PARAMETER = 14  # mapped files: the outer state, two BF16 versions and a round's sum
PARKED_BYTES_PER_PARAMETER = 10  # what a verifier saves at a clean stop
HOLDER_BYTES_PER_PARAMETER = 13  # of each slice: the outer state, one BF16 version, a round's sum, and parts


@dataclass(frozen=True)
class DiskNeeds:
    least_disk: int  # if --max-disk makes the peer drop history
    disk: int


NEEDS = {
    # The model (2), the log's payloads, and what a clean stop saves.
    "trainer": DiskNeeds(14, 2 + DISK_BYTES_PER_PARAMETER + GATED.saved_bytes_per_parameter),
    # The model, two anchors, two more while one is built, and the patches between them.
    "inference": DiskNeeds(6, 20),
    "bootstrap": DiskNeeds(DISK_BYTES_PER_PARAMETER, DISK_BYTES_PER_PARAMETER),
}
# The model, two anchors, the patches on both sides of the newer one, and what a clean stop saves.
DITHERED_TRAINER = DiskNeeds(6, 10 + DITHERED.saved_bytes_per_parameter)
# The model, the log's payloads, and what a clean stop saves.
VERIFIER = DiskNeeds(14, 2 + DISK_BYTES_PER_PARAMETER + PARKED_BYTES_PER_PARAMETER)


def disk_needs(role: str, exchange: ExchangeRules, verifying: bool = False) -> DiskNeeds:
    """Without mapped files. `verifying` is for a peer of another role that the run names as a verifier."""
    if role == "verifier":
        return VERIFIER
    own = DITHERED_TRAINER if role == "trainer" and not exchange.trainers_step else NEEDS[role]
    if not verifying or role == "bootstrap":  # which holds all that a verifier stores
        return own
    parked = exchange.saved_bytes_per_parameter if role == "trainer" else 0
    return DiskNeeds(max(own.least_disk, VERIFIER.least_disk), VERIFIER.disk + parked)
