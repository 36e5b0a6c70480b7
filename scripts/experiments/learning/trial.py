"""A whole run in one process: real GRPO, and the dithered exchange with its real bytes and verifier, or DiLoCo."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from pulse_swarm import loco, sync
from pulse_swarm.models.devices import pick_device
from pulse_swarm.protocol.reports import Judged
from pulse_swarm.rl.grpo import GrpoLearner, GrpoSettings
from pulse_swarm.rl.metrics.learning import Learning, StepStats
from pulse_swarm.rl.prompt_deck import PromptDeck
from pulse_swarm.tasks.task import Task
from pulse_swarm.telemetry.marks import excused, judged, marks_for
from pulse_swarm.telemetry.reports import verdict_report
from pulse_swarm.verifier.outer_state import scatter_seed
from scripts.experiments.learning import faults
from scripts.experiments.learning.parts import Examiner, Rows
from scripts.experiments.learning.sliced import Sliced, in_rows

# The settings of a run whose rate is fixed, which are the PULSE paper's.
FIXED_RATE: dict[str, Any] = {
    "max_crowd": 0,
    "outer_lr": 0.7,
    "outer_momentum": 0.9,
    "adam_beta1": 0.9,
    "choose_prompts": False,
    "scattered": False,
}


@dataclass(frozen=True)
class Member:
    steps: int = 4  # in a round
    joins: int = 1  # its first round
    leaves: int = 0  # its last round, if it has one
    misses: int = 0  # the commit leaves out its contribution in one round of this many
    crashes: int = 0  # it loses all that it holds in one round of this many, and starts again
    fault: faults.Fault | None = None
    claims: int = 0  # the steps that it claims each round, if not those that it took

    def is_there(self, round: int) -> bool:
        return self.joins <= round <= (self.leaves or round)


@dataclass(frozen=True)
class Trial:
    """`overlap` is the share of a round's steps that are taken before the last round's patch arrives."""

    exchange: Literal["dither", "diloco"] = "dither"
    members: tuple[Member, ...] = (Member(), Member())
    overlap: float = 0.5
    inner_steps: int = 4
    rounds: int = 10
    lr: float = 5e-6
    outer_lr: float = 1.0
    outer_momentum: float = 0.5
    max_crowd: int = 64
    adam_beta1: float = 0.5
    prompts: int = 6
    samples: int = 16
    choose_prompts: bool = True
    reports_rewards: bool = True  # without which the guard against overshoot is blind
    scattered: bool = True  # whether the outer weights start at random places in their cells
    slices: int = 0  # of the outer step
    replaced: float = 0.0  # the share of their holders that is lost in each round
    score_every: int = 2
    goal: float | None = None  # the accuracy at which to stop
    seed: int = 1

    @property
    def settings(self) -> loco.RoundSettings:
        rule = self.outer_lr, self.outer_momentum, self.inner_steps, 8 * self.inner_steps * self.lr
        return loco.RoundSettings("dither", 1.0, *rule, self.lr, self.max_crowd)


class Learner(Protocol):
    weights: Mapping[str, Tensor]
    deck: PromptDeck

    def set_lr(self, lr: float) -> None: ...

    def step(self) -> StepStats: ...


class Model(Protocol):
    base: Mapping[str, Tensor]  # in BF16

    def learner(self, settings: GrpoSettings, seed: int) -> Learner: ...

    def scores(self, weights: Mapping[str, Tensor]) -> dict[str, Any]: ...


class Pretrained:
    """A Hugging Face model and a task, trained by the product's learner."""

    def __init__(self, folder: Path, task: Task) -> None:
        self._folder, self._task, self._examiner = folder, task, Examiner(folder, task)
        self.base = self._examiner.weights()

    def learner(self, settings: GrpoSettings, seed: int) -> GrpoLearner:
        return GrpoLearner(self._folder, self._task, settings, pick_device(None), seed)

    def scores(self, weights: Mapping[str, Tensor]) -> dict[str, float]:
        return {"accuracy": self._examiner.accuracy(weights), "text_loss": self._examiner.text_loss()}


class Volunteer:
    """A member from one start until it leaves or crashes."""

    def __init__(self, trial: Trial, number: int, round: int, model: Model) -> None:
        self.member, self.number, self.peer = trial.members[number], number, _peer(number)
        self.seed = (trial.seed * 1000 + number) * 1000 + round  # the same in every arm
        settings = GrpoSettings(
            trial.lr,
            trial.prompts,
            trial.samples,
            betas=(trial.adam_beta1, 0.95),
            choose_prompts=trial.choose_prompts,
        )
        self.learner = model.learner(settings, self.seed)
        self.steps: list[StepStats] = []  # of this round so far
        self.last_round = Learning()
        self.unsent = 0

    def due(self, period: int, round: int) -> bool:
        return period > 0 and (round + self.number) % period == 0

    def train(self, share: float) -> None:
        """Take steps until this share of the round's are done."""

        def honestly() -> None:
            while len(self.steps) < round(share * self.member.steps):
                self.steps.append(self.learner.step())

        if self.member.fault == "negates":
            faults.negate(self.learner.weights, honestly)
        elif not self.member.fault:
            honestly()


