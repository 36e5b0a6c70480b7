"""Describes the commands, config keys, routes and exports of the packages on the path."""

import dataclasses
import enum
import inspect
import json
import typing

import typer
from typer.testing import CliRunner

import pulse_swarm
from pulse_peers.cli.main import app
from pulse_peers.organiser.config import Config

PLAN = "plan --parameters 1B --trainers 4 --json"


def key_paths(value, prefix=""):
    """Every key in some JSON, as in `peers.score.round`. The keys of `digests` are peer ids."""
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if not isinstance(value, dict) or prefix.endswith("digests."):
        return set()
    return {
        path for key, item in value.items() for path in (prefix + key, *key_paths(item, f"{prefix}{key}."))
    }


def commands(group=None, prefix=""):
    """Each command's arguments by position, and its options by each of their names."""
    found = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        arguments = [param for param in command.params if param.param_type_name == "argument"]
        options = [param for param in command.params if param not in arguments]
        found[prefix + name] = {f"argument {n}": _parameter(param) for n, param in enumerate(arguments, 1)}
        found[prefix + name] |= {flag: _parameter(param) for param in options for flag in param.opts}
        if hasattr(command, "commands"):
            found |= commands(command, f"{prefix}{name} ")
    return found


def _parameter(param):
    return {
        "required": param.required,
        "default": None if param.required else json.loads(json.dumps(param.default, default=str)),
        "switch": getattr(param, "is_flag", False),
        "repeats": param.multiple or param.nargs == -1,
        "variable": param.envvar,
        "choices": _choices(param.type_descriptor.annotation),
    }


def _choices(kind):
    if isinstance(kind, enum.EnumType):
        return [choice.value for choice in kind]
    return list(typing.get_args(kind)) if typing.get_origin(kind) is typing.Literal else []


def config_keys():
    schema = Config.model_json_schema()
    tables = {"": schema, "data.": schema["$defs"]["DataSettings"], "rewards.": schema["$defs"]["Reward"]}
    return [prefix + key for prefix, table in tables.items() for key in table["properties"]]


def plan_keys():
    return sorted(key_paths(json.loads(CliRunner().invoke(app, PLAN.split(), catch_exceptions=False).stdout)))


def parameters(function):
    return [
        [name, found.kind.name, None if found.default is found.empty else repr(found.default)]
        for name, found in inspect.signature(function).parameters.items()
    ]


def exports():
    """Each exported name and public member, with its parameters if it is a function of ours."""
    found = {}
    for name in pulse_swarm.__all__:
        value = getattr(pulse_swarm, name)
        found[name] = parameters(value) if inspect.isfunction(value) else None
        for kind in reversed(getattr(value, "__mro__", ())):
            if not kind.__module__.startswith("pulse_"):
                continue
            fields = (
                [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
            )
            for member in [*fields, *vars(kind)]:
                if not member.startswith("_") or member in ("__init__", "__enter__", "__exit__"):
                    method = getattr(value, member, None)
                    found[f"{name}.{member}"] = parameters(method) if inspect.isfunction(method) else None
    return found


def routes():
    from pulse_peers.inference.app import create_app

    paths = create_app(None, None, "model", None).openapi()["paths"]
    return [f"{method.upper()} {path}" for path, methods in paths.items() for method in methods]


if __name__ == "__main__":
    print(json.dumps({part.__name__: part() for part in (commands, config_keys, plan_keys, exports, routes)}))
