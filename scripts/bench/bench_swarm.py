"""What a dithered run costs a trainer and the bootstrap, behind NATs on shaped links.

Everything is the product's own but the steps. It needs Linux with iproute2, nftables and util-linux.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import network_lab as lab
import swarm_peers
import torch
from safetensors.torch import save_file

from pulse_peers.monitor.planning.costs import METHODS
from pulse_peers.monitor.planning.report import MEGABIT, make_plan
from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.founding import found_run
from pulse_swarm import PulseError
from pulse_swarm.loco import RoundSettings
from pulse_swarm.loco.warm_up import warm_up
from pulse_swarm.storage.home import Home

H, TENSORS = 4, 32
WARM_UP = 3  # rounds that are not measured; nor is the last, in which no one steps ahead
Rounds = dict[int, dict[str, Any]]


@dataclass(frozen=True)
class Outcome:
    measured: range
    server: Rounds
    trainers: list[Rounds]

    def mean(self, key: str, peers: Sequence[Rounds] | None = None) -> float:
        peers = self.trainers if peers is None else peers
        return fmean(log[round][key] for log in peers for round in self.measured if key in log.get(round, ()))

    def growth(self, log: Rounds, key: str) -> float:
        """Of a running total, in a round."""
        first, *_, last = (round for round in sorted(log) if WARM_UP <= round <= self.measured[-1])
        return float((log[last][key] - log[first][key]) / (last - first))

    def busy(self, log: Rounds) -> float:
        return self.mean("step_seconds", [log]) / self.mean("seconds", [log])


def run(
    parameters: int,
    step_seconds: Sequence[float],
    rounds: int,
    round_trip: float,
    nats: Sequence[str] = (),
    **settings: Any,
) -> Outcome:
    """The trainers' homes have the `nats` in turn."""
    with TemporaryDirectory(prefix="pulse-bench-") as name, lab.crew() as start:
        folder, last = Path(name), WARM_UP + rounds + 1
        weights = 0.15 * torch.randn(parameters, generator=torch.Generator().manual_seed(1))
        tensors = {f"w{n:02}": part.bfloat16() for n, part in enumerate(weights.tensor_split(TENSORS))}
        save_file(tensors, folder / "model.safetensors")
        chosen = {"model": str(folder / "model.safetensors"), "exchange": "dither", "lr": swarm_peers.LR}
        chosen |= {"inner_steps": H, "bound_factor": 8.0, "rounds": last, "start_trainers": len(step_seconds)}
        found_run(folder / "run", load_config(None, chosen | settings))
        kinds = list(islice(cycle(nats or ("keeping", "random")), len(step_seconds)))
        homes, movements = lab.build(kinds, round_trip), swarm_peers.make_movements(parameters)
        server = start("server", swarm_peers.server, folder / "run")
        server.reply()
        trainers = []
        for home, seconds in zip(homes, step_seconds, strict=True):
            with Home(folder / home).locked():  # or the model would cross the shaped links first
                shutil.copytree(folder / "run" / "payloads", folder / home / "payloads")
            trainers.append(
                start(home, swarm_peers.trainer, folder / "run", folder / home, movements, seconds)
            )
            if len(trainers) % 8 == 0 or len(trainers) == len(homes):
                for trainer in trainers[-((len(trainers) - 1) % 8 + 1) :]:
                    trainer.reply()
        logs = lab.ask(trainers, "train")
        return Outcome(range(WARM_UP + 1, last), lab.ask([server], "figures")[0], logs)


def overlap(rounds: int) -> bool:
    parameters, step = 20_000_000, 0.7  # so that the exchange takes half a round
    outcome = run(parameters, [step] * 3 + [step / 10], rounds, round_trip=0.1)
    *equal, fast = outcome.trainers
    exchange, seconds = outcome.mean("exchange_seconds", equal), outcome.mean("seconds", equal)
    print(
        f"{parameters:,} parameters at 100 ms: contributions of {outcome.mean('contribution_bytes', equal) / 1e6:.2f} "
        f"MB, patches of {outcome.mean('patch_bytes') / 1e6:.2f} MB; the exchange takes {exchange:.2f} s "
        f"of a round's {seconds:.2f}"
    )
    least, steps = min(map(outcome.busy, equal)), outcome.mean("steps", [fast])
    return all(
        [
            lab.judge(
                f"the least busy of three equal trainers is in steps {least:.1%} of the time", least >= 0.9
            ),
            lab.judge(
                f"one ten times as fast takes {steps:.0f} steps a round, {outcome.busy(fast):.1%} of the time",
                outcome.busy(fast) >= 0.9,
            ),
        ]
    )


def crowd(counts: Sequence[int], rounds: int) -> bool:
    parameters, costs, met = 4_000_000, {}, []
    for count in counts:
        outcome = run(parameters, [max(0.5, count / 32)] * count, rounds, round_trip=0.0)
        payloads = outcome.mean("contribution_bytes") + outcome.mean("patch_bytes")
        streams = fmean(outcome.growth(log, "in") + outcome.growth(log, "out") for log in outcome.trainers)
        used = {key: outcome.growth(outcome.server, key) for key in ("in", "out", "cpu", "at")}
        print(
            f"{count} trainers, {parameters:,} parameters, in a round of {used['at']:.1f} s: a trainer's contribution "
            f"and patch take {payloads / 1e3:.0f} kB, and all its streams {streams / 1e3:.0f} kB; the bootstrap "
            f"receives {used['in'] / 1e6:.2f} MB, sends {used['out'] / 1e6:.2f} MB and uses {used['cpu']:.2f} CPU s"
        )
        costs[count] = streams
        listed = min(outcome.server[round].get("contributions", 0) for round in outcome.measured)
        sealed = all(
            any("patch_bytes" in log.get(r, ()) for log in outcome.trainers) for r in outcome.measured
        )
        met.append(lab.judge(f"every round seals, with {listed} contributions or more", sealed))
    if {4, 32} <= costs.keys():
        ratio = costs[32] / costs[4]
        met.append(
            lab.judge(f"a trainer among 32 moves {ratio:.2f} times the bytes of one among 4", ratio <= 1.5)
        )
    return all(met)


