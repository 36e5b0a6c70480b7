"""run.toml: reading the organiser's choices, and writing them back with comments."""

import difflib
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any

import tomlkit
from pydantic import BaseModel, BeforeValidator, Field, ValidationError
from pydantic_core import ErrorDetails
from tomlkit.items import AoT, Table

from pulse_peers.organiser import crowd_rule
from pulse_swarm.errors import PulseError
from pulse_swarm.models.adapters import is_adapter
from pulse_swarm.models.files import bare_file
from pulse_swarm.protocol.identity import parse_peer
from pulse_swarm.protocol.retention import MAX_PASSAGE, MAX_TITLE
from pulse_swarm.protocol.slices import most_slices, usual_slices
from pulse_swarm.protocol.spec import (
    EXTERNAL,
    MAX_SLICES,
    MAX_SOURCES,
    Model,
    Reward,
    Settings,
    SourceName,
    Weight,
)
from pulse_swarm.protocol.wire import Message, Text
from pulse_swarm.tasks.data.settings import DataSettings
from pulse_swarm.tasks.data.sources import kind_of
from pulse_swarm.tasks.rewards.judge import JudgeSettings
from pulse_swarm.tasks.task import SmallerNumber
from pulse_swarm.text import decode_text

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_BOOTSTRAP, TRAINERS = "bootstrap", "trainers"
# What other trainers call a key.
_SYNONYMS = {
    "learning_rate": "lr",
    "num_generations": "group_size",
    "max_completion_length": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "beta": "kl_coefficient",
    "epsilon": "clip_low",
    "epsilon_high": "clip_high",
    "enable_thinking": "chat_template_kwargs",
    "dataset": "task",
    "filter": "keep",
    "label_map": "labels",
    "prompt_template": "template",
    "kind": "name",
    "type": "name",
    "environment_factory": "environment",
    "max_tool_calling_iterations": "max_turns",
    "base_url": "url",
    "api_key": "key_variable",
}


class SourceConfig(Message):
    """One of a mix's [[sources]]. What it leaves out comes from the top level of the config."""

    name: SourceName = ""
    task: Text = ""
    weight: Weight = 1.0
    tools: list[Text] = Field(default=[], max_length=32)
    environment: Text = ""
    max_turns: int = Field(default=1, ge=1, le=256)
    public_answers: bool = False
    data: DataSettings = DataSettings()
    rewards: list[Reward] = Field(default=[], max_length=8)
    judge: JudgeSettings | None = None


class Config(Settings):
    model: str = Field(
        DEFAULT_MODEL, min_length=1, description="A Hugging Face model name, a folder, or a safetensors file."
    )
    voters: list[str] = Field(
        [OWN_BOOTSTRAP], description='1, 3 or 5 peer ids; "bootstrap" is the run folder\'s own.'
    )
    verifiers: Annotated[
        list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)
    ] = Field(
        [],
        max_length=16,
        description='Peer ids whose word seals a version, or "trainers" to share the outer step among those. '
        "In a dithered run, by default the voters.",
    )
    slices: int = Field(
        0,
        ge=0,
        le=MAX_SLICES,
        description='With verifiers = "trainers": of the outer step. 0 goes by the model.',
    )
    keep_every: int = Field(
        0, ge=0, lt=2**31, description="Keep the weights of every Nth round; 0 means no such rule."
    )
    title: str = Field("", max_length=MAX_TITLE, description="Heads the run's page. Anyone may read it.")
    description: str = Field("", max_length=MAX_PASSAGE, description="What the run is for, under the title.")
    how_to_join: str = Field("", max_length=MAX_PASSAGE, description="Public instructions for volunteers.")
    chat_template_kwargs: dict[Text, bool | Annotated[int, Field(ge=0, lt=2**62)] | Text] = Field(
        {},
        max_length=32,
        description="Options of the model's chat template, such as enable_thinking = false.",
    )
    max_new_tokens: int = Field(256, ge=1, le=65536, description="The longest completion in your own task.")
    tools: list[Text] = Field(
        [], max_length=32, description="What the model may call: python, or installed tools."
    )
    environment: Text = Field("", description="An installed environment, whose methods are tools.")
    max_turns: int = Field(4, ge=1, le=256, description="The most turns that the model takes, with tools.")
    public_answers: bool = Field(False, description="Send volunteers the answers even if a reward is hosted.")
    hosted_per_minute: int = Field(
        6000, ge=1, le=10**9, description="Completions that one peer may have scored by hosted rewards."
    )
    data: DataSettings = Field(DataSettings(), description="How to read your own task.")
    rewards: list[Reward] = Field(
        [],
        max_length=8,
        description="Summed by weight; the first gives the accuracy. If none, one is chosen.",
    )
    judge: JudgeSettings | None = Field(None, description="The model behind the judge reward.")
    sources: list[SourceConfig] = Field([], max_length=MAX_SOURCES, description="A mix, in place of task.")

    @property
    def environment_task(self) -> str:
        """The value of `task` when the environment makes the prompts."""
        return f"environment:{self.environment}"

    def for_source(self, source: SourceConfig) -> "Config":
        own = {key: getattr(source, key) for key in source.model_fields_set - {"name", "weight"}}
        data = self.data.model_copy(update=source.data.model_dump(exclude_unset=True))
        config = self.model_copy(update=own | {"data": data, "sources": []})
        return config.model_copy(update={"task": source.task or config.environment_task})

    def check_tasks(self) -> None:
        """Refuse a task that names nothing, without reading any."""
        for config in map(self.for_source, self.sources) if self.sources else [self]:
            if config.has_data and not (config.environment and config.task == config.environment_task):
                kind_of(config.task)

    @property
    def has_data(self) -> bool:
        return self.task not in (EXTERNAL, SmallerNumber.name)

    def settings(self) -> Settings:
        return Settings(**self.model_dump(include=set(Settings.model_fields)))


