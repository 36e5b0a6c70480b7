"""The run spec: what the owner signs once. Its hash is the run id."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Self

from blake3 import blake3
from pydantic import AfterValidator, Field, ValidationError, model_validator

from pulse_swarm.protocol.exchanges import EXCHANGES, ExchangeName, ExchangeRules
from pulse_swarm.protocol.identity import Identity, is_signed
from pulse_swarm.protocol.rate_scale import MAX_CROWD
from pulse_swarm.protocol.wire import (
    BadMessage,
    Count,
    Hash,
    Message,
    NewerFormat,
    PeerId,
    Signature,
    Text,
    pack,
    unpack,
)

# The version of the stored formats. New runs and homes are marked with it, so that a release which does not
# know a version refuses them and leaves them as they are. Every release reads all earlier versions.
CODEC = 3
EXTERNAL = "external"  # the task of a run whose trainers bring their own loop
MAX_TASK_BYTES = 1 << 29
MAX_SLICES = 100
Rate = Annotated[float, Field(gt=0, le=1)]


def _check_voters(voters: tuple[bytes, ...]) -> tuple[bytes, ...]:
    if len(voters) not in (1, 3, 5) or len(set(voters)) != len(voters):
        raise ValueError(f"a run has 1, 3 or 5 different voters, not {len(set(voters))}")
    return voters


Voters = Annotated[tuple[PeerId, ...], AfterValidator(_check_voters)]


class Ref(Message):
    """Names a payload by its content."""

    id: Hash
    size: Count


class ModelFile(Message):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$")]
    payload: Ref


TemplateOptions = Annotated[tuple[tuple[Text, bool | int | Text], ...], Field(max_length=32)]


class Model(Message):
    """A hub model at a revision, or a folder or a weights file whose files travel through the swarm.

    A hub model's `files` are those that the run adds to it.
    """

    name: Text
    revision: Text | None
    files: Annotated[tuple[ModelFile, ...], Field(max_length=512)]
    digest: Hash
    parameters: Count
    tensors: Count
    chat_template_kwargs: TemplateOptions = ()

    @property
    def is_bare(self) -> bool:
        """Weights alone, with no config or tokenizer."""
        return self.revision is None and len(self.files) == 1

    def max_size(self, bytes_per_parameter: float) -> int:
        return int(bytes_per_parameter * self.parameters) + 1024 * self.tensors + 65536


class Reward(Message):
    name: str = Field(min_length=1, max_length=100, description="Built in, or an installed entry point.")
    weight: float = Field(default=1.0, ge=-1e6, le=1e6, description="Its factor in the sum of rewards.")
    pattern: str = Field(
        default="", max_length=1000, description="A regular expression that picks out what to check."
    )
    tolerance: float = Field(default=0.0, ge=0, le=1, description="numeric: the relative error allowed.")
    hosted: bool = Field(
        default=False, description="Run it on the organiser's peer, which keeps the answers."
    )


MAX_SOURCES = 16
SourceName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{0,32}$")]
Weight = Annotated[float, Field(ge=0, le=1e6)]
Weights = Annotated[tuple[tuple[SourceName, Weight], ...], Field(max_length=MAX_SOURCES)]  # by source


class TaskSource(Message):
    """A part of the task file, with its own rewards and tools. A run's only source needs no name."""

    name: SourceName = ""
    weight: Weight = 1.0
    held_out: Count = 0  # rows
    training: Count = 0
    rewards: Annotated[tuple[Reward, ...], Field(min_length=1, max_length=8)]
    tools: Annotated[tuple[Text, ...], Field(max_length=32)] = ()
    environment: Text = ""
    max_turns: int = Field(default=1, ge=1, le=256)


class Hosting(Message):
    key: PeerId  # which signs the hosted rewards' scores
    task: Hash  # names the organiser's private copy of the task


