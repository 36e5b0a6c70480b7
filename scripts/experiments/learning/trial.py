"""A whole run in one process, with real GRPO: the dithered exchange with its real bytes, or DiLoCo."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, Literal

import torch

from pulse_swarm import loco, sync
from pulse_swarm.models.devices import pick_device
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.tasks.task import Task
from scripts.experiments.learning.miniature import Miniature, MiniatureLearner
from scripts.experiments.learning.parts import Examiner, Rows, visible

# What a faulty trainer makes of each step's movement.
FAULTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "negates": torch.neg,
    "thirtyfold": lambda moved: 30 * moved,
    "zeros": torch.zeros_like,
    "noise": lambda moved: moved * (2 * torch.randint_like(moved, 2) - 1),
}


@dataclass(frozen=True)
class Member:
    steps: int = 4  # in a round
    joins: int = 1  # its first round
    misses: int = 0  # the commit leaves out its contribution in one round of this many
    crashes: int = 0  # it loses its weights and optimizer in one round of this many
    fault: str | None = None


@dataclass(frozen=True)
class Trial:
    """`overlap` is the share of a round's steps that are taken before the last round's patch arrives."""

    exchange: Literal["dither", "diloco"]
    members: tuple[Member, ...] = (Member(), Member())
    overlap: float = 0.5
    inner_steps: int = 4
    rounds: int = 10
    lr: float = 5e-6
    prompts: int = 6
    samples: int = 16
    score_every: int = 2
    goal: float | None = None  # the accuracy at which to stop
    seed: int = 1

    @property
    def settings(self) -> loco.RoundSettings:
        bound = 8 * self.inner_steps * self.lr
        return loco.RoundSettings("dither", inner_steps=self.inner_steps, step_bound=bound, lr=self.lr)


class Pretrained:
    """A Hugging Face model and a task, trained by the product's learner."""

    def __init__(self, folder: Path, task: Task) -> None:
        self._folder, self._task, self._examiner = folder, task, Examiner(folder, task)

    def learner(self, lr: float, prompts: int, samples: int, seed: int) -> GrpoLearner:
        return GrpoLearner(
            self._folder, self._task, GrpoSettings(lr, prompts, samples), pick_device(None), seed
        )

    def scores(self, weights: Mapping[str, torch.Tensor]) -> dict[str, float]:
        return {"accuracy": self._examiner.accuracy(weights), "text_loss": self._examiner.text_loss()}


class Volunteer:
    def __init__(self, member: Member, number: int, learner: GrpoLearner | MiniatureLearner) -> None:
        self.member, self.number, self.learner = member, number, learner
        self.rewards: list[float] = []  # of this round's steps so far

    def due(self, period: int, round: int) -> bool:
        return period > 0 and (round + self.number) % period == 0

    def train(self, share: float) -> None:
        """Take steps until this share of the round's are done."""
        weights, fault = self.learner.weights, self.member.fault
        while len(self.rewards) < round(share * self.member.steps):
            before = {name: weight.clone() for name, weight in weights.items()} if fault else {}
            self.rewards.append(self.learner.step().reward)
            for name, start in before.items():
                weights[name].copy_(start + FAULTS[str(fault)](weights[name] - start))


class Diloco:
    """Plain DiLoCo, with no overlap, whose master weights start spread over their BF16 cells.

    From the centres they would change nothing visible at first, which would flatter what it is compared with.
    """

    def __init__(self, trial: Trial, volunteers: list[Volunteer], scratch: Path) -> None:
        self._volunteers, self.weights = volunteers, {}
        for name, base in visible(volunteers[0].learner.weights).items():
            cell = torch.exp2((base.view(torch.int16) >> 7 & 0xFF).clamp(min=8) - 134.0)
            moved = base.float() + (torch.rand(base.shape) - 0.5) * 0.98 * cell
            self.weights[name] = torch.where(moved.bfloat16() == base, moved, base.float())
        settings = trial.settings
        self._optimizer = torch.optim.SGD(
            self.weights.values(), settings.outer_lr, settings.outer_momentum, nesterov=True
        )
        self._load()

    def _load(self) -> None:
        for volunteer in self._volunteers:
            volunteer.learner.load(self.weights)

    def exchange(self, round: int, meanwhile: Callable[[], None]) -> dict[str, Any]:
        for name, theta in self.weights.items():
            moved = sum(theta - volunteer.learner.weights[name].cpu() for volunteer in self._volunteers)
            theta.grad = moved / len(self._volunteers)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._load()
        return {}