TASK_KEYS = tuple(Config.model_fields)[list(Config.model_fields).index("max_new_tokens") :]
"""The settings that only a task of the organiser's own has."""


def read_values(path: Path) -> dict[str, Any]:
    """A file that a key names is looked for beside this one first."""
    try:
        values = tomllib.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise PulseError(f"cannot read {path} ({error.strerror}); check the path") from None
    except ValueError as error:
        raise PulseError(f"{path} is not valid TOML: {error}; correct it and save it as UTF-8") from None
    values.pop("codec", None)  # stored configs have it, and every new run is of the newest
    places: list[tuple[Any, str]] = [(values, "model")]
    for table in (values, *(values["sources"] if isinstance(values.get("sources"), list) else ())):
        places += [(table, "task"), (table.get("data") if isinstance(table, dict) else None, "held_out")]
    for table, key in places:
        name = table.get(key) if isinstance(table, dict) else None
        beside = isinstance(name, str) and name not in ("", EXTERNAL) and os.path.exists(path.parent / name)
        if table and beside:
            table[key] = os.path.abspath(path.parent / table[key])
    return values


def load_config(path: Path | None, overrides: dict[str, Any]) -> Config:
    """Values that are None in `overrides` were not given."""
    values = read_values(path) if path else {}
    given = {key: value for key, value in overrides.items() if value is not None}
    if "data" in given and isinstance(values.setdefault("data", {}), dict):
        values["data"] |= given.pop("data")
    try:
        return _completed(Config.model_validate(values | given))
    except ValidationError as error:
        # A misspelt key also makes the right one go missing, and says more.
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        keys = [key for key in detail["loc"] if isinstance(key, str)]
        keys = keys[:1] if keys[0] == "chat_template_kwargs" else keys  # the rest names the types tried
        flag = f"--{keys[0].replace('_', '-').replace('rewards', 'reward')}"
        where = flag if keys[0] in given else f"{path}: {'.'.join(keys)}"
        raise PulseError(f"{where} {_complaint(keys, detail)}") from None


def _complaint(keys: list[str], detail: ErrorDetails) -> str:
    if keys[-1] in ("rewards", "sources") and detail["type"] in ("list_type", "model_type"):
        return f'must be tables; write [[{".".join(keys)}]] above each, then name = "..."'
    if keys[-1] == "tools" and detail["type"] == "list_type":
        return 'must be a list, as in tools = ["python"]'
    if keys[0] == "chat_template_kwargs":
        return (
            "must be a table of true, false, whole numbers or short texts, as in { enable_thinking = false }"
        )
    if detail["type"] == "missing":
        return "is missing; add it"
    if detail["type"] != "extra_forbidden":
        if detail["type"] == "string_too_long":
            return f"has {len(detail['input'])} characters, and may have {detail['ctx']['max_length']}; shorten it"
        return f"cannot be {detail['input']!r}: {detail['msg'].lower()}"
    tables: dict[str, type[BaseModel]] = {"": Config, "data": DataSettings, "rewards": Reward}
    tables |= {"sources": SourceConfig, "judge": JudgeSettings}
    here, key = keys[-2] if len(keys) > 1 else "", keys[-1].lower()
    key = _SYNONYMS.get(key, key)
    for name, table in tables.items():
        if name != here and key in table.model_fields and key not in tables[here].model_fields:
            brackets = f"[[{name}]]" if name in ("rewards", "sources") else f"[{name}]"
            place = f"under {brackets}" if name else "above the first table"
            return f"is not a setting; put {key} {place}"
    known = tables[here].model_fields
    close = difflib.get_close_matches(key, known, 1)
    return "is not a setting; " + (
        f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
    )


