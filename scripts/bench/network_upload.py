"""An honest upload over a far, lossy link has to count, though another trainer's arrives long before it."""

import time
from pathlib import Path

import network_lab as lab
import network_peers as peers
from network_lab import ask, crew

from pulse_swarm.protocol.round_deadline import SLOWEST_UPLINK

ROUND_TRIP, LOSS, SIZE, SLACK_SECONDS = 0.15, 0.01, 6_000_000, 1.0


def measure(scratch: Path) -> list[bool]:
    """The NATs pick random ports, so that the upload has no way round."""
    homes = lab.build(["random"] * 2, ROUND_TRIP, LOSS)
    lab.use_reno(homes[0])
    code = peers.found(scratch / "server", 10**9, len(homes), slack_seconds=SLACK_SECONDS)
    with crew() as start:
        start("server", peers.bootstrap, code, scratch / "server").reply()
        trainers = [start(home, peers.trainer, code, scratch / home, SIZE) for home in homes]
        for trainer in trainers:
            trainer.reply()
        for round, size in enumerate((100, SIZE), 1):  # a first round waits for all, however long they take
            ask(trainers, ("store", round, size))
            started = time.monotonic()
            ends, counts = zip(*ask(trainers, ("exchange", round)), strict=True)
    claim = (
        f"with Reno at {ROUND_TRIP * 1000:.0f} ms and {LOSS:.0%} loss, a round took {min(ends) - started:.0f} s and "
        f"counted {min(counts)} of {len(homes)} uploads, whose size alone buys {SIZE / SLOWEST_UPLINK:.0f} s"
    )
    return [lab.judge(claim, min(counts) == len(homes))]