def _whole_rounds(outcome: Outcome, count: int) -> bool:
    rounds = [outcome.server.get(round, {}) for round in outcome.measured]
    listed, missed = (
        min(each.get("contributions", 0) for each in rounds),
        sum(each.get("missed", 0) for each in rounds),
    )
    sealed = all("patch_bytes" in each for each in rounds)
    return lab.judge(
        f"every round of {count} seals, with {listed} contributions or more and {missed} slices missed",
        sealed,
    )


def slices(rounds: int) -> bool:
    """Bytes are counted in contributions and patches, since a patch's size changes with the crowd."""
    costs, met = {}, []
    for count in 8, 32:
        nats = "none", "keeping", "keeping", "random"
        outcome = run(4_000_000, [count / 8] * count, rounds, 0.0, nats, verifiers="trainers", slices=16)
        contribution, patch = outcome.mean("contribution_bytes"), outcome.mean("patch_bytes")
        server = [outcome.growth(outcome.server, f"payloads {way}") / patch for way in ("in", "out")]
        each = [
            sum(outcome.growth(log, f"payloads {way}") for way in ("in", "out")) for log in outcome.trainers
        ]
        costs[count] = *server, fmean(each) / (contribution + patch)
        streams = [outcome.growth(outcome.server, way) / 1e3 for way in ("in", "out")]
        print(
            f"{count} trainers, in a round of {outcome.growth(outcome.server, 'at'):.1f} s: contributions of "
            f"{contribution / 1e3:.0f} kB, patches of {patch / 1e3:.0f} kB. The bootstrap receives {server[0]:.2f} "
            f"patches and sends {server[1]:.2f}; all its streams take {streams[0]:.0f} and {streams[1]:.0f} kB. "
            f"A trainer moves {fmean(each) / 1e3:.0f} kB, and the busiest {max(each) / 1e3:.0f} kB"
        )
        met.append(_whole_rounds(outcome, count))
    for what, few, many in zip(
        ("the bootstrap receives", "it sends", "a trainer moves"), *costs.values(), strict=True
    ):
        met.append(lab.judge(f"among 32 {what} {many / few:.2f} times as much as among 8", many <= 1.5 * few))
    return all(met)


def many(rounds: int) -> bool:
    outcome = run(
        500_000, [5.0] * 64, rounds, 0.0, ["none"], verifiers="trainers", slices=8, slack_seconds=30.0
    )
    print(f"a round takes {outcome.growth(outcome.server, 'at'):.1f} s")
    return _whole_rounds(outcome, 64)


def plan(rounds: int) -> bool:
    """On links so slow that they, and not the cores, set the length of a round."""
    parameters, step, count, method = 30_000_000, 1.0, 10, METHODS["sliced"]
    lab.UP, lab.DOWN, lab.SERVER = 3, 15, 3
    settings = {"verifiers": "trainers", "slack_seconds": 30.0}
    outcome = run(parameters, [step] * count, rounds, lab.ROUND_TRIP, ["keeping"], **settings)
    contribution, patch = outcome.mean("contribution_bytes"), outcome.mean("patch_bytes")
    inputs = {
        "parameters": parameters,
        "trainers": count,
        "inference_peers": 0,
        "inner_steps": H,
        "step_seconds": step,
        "upload": lab.UP * MEGABIT,
        "download": lab.DOWN * MEGABIT,
        "bootstrap_link": lab.SERVER * MEGABIT,
        "sent": contribution / method.entry_bytes / parameters,
        "changed": patch / method.weight_bytes / parameters,
    }
    planned = make_plan(inputs)["methods"]["sliced"]["round_seconds"]
    measured = outcome.growth(outcome.server, "at")
    text = f"with {contribution / 1e3:.0f} and {patch / 1e3:.0f} kB, planned {planned:.1f} s, measured {measured:.1f}"
    return lab.judge(text, abs(planned / measured - 1) <= 0.15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="overlap, crowd, slices, many or plan; by default all")
    parser.add_argument("--rounds", type=int, default=5, help=f"measured, after {WARM_UP} that are not")
    parser.add_argument("--trainers", type=int, nargs="+", default=[4, 32], help="for crowd")
    options = parser.parse_args()
    parts = {
        "overlap": lambda: overlap(options.rounds),
        "crowd": lambda: crowd(options.trainers, options.rounds),
        **{part.__name__: partial(part, options.rounds) for part in (slices, many, plan)},
    }
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    lab.check()
    lab.isolate()
    torch.set_num_threads(1)
    warm_up(RoundSettings("dither", lr=swarm_peers.LR), torch.device("cpu"))  # once, before the peers fork
    verdicts = [parts[part]() for part in options.parts or parts]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    try:
        main()
    except (PulseError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