class TaskSpec(Message):
    """A task made of the organiser's data. It has `rewards` if that says all, and otherwise `sources`."""

    examples: Ref
    rewards: Annotated[tuple[Reward, ...], Field(max_length=8)]
    max_new_tokens: int = Field(ge=1, le=65536)
    sources: Annotated[tuple[TaskSource, ...], Field(max_length=MAX_SOURCES)] = ()
    hosting: Hosting | None = None

    @property
    def parts(self) -> tuple[TaskSource, ...]:
        return self.sources or (TaskSource(rewards=self.rewards),)

    @property
    def weights(self) -> dict[str, float]:
        return {source.name: source.weight for source in self.parts}

    def with_weights(self, weights: Mapping[str, float]) -> Self:
        """Weights that were meant for other sources change nothing."""
        if weights.keys() != self.weights.keys() or not any(weights.values()):
            return self
        sources = tuple(source.model_copy(update={"weight": weights[source.name]}) for source in self.sources)
        return self.model_copy(update={"sources": sources})

    @model_validator(mode="after")
    def _has_a_source_to_train_on(self) -> Self:
        if bool(self.rewards) == bool(self.sources):
            raise ValueError("a task has either rewards or sources")
        if len(self.weights) != len(self.parts) or not any(self.weights.values()):
            raise ValueError("a task's sources have different names, and not all have weight 0")
        return self

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        if self.examples.size > MAX_TASK_BYTES:
            raise ValueError(f"a task file has at most {MAX_TASK_BYTES} bytes")
        return self


class Settings(Message):
    """The organiser's choices. Each is a key of run.toml.

    The defaults here are those of the stored format, and never change. New runs get theirs from the organiser's
    `Config`: `init` chooses the dithered exchange, for example, and not `pulse`.
    """

    task: Text = Field(
        "smaller-number",
        description="A file, a dataset, gym:NAME, smaller-number, or external for your own loop.",
    )
    rounds: int = Field(0, ge=0, lt=2**31, description="The last round; 0 means no end.")
    inner_steps: int = Field(8, ge=1, le=4096, description="H: local steps in a round.")
    lr: Rate = Field(1e-6, description="Learning rate of a lone trainer's AdamW.")
    max_crowd: int = Field(
        0,
        ge=0,
        le=MAX_CROWD,
        description="A crowd of n, up to this many, steps at lr * sqrt(n). 0 keeps the rate fixed.",
    )
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="Momentum of the local AdamW.")
    warmup_steps: int = Field(0, ge=0, lt=2**31, description="Steps over which a trainer's rate rises.")
    prompts_per_step: int = Field(8, ge=1, le=4096, description="Prompts in a local step.")
    group_size: int = Field(8, ge=2, le=1024, description="Samples of each prompt.")
    choose_prompts: bool = Field(
        False, description="Favour prompts that the model can learn from, and replace groups with no signal."
    )
    temperature: float = Field(1.0, gt=0, le=10, description="Sampling temperature in training.")
    clip_low: float = Field(0.2, gt=0, lt=1, description="The loss clips a probability ratio at 1 - this.")
    clip_high: float = Field(0.28, gt=0, le=1, description="The loss clips it at 1 + this.")
    kl_coefficient: float = Field(0.0, ge=0, le=10, description="Weight of the KL to the base model.")
    exchange: ExchangeName = Field(
        "pulse",
        description="dither, or with the outer step on every trainer: pulse, pulse-fp32 (the paper's) or dense "
        "(DiLoCo). publish sends one trainer's patches.",
    )
    gate_gain: float = Field(
        4.0,
        gt=0,
        le=1024,
        description="For pulse: higher sends more, and lags DiLoCo less. The paper's is 1.",
    )
    outer_lr: float = Field(0.7, gt=0, le=10, description="Step size of the outer optimizer.")
    outer_momentum: float = Field(0.9, ge=0, lt=1, description="Its momentum.")
    bound_factor: float = Field(
        8.0, ge=0, le=1e6, description="K: an entry is at most one BF16 cell plus K*H*lr; 0 means no bound."
    )
    start_trainers: int = Field(1, ge=1, le=1024, description="Contributions that the first round waits for.")
    slack_seconds: float = Field(5.0, ge=0, le=3600, description="Added to every round's deadline.")
    min_round_seconds: float = Field(0.0, ge=0, le=86400, description="No round closes sooner.")
    max_round_seconds: float = Field(3600.0, gt=0, le=604800, description="No deadline falls later.")
    open: bool = Field(False, description="Admit anyone, with no invite. Needs verifiers.")

    @property
    def exchange_rules(self) -> ExchangeRules:
        return EXCHANGES[self.exchange]