def _peer(number: int) -> bytes:
    """Later members have lower ids, so that no rule favours the honest, who come first, by chance."""
    return (2**16 - 1 - number).to_bytes(32)


def _number(peer: bytes) -> int:
    return 2**16 - 1 - int.from_bytes(peer)


def _anywhere_in_cell(base: Tensor) -> Tensor:
    """FP32 weights that round to `base`, at random."""
    spacing = torch.exp2((base.view(torch.int16) >> 7 & 0xFF).clamp(min=8) - 134.0)
    moved = base.float() + (torch.rand(base.shape) - 0.5) * 0.98 * spacing
    return torch.where(moved.bfloat16() == base, moved, base.float())


class Diloco:
    """Plain DiLoCo, with no overlap. With one member, an `outer_lr` of 1 and no momentum, it is a lone Adam.

    Its master weights start spread over their BF16 cells. From the centres they would change nothing visible at
    first, which would flatter what it is compared with.
    """

    def __init__(self, trial: Trial, model: Model, scratch: Path) -> None:
        self.weights = {name: _anywhere_in_cell(base) for name, base in model.base.items()}
        self._optimizer = torch.optim.SGD(
            self.weights.values(), trial.outer_lr, trial.outer_momentum, nesterov=trial.outer_momentum > 0
        )

    def admit(self, volunteer: Volunteer, round: int) -> None:
        for name, weight in volunteer.learner.weights.items():
            weight.copy_(self.weights[name])

    def exchange(
        self, volunteers: list[Volunteer], round: int, meanwhile: Callable[[], None]
    ) -> dict[str, Any]:
        for name, theta in self.weights.items():
            theta.grad = sum(theta - each.learner.weights[name].cpu() for each in volunteers) / len(
                volunteers
            )
        self._optimizer.step()
        self._optimizer.zero_grad()
        for volunteer in volunteers:
            self.admit(volunteer, round + 1)
        return {}


