"""Which runs get a rate that follows the crowd, and how a run with a fixed rate is moved to it."""

import pytest

from pulse_peers.organiser import crowd_rule
from pulse_peers.organiser.config import load_config, render
from pulse_swarm.errors import PulseError
from pulse_swarm.protocol.chain import Chain
from tests.protocol.parts import amendment, make_run, next_commit

KEYS = ("max_crowd", "lr", "outer_lr", "outer_momentum", "adam_beta1", "choose_prompts")
FOLLOWS, FIXED = (64, 3e-6, 1.0, 0.5, 0.5, True), (0, 1e-6, 0.7, 0.9, 0.9, False)


def rule(settings):
    return tuple(getattr(settings, key) for key in KEYS)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, FOLLOWS),
        ({"max_crowd": 0}, FIXED),
        ({"exchange": "pulse"}, FIXED),
        ({"outer_lr": 0.7, "outer_momentum": 0.9}, FIXED),  # as in the run.toml of any earlier run
        ({"max_crowd": 8, "lr": 1e-5, "choose_prompts": False}, (8, 1e-5, 1.0, 0.5, 0.5, False)),
    ],
)
def test_a_new_run_follows_the_crowd_unless_it_was_tuned_for_a_fixed_rate(given, expected, tmp_path):
    (path := tmp_path / "run.toml").write_text(render(config := load_config(None, given)))
    assert rule(config) == rule(load_config(path, {})) == expected


def test_a_gated_run_cannot_follow_the_crowd():
    with pytest.raises(PulseError, match="only a dithered run"):
        load_config(None, {"exchange": "pulse", "max_crowd": 4})
    with pytest.raises(PulseError, match="only a dithered run"):
        crowd_rule.amendment(Chain(make_run(exchange="pulse")), 4, None)


def test_an_amendment_keeps_a_lone_trainers_speed_and_leaves_earlier_rounds_as_they_were():
    chain = Chain(run := make_run("A", "A", exchange="dither", lr=2e-6))
    for number, (most, lr) in enumerate([(16, None), (32, None)], 1):
        signed = amendment(run, number, **crowd_rule.amendment(chain, most, lr))
        chain.extend(next_commit(chain, amendment=signed))
    assert [rule(chain.settings(round)) for round in (1, 2, 3)] == [
        (0, 2e-6, *FIXED[2:]),
        (16, 7e-6, *FOLLOWS[2:]),
        (32, 7e-6, *FOLLOWS[2:]),
    ]
