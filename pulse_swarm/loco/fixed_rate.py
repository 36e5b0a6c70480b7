"""Weighing dithered contributions in a run whose rate is fixed (`max_crowd = 0`): by the steps that they claim."""

from pulse_swarm.loco import agreement, work
from pulse_swarm.loco.dithered_sum import FULL, DitheredSum
from pulse_swarm.loco.report import StepReport
from pulse_swarm.loco.strikes import REASON, Strikes


def weigh(total: DitheredSum, invalid: dict[bytes, str], strikes: Strikes) -> tuple[StepReport, float]:
    """Set each sender's weight and note its strikes. Also returns the factor that turns the sum into a mean."""
    counted = [sender for sender in total.senders if sender.summed]
    work.clip(total, counted)
    measured = agreement.measure(
        {each.peer: agreement.Signs(each.entries, each.dot, each.summed) for each in total.senders}
    )
    strikes.note(measured)
    report = StepReport(
        tuple(sender.peer for sender in counted),
        invalid | {sender.peer: REASON for sender in total.senders if not sender.summed},
        {sender.peer: sender.weight / FULL for sender in counted if sender.weight != FULL},
        work.silent(total, counted),
        {peer: parts / agreement.PARTS for peer, parts in measured.items()},
        work.shown_steps(total, counted),
    )
    steps = [sender.steps for sender in counted]
    return report, min(total.settings.inner_steps, max(steps)) / sum(steps) if steps else 0.0
