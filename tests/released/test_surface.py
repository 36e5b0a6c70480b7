"""A program written against a release keeps working. surface.json is what the releases offered; more may be added.

surface.py printed the commands, config keys, plan keys, exports and routes on 26552b9's code. The config key `codec` is
left out, since it is now ignored; test_corpus.py reads a config that has it. The other parts are what a running
swarm of 2e3239c showed. They are compared in test_corpus.py, and the demo's keys in the demo's own test.
"""

import pytest

from tests.released import surface
from tests.released.outputs import released

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


NEW_DEFAULTS = {("demo", "--lr"): 1e-5}  # each is in the changelog


@pytest.fixture(scope="module")
def commands():
    return surface.commands()


@pytest.mark.parametrize("command", released("commands"))
def test_a_released_command_line_means_the_same(commands, command):
    then, now = released("commands")[command], commands[command]
    for name, before in then.items():
        after = now[name]
        assert (after["switch"], after["repeats"]) == (before["switch"], before["repeats"]), name
        assert before["variable"] in (None, after["variable"]), name
        assert not after["choices"] or set() < set(before["choices"]) <= set(after["choices"]), name
        default = NEW_DEFAULTS.get((command, name), before["default"])
        assert before["required"] or (after["required"], after["default"]) == (False, default), name
    assert not [name for name in now.keys() - then.keys() if now[name]["required"]]


def test_config_keys_and_the_plans_keys_remain():
    assert not set(released("config_keys")) - set(surface.config_keys())
    assert not set(released("plan_keys")) - set(surface.plan_keys())


def test_a_released_call_means_the_same():
    ours = surface.exports()
    for name, then in released("exports").items():
        assert name in ours
        if then is None:
            continue
        now = {
            parameter: (place, kind, default) for place, (parameter, kind, default) in enumerate(ours[name])
        }
        for place, (parameter, kind, default) in enumerate(then):
            new_place, new_kind, new_default = now.pop(parameter)
            assert new_kind == kind or new_kind == "POSITIONAL_OR_KEYWORD", (name, parameter)
            assert new_place == place or kind not in POSITIONAL, (name, parameter)
            assert default in (None, new_default), (name, parameter)
        assert all(default or kind.startswith("VAR_") for _, kind, default in now.values()), name
