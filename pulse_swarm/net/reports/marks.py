"""When a trainer's recent contributions deserve the organiser's attention. A mark changes nothing in the run."""

from collections.abc import Sequence

from pulse_swarm.protocol.reports import Mark, Verdict

WINDOW = 20  # contributions

ADVICE: dict[Mark, str] = {
    "clipped": "are far larger than the others', and are scaled down; check the learning rate",
    "left out": "are left out by screening; `pulse-swarm status` gives the reason",
    "sends nothing": "are empty while others' are not; check that the steps change the weights",
    "disagrees": "do not point the way that the others' do; check the data, the reward and the sign of the loss",
}


def marks_for(recent: Sequence[Verdict]) -> tuple[Mark, ...]:
    """`recent` is up to WINDOW verdicts, oldest first."""
    last = recent[-10:]
    found: dict[Mark, bool] = {
        "clipped": sum(verdict.clipped for verdict in last) >= 3,
        "left out": sum(verdict.left_out is not None for verdict in last) >= 3,
        "sends nothing": sum(verdict.empty for verdict in last) >= 8,
    }
    return tuple(mark for mark, holds in found.items() if holds)
