"""The demo's metrics, gathered from what each peer reports, and the table that shows them."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from pulse_peers.demo.children import Child

HEADER = "round  reward   sent  contribution  vs dense     patch  vs full   time  sync  digests"


@dataclass(frozen=True)
class Round:
    round: int
    reward: float | None
    sent: float
    contribution_bytes: float
    patch_bytes: int
    seconds: float
    sync_seconds: float
    peak_memory_bytes: int
    digests: dict[str, str]

    @property
    def agrees(self) -> bool:
        return len(set(self.digests.values())) == 1

    def row(self, parameters: int) -> str:
        reward = "" if self.reward is None else f"{self.reward:.2f}"
        verdict = f"{len(self.digests)} agree" if self.agrees else "DIFFER"
        return (
            f"{self.round:5}  {reward:>6}  {self.sent:5.1%}  {self.contribution_bytes / 1e6:9.2f} MB  "
            f"{4 * parameters / self.contribution_bytes:7.0f}x  {self.patch_bytes / 1e6:5.2f} MB  "
            f"{2 * parameters / self.patch_bytes:6.0f}x  {self.seconds:4.0f}s  "
            f"{self.sync_seconds / self.seconds:4.0%}  {verdict}"
        )


def outside_steps(trainers: Sequence[Child]) -> float:
    """The share of the whole run that a trainer spent outside its steps: the largest of the trainers' shares."""
    return max(
        1 - sum(event["step_seconds"] for event in rounds) / sum(event["seconds"] for event in rounds)
        for rounds in (trainer.events("trained") for trainer in trainers)
    )


def gather(round: int, trainers: Sequence[Child], server: Child) -> Round | None:
    """The round's metrics, once every peer has got that far."""
    reports = [(child, kind) for child in trainers for kind in ("commit", "trained")] + [(server, "applied")]
    events = {(child, kind): child.events(kind) for child, kind in reports}
    if not all(
        (seen and seen[-1]["round"] >= round) or child.process.poll() == 0
        for (child, _), seen in events.items()
    ):
        return None
    now = [event for seen in events.values() for event in seen if event["round"] == round]
    trained = [event for event in now if event["event"] == "trained" and event["contribution_bytes"]]
    rewards = [event["reward"] for event in trained if event["reward"] is not None]
    # The trainer that finishes its steps last waits for no one else's, so all its other time is synchronisation.
    last = max(trained, key=lambda event: event["stepped_at"])
    return Round(
        round=round,
        reward=fmean(rewards) if rewards else None,
        sent=fmean(event["sent"] for event in trained),
        contribution_bytes=fmean(event["contribution_bytes"] for event in trained),
        patch_bytes=max(event.get("patch_bytes") or 0 for event in now),
        seconds=last["seconds"],
        sync_seconds=last["seconds"] - last["step_seconds"],
        peak_memory_bytes=max(event["peak_memory_bytes"] for event in trained),
        digests={event["peer"]: event["digest"] for event in now if "digest" in event},
    )
