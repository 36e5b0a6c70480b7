"""`plan` against sums done by hand. scripts/bench_plan compares it with a real run."""

import json
import math

import pytest
from typer.testing import CliRunner

from pulse_peers.cli.main import app
from pulse_swarm.errors import PulseError

GIVEN = (
    "--parameters 1B --trainers 5 --inference-peers 2 --inner-steps 10 --step-seconds 20 --coding-seconds 4 "
)
GIVEN += "--upload 1MB --download 10MB --bootstrap-link 100MB --sent 0.01 --changed 0.02"


def invoke(flags):
    return CliRunner().invoke(app, ["plan", *flags.split()], catch_exceptions=False)


def plan(flags):
    return json.loads(invoke(f"{flags} --json").output)


def test_a_plan_by_hand():
    methods = plan(GIVEN)["methods"]
    ours, diloco, ddp = methods["pulse"], methods["diloco"], methods["ddp"]
    assert (ours["contribution_bytes"], ours["patch_bytes"]) == pytest.approx((6.5e6, 11e6))
    # 6.5 MB up takes 6.5 s, 26 MB down 2.6 s, and the bootstrap's 130 MB 1.3 s.
    assert ours["bottleneck"] == "upload"
    assert ours["round_seconds"] == pytest.approx(200 + 4 + 6.5 / 0.93 + 0.3)
    assert ours["utilisation"] == pytest.approx(200 / 211.29, 1e-4)
    assert ours["round_bytes"]["bootstrap"] == pytest.approx(
        {"sent": 130e6 + 22e6, "received": 32.5e6 + 11e6}
    )
    # There are 12,268 rounds in 30 days.
    assert ours["month_bytes"]["bootstrap"]["received"] == pytest.approx(12_268 * 43.5e6, 1e-4)
    assert ours["month_bytes"]["trainer"] == pytest.approx(
        {"sent": 12_268 * 8.7e6, "received": 12_268 * 26e6}, 1e-4
    )
    assert ours["disk_bytes"]["bootstrap"] == 22e9
    assert diloco["round_seconds"] == pytest.approx(200 + 4000 / 0.93 + 0.3)
    assert ddp["round_bytes"]["trainer"]["sent"] == 10 * diloco["round_bytes"]["trainer"]["sent"] == 40e9
    # Half the round is steps while 6.5 MB * n * (n - 1) passes the bootstrap in 195.7 s: up to n = 53.
    assert (ours["most_trainers"], diloco["most_trainers"]) == (53, 0)


def test_a_dithered_plan_by_hand():
    ours, crowd = (plan(f"{GIVEN} --trainers {n}")["methods"]["dither"] for n in (5, 1000))
    # 8.5 MB up takes 8.5 s, 11 CPU seconds on four cores 2.75 s, and 11 MB down 1.1 s: all within the steps.
    assert ours["exchange_seconds"] == pytest.approx((8.5 + 1.1) / 0.93 + 2.75 + 1)
    assert (ours["round_seconds"], ours["steps_per_round"], ours["bottleneck"]) == (204, 10, "upload")
    assert ours["round_bytes"]["trainer"] == pytest.approx({"sent": 8.5e6, "received": 11e6})
    assert ours["round_bytes"]["bootstrap"] == pytest.approx({"sent": 77e6, "received": 42.5e6})
    assert ours["disk_bytes"]["bootstrap"] == 36e9
    # A crowd costs a trainer no bytes. It lengthens the round, and more steps fill it.
    assert crowd["round_bytes"]["trainer"] == ours["round_bytes"]["trainer"]
    assert crowd["steps_per_round"] == math.ceil(((85 + 110.22) / 0.93 + 52.5 + 1) / 20)
    quick = plan(f"{GIVEN} --step-seconds 0.01")["methods"]["dither"]
    assert quick["utilisation"] == pytest.approx(1.6 / (ours["exchange_seconds"] + 4))


def test_a_crowd_of_inference_peers_can_be_what_holds_a_round():
    ours = plan(f"{GIVEN} --inference-peers 10000")["methods"]["pulse"]
    assert ours["bottleneck"] == "bootstrap"
    assert ours["round_seconds"] == pytest.approx((130 + 10_000 * 11) / 93)


def test_it_says_which_inputs_are_assumed():
    assert plan(GIVEN)["assumed"] == []
    lines = invoke("--trainers 9 --inference-peers 0").output.splitlines()
    sources = {line.split()[0]: line.split()[-1] for line in lines if line.startswith("--")}
    assert sources.pop("--trainers") == sources.pop("--inference-peers") == "given"
    assert set(sources.values()) == {"assumed"} and {*sources} < set(GIVEN.split())


@pytest.mark.parametrize("flags", ["--parameters 1.5", "--parameters big", "--upload 20"])
def test_a_figure_needs_its_unit(flags):
    with pytest.raises(PulseError, match=flags.split()[0]):
        invoke(flags)


@pytest.mark.parametrize(
    "flags", ["--sent 4", "--sent nan", "--step-seconds 0", "--step-seconds inf", "--trainers 0"]
)
def test_an_impossible_figure_is_refused(flags):
    assert invoke(flags).exit_code == 2


def test_a_sliced_plan_by_hand():
    ours, crowd = (plan(f"{GIVEN} --trainers {n}")["methods"]["sliced"] for n in (5, 1000))
    # Each of five trainers holds 40 of the 100 slices. It sends 1.6 contributions, and receives 0.4 of four.
    passed_on = 11e6 * 6 / 7 + 11e6 / 5
    assert ours["round_bytes"]["trainer"] == pytest.approx(
        {"sent": 13.6e6 + passed_on, "received": 13.6e6 + 11e6}
    )
    assert crowd["round_bytes"]["trainer"]["received"] == pytest.approx(9.99 * 8.5e6 + 11e6)
    assert (
        ours["round_bytes"]["bootstrap"]
        == crowd["round_bytes"]["bootstrap"]
        == {"sent": 11e6, "received": 11e6}
    )
    assert ours["round_seconds"] == crowd["round_seconds"] == 204


def test_it_leads_with_the_round_what_limits_it_and_what_the_crowd_gains():
    few, many = (invoke(f"{GIVEN} --bootstrap-link 1MB --trainers {n}").output for n in (4, 64))
    assert "a round takes 3.4 min, limited by its 10 steps. 4 trainers learn about 2.3 times" in " ".join(
        few.split()
    )
    assert "limited by the bootstrap's link" in " ".join(many.split()[:20])
    assert 'Set verifiers = "trainers"' in many and "Set verifiers" not in few
