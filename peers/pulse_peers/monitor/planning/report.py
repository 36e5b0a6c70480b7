"""`plan`'s inputs, each given or assumed, and its table."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

from rich.filesize import decimal

from pulse_peers.monitor.planning.costs import (
    METHODS,
    VERIFIER_CORES,
    Setup,
    most_trainers,
    predict,
    progress,
    should_slice,
)
from pulse_peers.monitor.planning.memory import memory_table, plan_memory
from pulse_peers.terminal import plain_console, table
from pulse_swarm.protocol.records import MAX_ENTRIES

Plan = dict[str, Any]
MEGABIT = 125_000
DEFAULTS = {
    "parameters": 1_500_000_000,
    "trainers": 4,
    "inference_peers": 1,
    "inner_steps": 8,
    "step_seconds": 30.0,
    "upload": 20 * MEGABIT,
    "download": 100 * MEGABIT,
    "bootstrap_link": 1000 * MEGABIT,
    "sent": 0.04,
    "changed": 0.04,
}
CODING_SECONDS_PER_PARAMETER = 1e-8  # on one CPU core


def make_setup(given: dict[str, Any]) -> Setup:
    """`given` has None for each input that the user left out."""
    values: dict[str, Any] = DEFAULTS | {key: value for key, value in given.items() if value is not None}
    values.setdefault("coding_seconds", CODING_SECONDS_PER_PARAMETER * values["parameters"])
    return Setup(**values)


def make_plan(given: dict[str, Any], read: dict[str, Any] | None = None) -> Plan:
    """What is given goes before what was `read` from a config or a run."""
    read = {key: value for key, value in (read or {}).items() if value and given.get(key) is None}
    given = given | read
    setup = make_setup(given)
    return {
        "version": 1,
        "inputs": asdict(setup),
        "assumed": [key for key in asdict(setup) if given.get(key) is None],
        "read": list(read),
        "memory": plan_memory(setup.parameters),
        "should_slice": should_slice(setup),
        "methods": {
            name: asdict(predict(setup, method))
            | {
                "most_trainers": most_trainers(setup, method),
                "progress": progress(setup, method) if method.dithered else None,
                "snapshots_keep_up": method.sparse
                or None,  # a documented key; nothing waits for housekeeping
            }
            for name, method in METHODS.items()
        },
    }


def _size(size: float) -> str:
    return decimal(round(size))


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _rate(rate: float) -> str:
    return f"{rate / MEGABIT:,.10g} Mbit/s"


def _share(share: float) -> str:
    return f"{share:.{max(0, -math.floor(math.log10(share)) - 1) if share else 0}%}"


_INPUTS: dict[str, Callable[[Any], str]] = {
    "parameters": "{:,}".format,
    "step_seconds": "{:g}".format,
    **dict.fromkeys(("coding_seconds", "sent", "changed"), "{:.3g}".format),
    "upload": _rate,
    "download": _rate,
    "bootstrap_link": _rate,
}


def _rows(costs: list[dict[str, Any]]) -> Iterator[list[str]]:
    def row(title: str, write: Callable[[dict[str, Any]], str]) -> list[str]:
        return [title, *map(write, costs)]

    def traffic(period: str) -> Iterator[list[str]]:
        for role, ways in (
            ("trainer", ("sent", "received")),
            ("inference", ("received",)),
            ("bootstrap", ("sent", "received")),
        ):
            for way in ways:
                title = f"  {role}{' peer' * (role == 'inference')}, {way}"
                yield [title, *(_size(cost[period][role][way]) for cost in costs)]

    yield row("contribution", lambda cost: _size(cost["contribution_bytes"]))
    yield row("patch, or full weights", lambda cost: _size(cost["patch_bytes"]))
    yield row("exchange", lambda cost: _duration(cost["exchange_seconds"]))
    yield row("round", lambda cost: _duration(cost["round_seconds"]))
    yield row("steps in a round", lambda cost: f"{cost['steps_per_round']:.0f}")
    yield row("utilisation", lambda cost: _share(cost["utilisation"]))
    yield row("slowest part", lambda cost: cost["bottleneck"])
    most = {0: "none", MAX_ENTRIES: f"{MAX_ENTRIES}+"}
    yield row(
        "most trainers at 50%", lambda cost: most.get(cost["most_trainers"], str(cost["most_trainers"]))
    )
    yield ["in a round"]
    yield from traffic("round_bytes")
    yield ["in 30 days"]
    yield from traffic("month_bytes")
    yield ["disk"]
    for role, title in (("trainer", "trainer"), ("inference", "inference peer"), ("bootstrap", "bootstrap")):
        yield [
            f"  {title}",
            *(_size(cost["disk_bytes"][role]) if cost["disk_bytes"] else "-" for cost in costs),
        ]


_LIMITS = {
    "upload": "the trainers' uplinks",
    "download": "the trainers' downlinks",
    "bootstrap": "the bootstrap's link",
    "verifier": "the verifier's cores",
    "holder": "the holders' cores",
}


def _verdict(cost: dict[str, Any], inputs: dict[str, Any]) -> str:
    steps = inputs["inner_steps"]
    limit = _LIMITS[cost["bottleneck"]] if cost["steps_per_round"] > steps else f"its {steps} steps"
    crowd = f" {inputs['trainers']} trainers learn about {cost['progress']:.2g} times as fast as one."
    return f"a round takes {_duration(cost['round_seconds'])}, limited by {limit}." + (
        crowd if inputs["trainers"] > 1 else ""
    )


def show(plan: Plan) -> None:
    console = plain_console()
    console.print(f"With the bootstrap as verifier, {_verdict(plan['methods']['dither'], plan['inputs'])}")
    if plan["should_slice"]:
        console.print(
            f'Set verifiers = "trainers". Then {_verdict(plan["methods"]["sliced"], plan["inputs"])}'
        )
    console.print()
    inputs = [
        [
            f"--{key.replace('_', '-')}",
            _INPUTS.get(key, str)(value),
            "assumed" if key in plan["assumed"] else "read" if key in plan["read"] else "given",
        ]
        for key, value in plan["inputs"].items()
    ]
    console.print(table(["input", "value", "source"], inputs, left={"input", "source"}), end="\n\n")
    columns = ["", *(method.title for method in METHODS.values())]
    console.print(table(columns, _rows(list(plan["methods"].values())), left={""}), end="\n\n")
    console.print(memory_table(plan["memory"]), end="\n\n")
    paper, pulse, dither = METHODS["paper"], METHODS["pulse"], METHODS["dither"]
    console.print(
        "Also assumed: all trainers are equally fast, and a crowd gains what it does on the crowd benchmark.\n"
        "In a sliced run trainers can reach the holders, and a trainer's bytes are those of the busiest.\n"
        "In any other, every byte passes through the bootstrap.\n"
        "Memory is for a dithered run, and a model shaped like Qwen's. The other exchanges keep 14.5 more\n"
        "bytes a parameter, in host memory or in mapped files.\n"
        "DDP and DiLoCo send FP32 to a server that sums it, and need no log.\n"
        f"Under dither, the default, trainers step through the exchange, and {VERIFIER_CORES} cores verify.\n"
        f"A sent entry takes {dither.entry_bytes} bytes under dither and {pulse.entry_bytes} under pulse, "
        f"and a changed weight {pulse.weight_bytes}.\n"
        f"In the paper's encoding they take {paper.entry_bytes} and {paper.weight_bytes}."
    )