class Dithered:
    def __init__(self, trial: Trial, model: Model, scratch: Path) -> None:
        self._trial, self._scratch = trial, scratch
        self._replica: loco.Replica | Sliced
        if trial.slices:
            self.weights = {name: base.clone() for name, base in model.base.items()}
            self._replica = Sliced(
                self._rows(self.weights), trial.slices, trial.replaced, trial.seed, scratch
            )
        else:
            self._replica = loco.Replica(model.base)
            if trial.scattered:
                self._replica.scatter(scatter_seed(0, self._replica.digest))
            self.weights = self._replica.visible
        self._held: dict[int, loco.DitheredWeights] = {}
        self._last_patch: dict[str, Tensor] = {}
        self._verdicts: dict[bytes, list[Judged]] = defaultdict(list)

    def _rows(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return in_rows(weights, self._trial.slices)

    @property
    def _in_force(self) -> loco.RoundSettings:
        return self._trial.settings.at(self._replica.rate_scale)

    def admit(self, volunteer: Volunteer, round: int) -> None:
        held = loco.DitheredWeights(self._rows(self.weights), self._rows(volunteer.learner.weights))
        self._held[volunteer.number] = held
        held.round = round - 1
        held.scatter(self._in_force, volunteer.seed)
        volunteer.learner.set_lr(self._in_force.lr)

    def exchange(
        self, volunteers: list[Volunteer], round: int, meanwhile: Callable[[], None]
    ) -> dict[str, Any]:
        self._held = {each.number: self._held[each.number] for each in volunteers}
        replica, patch, rate = self._replica, self._scratch / "patch", self._in_force.lr
        listed: dict[bytes, Path] = {}
        reports = [self._contribute(volunteer, round, listed) for volunteer in volunteers]
        meanwhile()
        rewards = {
            each.peer: each.last_round.reward
            for each in volunteers
            if each.last_round.reward is not None and self._trial.reports_rewards
        }
        step = replica.step(list(listed.items()), round, self._trial.settings, rewards)
        first = self._held[volunteers[0].number]
        patch.write_bytes(sync.diff(first.base, replica.visible).data)
        if any(each.member.fault == "resends" for each in volunteers):
            self._last_patch = {name: new.float() - first.base[name] for name, new in replica.visible.items()}
        first.prepare([patch], replica.digest)
        prepared, settings = first.prepared, self._in_force
        for volunteer in volunteers:
            held = self._held[volunteer.number]
            held.prepared = prepared  # every trainer would decode the patch alike
            held.refund(replica.missed if isinstance(replica, Sliced) else ())
            held.apply([patch], round, replica.digest)
            held.rescale(settings)
            volunteer.learner.set_lr(settings.lr)
            volunteer.learner.deck.deal(volunteer.peer, listed)
        signals = {each.peer: each.last_round.signal for each in volunteers}
        for each in judged(verdict_report(round, step).verdicts):
            self._verdicts[each.verdict.peer].append(excused(each, signals[each.verdict.peer]))
        honest = [
            (each.peer, sent) for each, sent in zip(volunteers, reports, strict=True) if not each.member.fault
        ]
        return {
            "rate": rate,
            **replica.rate_scale.model_dump(),
            "sent": fmean(sent for _, sent in honest),
            "bytes": fmean((self._scratch / peer.hex()).stat().st_size for peer, _ in honest),
            "patch_bytes": patch.stat().st_size,
            "work": {str(_number(peer)): steps for peer, steps in step.work.items()},
            "left_out": [_number(peer) for peer in step.left_out],
            "marked": [
                _number(peer) for peer in listed if marks_for(self._verdicts[peer], bool(settings.max_crowd))
            ],
        }

    def _contribute(self, volunteer: Volunteer, round: int, listed: dict[bytes, Path]) -> float:
        """Add the volunteer's contribution to `listed`, unless it misses the round. Returns the share sent."""
        member, weights, held = volunteer.member, volunteer.learner.weights, self._held[volunteer.number]
        settings, path = self._in_force, self._scratch / volunteer.peer.hex()
        volunteer.unsent += member.steps
        claims, sent = member.claims or volunteer.unsent, 0.0
        if member.fault == "noise":
            faults.add_noise(weights, settings.lr, settings.inner_steps, claims)
        elif member.fault == "resends":
            faults.add_patch(self._rows(weights), self._last_patch, settings.inner_steps, claims)
        if member.fault == "copies":
            faults.copy(list(listed.values()), volunteer.number + round, path, claims)
        else:
            with path.open("wb") as file:
                report = held.contribute(file, round, claims, settings)
            sent = report.sent / report.total
        held.settle(counted := not volunteer.due(member.misses, round))
        if counted:
            listed[volunteer.peer], volunteer.unsent = path, 0
        return sent


def run(trial: Trial, model: Model, progress: Callable[[object], None] | None = None) -> Rows:
    """A row for each round. Its reward is the honest trainers' mean, and its samples are all that they drew."""
    torch.manual_seed(trial.seed)
    volunteers: dict[int, Volunteer] = {}
    parameters = sum(weight.numel() for weight in model.base.values())
    rows: Rows = [{"round": 0, "parameters": parameters, **model.scores(model.base)}]

    def train(round: int, share: float) -> None:
        for volunteer in volunteers.values():
            if volunteer.member.is_there(round) and round <= trial.rounds:
                volunteer.train(share)

    with TemporaryDirectory(prefix="pulse-trial-") as scratch:
        swarm = (Dithered if trial.exchange == "dither" else Diloco)(trial, model, Path(scratch))
        for round in range(1, trial.rounds + 1):
            for number, member in enumerate(trial.members):
                if number in volunteers and (
                    not member.is_there(round) or volunteers[number].due(member.crashes, round)
                ):
                    del volunteers[number]
                if number not in volunteers and member.is_there(round):
                    volunteers[number] = Volunteer(trial, number, round, model)
                    swarm.admit(volunteers[number], round)
            train(round, 1)
            present = [volunteers[number] for number in sorted(volunteers)]
            steps = [step for each in present if not each.member.fault for step in each.steps]
            groups = [group for step in steps for group in step.groups]
            row = {"round": round, "reward": fmean(step.reward for step in steps)}
            row |= {"samples": len(groups) * trial.samples, "useful": sum(each.has_signal for each in groups)}
            for volunteer in present:
                volunteer.last_round, volunteer.steps = Learning.of(volunteer.steps), []
            row |= swarm.exchange(present, round, lambda next=round + 1: train(next, trial.overlap))
            rows.append(row | (model.scores(swarm.weights) if round % trial.score_every == 0 else {}))
            if progress:
                progress(rows[-1])
            if trial.goal and rows[-1].get("accuracy", 0) >= trial.goal:
                break
    return rows
