"""Describes each kind of message in the packages on the path. As a script it wrote schemas.json, from the release."""

import json
from importlib import import_module
from pathlib import Path

import pulse_swarm
from pulse_swarm.protocol.wire import Message


def kinds():
    """By name, since a message may move between modules."""
    root = Path(pulse_swarm.__file__).parent
    for package in (root, root.parent / "peers" / "pulse_peers"):
        for path in package.rglob("*.py"):
            if "(Message):" in path.read_text():
                import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
    found = {kind.__name__: kind for kind in _below(Message) if kind.__module__.startswith("pulse_")}
    # The organiser's tables are read from run.toml, and never sent.
    return {name: kind for name, kind in sorted(found.items()) if name not in ("Config", "DataSettings")}


def _below(kind):
    return [found for child in kind.__subclasses__() for found in (child, *_below(child))]


def fields(kind):
    """Each field's type, limits and default, in order."""
    properties = kind.model_json_schema()["properties"]
    return {name: _without_words(properties[name]) for name in kind.model_fields}


def _without_words(schema):
    return {key: value for key, value in schema.items() if key not in ("title", "description")}


if __name__ == "__main__":
    lines = [
        f"{json.dumps(name)}: {json.dumps(fields(kind))}" for name, kind in kinds().items() if "~" not in name
    ]
    print("{\n" + ",\n".join(lines) + "\n}")
