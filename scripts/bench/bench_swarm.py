"""What a dithered run costs a trainer and the bootstrap, behind NATs on shaped links.

Everything is the product's own but the steps. It needs Linux with iproute2, nftables and util-linux.
"""

import argparse
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import network_lab as lab
import swarm_peers
import torch
from safetensors.torch import save_file

from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.founding import found_run
from pulse_swarm import PulseError
from pulse_swarm.loco import RoundSettings
from pulse_swarm.loco.warm_up import warm_up
from pulse_swarm.storage.home import Home

H = 4
WARM_UP = 2  # rounds that are not measured; nor is the last, in which no one steps ahead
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


def run(parameters: int, step_seconds: Sequence[float], rounds: int, round_trip: float) -> Outcome:
    with TemporaryDirectory(prefix="pulse-bench-") as name, lab.crew() as start:
        folder, last = Path(name), WARM_UP + rounds + 1
        weights = 0.15 * torch.randn(parameters, generator=torch.Generator().manual_seed(1))
        save_file({"w": weights.bfloat16()}, folder / "model.safetensors")
        chosen = {"model": str(folder / "model.safetensors"), "exchange": "dither", "lr": swarm_peers.LR}
        chosen |= {"inner_steps": H, "bound_factor": 8.0, "rounds": last, "start_trainers": len(step_seconds)}
        found_run(folder / "run", load_config(None, chosen))
        homes, movements = lab.build(len(step_seconds), round_trip), swarm_peers.make_movements(parameters)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="overlap or crowd; by default both")
    parser.add_argument("--rounds", type=int, default=5, help=f"measured, after {WARM_UP} that are not")
    parser.add_argument("--trainers", type=int, nargs="+", default=[4, 32], help="for crowd")
    options = parser.parse_args()
    parts = {
        "overlap": lambda: overlap(options.rounds),
        "crowd": lambda: crowd(options.trainers, options.rounds),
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