def _completed(config: Config) -> Config:
    """With what follows from the other settings filled in."""
    if config.sources:
        config = _with_named_sources(config)
    elif config.environment and "task" not in config.model_fields_set:
        config = config.model_copy(update={"task": config.environment_task})
    given = config.model_fields_set
    local = Path(os.path.expanduser(config.model))
    bare, adapter = bare_file(local), is_adapter(local)
    if bare or adapter or not config.exchange_rules.has_outer_step:
        if "task" in given and config.task != EXTERNAL:
            cause = "a bare weights file" if bare else "an adapter" if adapter else 'exchange = "publish"'
            raise PulseError(
                f"{cause} is for your own loop, which brings its own task; remove {config.task!r}"
            )
        config = config.model_copy(update={"task": EXTERNAL})
    if bare and config.chat_template_kwargs:
        raise PulseError("a bare weights file has no chat template; remove chat_template_kwargs")
    if not {"exchange", "gate_gain"} & given:
        config = config.model_copy(update={"exchange": "dither"})
    if config.exchange_rules.needs_verifiers:
        if config.gate_gain != Config.model_fields["gate_gain"].default:
            raise PulseError(
                'gate_gain has no effect in a dithered run; remove it, or set exchange = "pulse"'
            )
        config = config.model_copy(update={"verifiers": config.verifiers or config.voters})
    config = config.model_copy(update=crowd_rule.defaults(config, given))
    if config.task == EXTERNAL and "bound_factor" not in given:
        config = config.model_copy(update={"bound_factor": 0.0})  # the bound holds for AdamW at `lr` only
    unused = config.model_dump(include=set(TASK_KEYS), exclude_defaults=True)
    if unused and not config.has_data:
        raise PulseError(f"the task {config.task} takes no {min(unused)}; remove that, or name your own task")
    return config


def _with_named_sources(config: Config) -> Config:
    if "task" in config.model_fields_set:
        raise PulseError("a mix has no task of its own; remove it, or make it one of the [[sources]]")
    sources: list[SourceConfig] = []
    for number, source in enumerate(config.sources, 1):
        environment = config.for_source(source).environment
        if source.task in (EXTERNAL, SmallerNumber.name) or not (source.task or environment):
            raise PulseError(f"source {number} needs a task: a file, a dataset or gym:NAME; give it one")
        stem = Path(source.task.removeprefix("gym:") or environment).stem
        name = source.name or re.sub(r"[^A-Za-z0-9_.-]+", "-", stem)[:32].strip("-") or f"source-{number}"
        if name in (earlier.name for earlier in sources):
            raise PulseError(f"two sources are called {name}; give each its own name")
        sources.append(source.model_copy(update={"name": name}))
    if not any(source.weight for source in sources):
        raise PulseError("every source has weight 0, so there is nothing to train on; raise one")
    return config.model_copy(update={"sources": sources, "task": " + ".join(s.name for s in sources)[:400]})


def render(config: Config) -> str:
    document = tomlkit.document()
    document.add(tomlkit.comment("The settings that this run was signed with. Editing them changes nothing:"))
    document.add(tomlkit.comment("use `pulse-swarm amend`, or found a new run with `init --config`."))
    keys = sorted(Config.model_fields, key=lambda key: key != "model")
    for key in keys if config.has_data else keys[: keys.index("max_new_tokens")]:
        if (key == "task" and config.sources) or (key in ("judge", "sources") and not getattr(config, key)):
            continue
        document.add(tomlkit.nl())
        if key in ("data", "judge"):
            document.add(key, _table(getattr(config, key)))
        elif key == "sources":
            document.add(key, [source.model_dump(exclude_unset=True) for source in config.sources])
        elif key == "rewards":
            document.add(tomlkit.comment(Config.model_fields[key].description or ""))
            document.add(key, AoT(list(map(_table, config.rewards))))
        else:
            _add(document, config, key)
    return tomlkit.dumps(document)


def _table(settings: BaseModel) -> Table:
    table = tomlkit.table()
    for key in type(settings).model_fields:
        _add(table, settings, key)
    return table


def _add(table: Table | tomlkit.TOMLDocument, settings: BaseModel, key: str) -> None:
    table.add(tomlkit.comment(type(settings).model_fields[key].description or ""))
    value = getattr(settings, key)
    if isinstance(value, dict):
        value = tomlkit.inline_table()
        value.update(getattr(settings, key))
    table.add(key, value)


def _parse_peers(names: list[str], own: bytes) -> tuple[bytes, ...]:
    return tuple(own if name == OWN_BOOTSTRAP else parse_peer(name) for name in names)


def parse_voters(names: list[str], own: bytes) -> tuple[bytes, ...]:
    voters = _parse_peers(names, own)
    if len(voters) not in (1, 3, 5) or len(set(voters)) != len(voters):
        raise PulseError(f"a run has 1, 3 or 5 different voters, not {len(set(voters))}; add or drop one")
    return voters


def parse_verifiers(names: list[str], own: bytes) -> tuple[bytes, ...]:
    if TRAINERS in names and len(names) > 1:
        raise PulseError('verifiers are either "trainers" or peers that you name; give one or the other')
    return () if TRAINERS in names else tuple(dict.fromkeys(_parse_peers(names, own)))


def require_sliceable(settings: Settings) -> None:
    if settings.open:
        raise PulseError(
            "an open run cannot have its trainers as verifiers, since one stranger could be most of them; name some"
        )
    if not settings.exchange_rules.needs_verifiers:
        raise PulseError(
            f'verifiers = "trainers" is for the dithered exchange, and this run has {settings.exchange}; leave it out'
        )


def count_slices(asked: int, model: Model) -> int:
    if asked > most_slices(model):
        raise PulseError(f"this model has room for {most_slices(model)} slices, not {asked}; lower slices")
    return asked or usual_slices(model.parameters)