class Dithered:
    def __init__(self, trial: Trial, volunteers: list[Volunteer], scratch: Path) -> None:
        self._trial, self._volunteers, self._scratch = trial, volunteers, scratch
        self._replica = loco.Replica(visible(volunteers[0].learner.weights))
        self.weights = self._replica.visible
        self._held = [loco.DitheredWeights(self.weights, each.learner.weights) for each in volunteers]
        self._carried = [0] * len(volunteers)
        for volunteer in volunteers:
            self._scatter(volunteer, 0)
            if volunteer.member.crashes:
                with (scratch / "optimizer").open("wb") as file:
                    volunteer.learner.save_optimizer(file)

    def _scatter(self, volunteer: Volunteer, round: int) -> None:
        seed = (self._trial.seed * 1000 + volunteer.number) * 1000 + round
        self._held[volunteer.number].scatter(self._trial.settings, seed)

    def exchange(self, round: int, meanwhile: Callable[[], None]) -> dict[str, Any]:
        settings, replica, patch = self._trial.settings, self._replica, self._scratch / "patch"
        listed, shares = {}, []
        for volunteer, held in zip(self._volunteers, self._held, strict=True):
            number, member = volunteer.number, volunteer.member
            if round < member.joins:
                continue
            self._carried[number] += member.steps
            with (path := self._scratch / str(number)).open("wb") as file:
                report = held.contribute(file, round, self._carried[number], settings)
            held.settle(counted := not volunteer.due(member.misses, round))
            if counted:
                listed[bytes([number])], self._carried[number] = path, 0
                shares.append(report.sent / report.total)
        meanwhile()
        step = replica.step(list(listed.items()), round, settings)
        patch.write_bytes(sync.diff(self._held[0].base, replica.visible).data)
        for volunteer, held in zip(self._volunteers, self._held, strict=True):
            held.apply([patch], round, replica.digest)
            if volunteer.due(volunteer.member.crashes, round):
                self._scatter(volunteer, round)
                volunteer.learner.load_optimizer(self._scratch / "optimizer")
        return {
            "sent": fmean(shares),
            "bytes": fmean(path.stat().st_size for path in listed.values()),
            "patch_bytes": patch.stat().st_size,
            "agreement": {str(peer[0]): value for peer, value in step.agreement.items()},
            **{key: [peer[0] for peer in getattr(step, key)] for key in ("left_out", "clipped", "silent")},
        }


def run(
    trial: Trial, model: Pretrained | Miniature, progress: Callable[[object], None] | None = None
) -> Rows:
    """A row for each round. Its reward is the mean of the honest trainers'."""
    torch.manual_seed(trial.seed)
    volunteers = [
        # A seed gives every arm the same prompts.
        Volunteer(
            member, number, model.learner(trial.lr, trial.prompts, trial.samples, 100 * trial.seed + number)
        )
        for number, member in enumerate(trial.members)
    ]
    scores, weights = model.scores, volunteers[0].learner.weights

    def train(round: int, share: float) -> None:
        for volunteer in volunteers:
            if volunteer.member.joins <= round <= trial.rounds:
                volunteer.train(share)

    rows: Rows = [{"round": 0, "parameters": sum(w.numel() for w in weights.values()), **scores(weights)}]
    with TemporaryDirectory(prefix="pulse-trial-") as scratch:
        swarm = (Dithered if trial.exchange == "dither" else Diloco)(trial, volunteers, Path(scratch))
        for round in range(1, trial.rounds + 1):
            train(round, 1)
            honest = [fmean(each.rewards) for each in volunteers if each.rewards and not each.member.fault]
            for volunteer in volunteers:
                volunteer.rewards.clear()
            row = {"round": round, "reward": fmean(honest)}
            row |= swarm.exchange(round, lambda next=round + 1: train(next, trial.overlap))
            rows.append(row | (scores(swarm.weights) if round % trial.score_every == 0 else {}))
            if progress:
                progress(rows[-1])
            if trial.goal and rows[-1].get("accuracy", 0) >= trial.goal:
                break
    return rows