class RunSpec(Message):
    codec: Count
    owner: PeerId
    model: Model
    settings: Settings
    voters: Voters
    verifiers: Annotated[tuple[PeerId, ...], Field(max_length=16)]
    max_contribution: Count
    task: TaskSpec | None = None  # None where `settings.task` names a built-in one
    adapts: Model | None = None  # where `model` is a LoRA adapter: its frozen base
    slices: int = Field(0, ge=0, le=MAX_SLICES)  # of the outer step, where the trainers take it

    @property
    def whole_model(self) -> Model:
        return self.adapts or self.model

    @property
    def files(self) -> list[Ref]:
        """The payloads that the run starts from."""
        files = self.model.files + (self.adapts.files if self.adapts else ())
        return [file.payload for file in files] + ([self.task.examples] if self.task else [])

    @property
    def exchange(self) -> ExchangeRules:
        return self.settings.exchange_rules

    @property
    def starts_scattered(self) -> bool:
        """Whether the outer weights start at random places in their BF16 cells, at the founding and at a rollback.

        The mean of a crowd's contributions moves a weight by a fraction of a cell. From the centres, most of that
        would stay invisible for many rounds. Stored runs were sealed from the centres.
        """
        return self.codec >= 3 and self.exchange.needs_verifiers

    @property
    def can_be_sliced(self) -> bool:
        """In an open run, one stranger with many keys would hold both copies of most slices."""
        return self.exchange.needs_verifiers and not self.settings.open

    @model_validator(mode="after")
    def _has_the_verifiers_it_needs(self) -> Self:
        if self.exchange.needs_verifiers and not (self.verifiers or self.slices):
            raise ValueError("a dithered run needs verifiers, since no one else takes the outer step")
        if self.slices and (self.verifiers or not self.can_be_sliced):
            raise ValueError("only a dithered run that is by invitation can have its trainers as verifiers")
        if self.settings.max_crowd and not self.exchange.can_follow_crowd:
            raise ValueError("only a dithered run's rate can follow the crowd")
        if self.settings.open and not self.verifiers:
            raise ValueError("an open run needs verifiers, or strangers could outvote its trainers")
        return self

    def max_size(self, bytes_per_parameter: float) -> int:
        """A bound on a payload that covers the whole model, headers included."""
        return self.model.max_size(bytes_per_parameter)


def topic(run: bytes, name: str) -> str:
    """A gossip topic. Peers announce theirs to anyone who connects, so it must not give the run id away."""
    return f"pulse-swarm/{blake3(run, derive_key_context='pulse-swarm topic').hexdigest()}/{name}"


class SignedSpec(Message):
    """The spec as the bytes that the owner signed. They are kept as they are, since the run id is their hash."""

    body: Annotated[bytes, Field(max_length=1 << 18)]
    signature: Signature

    @classmethod
    def by(cls, owner: Identity, spec: RunSpec) -> Self:
        body = pack(spec.model_dump())
        return cls(body=body, signature=owner.sign(blake3(body).digest(), Founding()))


class Founding(Message):
    """What the owner signs, under the run id, to found the run."""


@dataclass(frozen=True)
class Run:
    id: bytes
    spec: RunSpec
    signed: SignedSpec

    @classmethod
    def open(cls, signed: SignedSpec, expected: bytes | None = None) -> Self:
        run_id = blake3(signed.body).digest()
        if expected not in (None, run_id):
            raise BadMessage("the run spec is not the one that the join code names")
        fields = unpack(signed.body)
        codec = fields.get("codec") if isinstance(fields, dict) else None
        if isinstance(codec, int) and codec > CODEC:
            raise NewerFormat(f"this run's codec {codec}")
        try:
            spec = RunSpec.model_validate(fields)
        except ValidationError as error:
            raise BadMessage(f"the run spec is malformed: {error.errors()[0]['msg']}") from error
        if not is_signed(spec.owner, run_id, Founding(), signed.signature):
            raise BadMessage("the run spec is not signed by its owner")
        return cls(run_id, spec, signed)
