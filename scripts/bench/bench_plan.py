"""Compares `plan` with a real run: the demo's task and settings, behind NATs on shaped links, at 100 ms.

It needs Linux with iproute2, nftables and util-linux, and 1.5 GB of memory for each trainer.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

import network_lab as lab
import torch
from safetensors.torch import load_file, save_file

from pulse_peers.demo.children import Child
from pulse_peers.demo.running import SETTINGS
from pulse_peers.monitor.planning.report import MEGABIT, make_plan
from pulse_peers.organiser.config import load_config
from pulse_peers.organiser.founding import found_run
from pulse_swarm import PulseError, inspect
from pulse_swarm.storage.history import History
from pulse_swarm.storage.home import Home

FOLDER = "PULSE_BENCH_PLAN_FOLDER"
WARM_UP = 2  # rounds, in which kernels compile and error buffers fill
CLOSING = 1  # a run's last round, in which a dithered trainer has no next one to step for
TOLERANCE = 0.25
WIDTH = 52_000


def widened_model(folder: Path) -> Path:
    """The tests' tiny model, which earns some reward, with many more random units in its feed-forward layers."""
    sys.path.insert(0, str(Path(__file__).parents[2]))
    from tests.tiny import make_tiny_model

    weights = load_file(make_tiny_model(folder) / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if ".mlp." in name:
            axis = int("down_proj" in name)
            shape = [WIDTH - size if index == axis else size for index, size in enumerate(weight.shape)]
            weights[name] = torch.cat(
                [weight, 0.02 * torch.randn(shape, generator=generator).bfloat16()], axis
            )
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"intermediate_size": WIDTH}))
    return folder


def start(namespace: str, folder: Path, *arguments: object) -> Child:
    lab.enter(namespace)
    return Child(namespace, folder, [*arguments, "--name", namespace], threads=1)


def train(folder: Path, options: argparse.Namespace) -> tuple[list[Child], list[float]]:
    """Also gives the bytes that the bootstrap's interface sends and receives in a round."""
    lab.UP, lab.DOWN, lab.SERVER = options.upload, options.download, options.bootstrap_link
    homes, join = lab.build(options.trainers + 1, lab.ROUND_TRIP), folder / "run" / "join.txt"
    peers = [
        start("server", folder, "bootstrap", folder / "run", "--listen", f"/ip4/{lab.SERVER_IP}/tcp/4001")
    ]

    def wait(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + lab.REPLY_SECONDS
        while not condition():
            for peer in peers:
                peer.check()
            if time.monotonic() > deadline:
                raise PulseError("the run is stuck")
            time.sleep(0.05)

    wait(join.exists)
    for home in homes:  # or a folder's files would take minutes to cross the shaped links
        with Home(folder / home).locked():
            shutil.copytree(folder / "run" / "payloads", folder / home / "payloads")
    peers.append(
        start(homes[0], folder, "follow", join, "--home", folder / homes[0], "--out", folder / "out")
    )
    trainers = [start(home, folder, "train", join, "--home", folder / home) for home in homes[1:]]
    peers += trainers
    counts = []
    for round in range(1, WARM_UP + options.rounds + 1):
        wait(lambda: any(event["round"] >= round for event in peers[0].events("commit")))  # noqa: B023
        counts.append(lab.server_traffic())
        print(f"round {round} is committed", file=sys.stderr)
    wait(lambda: all(trainer.process.poll() == 0 for trainer in trainers))
    for peer in peers:
        peer.kill()
    return trainers, [
        (last - first) / options.rounds for first, last in zip(counts[WARM_UP - 1], counts[-1], strict=True)
    ]


def compare(folder: Path, options: argparse.Namespace) -> bool:
    trainers, (sent, received) = train(folder, options)
    rounds = range(WARM_UP + 1, WARM_UP + options.rounds + 1)
    events = [
        event for trainer in trainers for event in trainer.events("trained") if event["round"] in rounds
    ]
    home = Home(folder / "run")
    run = home.run()
    assert run
    history = History(home.log, run)
    versions = [history.version(round) for round in rounds]
    patches = [inspect((home.payloads / each.patch.id.hex()).read_bytes()) for each in versions if each]

    def mean(key: str) -> float:
        return fmean(event[key] for event in events)

    def phases(*names: str) -> float:
        return fmean(sum(event["phase_seconds"][name] for name in names) for event in events)

    inputs = {
        "parameters": run.spec.model.parameters,
        "trainers": options.trainers,
        "inference_peers": 1,
        "inner_steps": run.spec.settings.inner_steps,
        "step_seconds": phases("steps") / mean("steps"),
        "upload": options.upload * MEGABIT,
        "download": options.download * MEGABIT,
        "bootstrap_link": options.bootstrap_link * MEGABIT,
        "sent": mean("sent"),
        "changed": fmean(patch.changed / patch.entries for patch in patches),
    }
    print(" ".join(f"{key}={value:.4g}" for key, value in inputs.items()))
    print(f"peak memory of a trainer: {max(event['peak_memory_bytes'] for event in events) / 1e9:.1f} GB")
    cost = make_plan(inputs)["methods"][options.exchange]
    server = cost["round_bytes"]["bootstrap"]
    rows = [
        ("contribution, MB", cost["contribution_bytes"] / 1e6, mean("contribution_bytes") / 1e6),
        ("patch, MB", cost["patch_bytes"] / 1e6, fmean(patch.patch_bytes for patch in patches) / 1e6),
        ("round, s", cost["round_seconds"], mean("seconds")),
        ("utilisation", cost["utilisation"], phases("steps") / mean("seconds")),
        ("bootstrap sent, MB", server["sent"] / 1e6, sent / 1e6),
        ("bootstrap received, MB", server["received"] / 1e6, received / 1e6),
    ]
    if options.exchange == "pulse":  # a dithered trainer steps meanwhile, so it times no wait
        rows.append(("exchange, s", cost["exchange_seconds"], phases("waiting", "fetching")))
    print(f"{'':24}{'planned':>9}{'measured':>10}{'error':>8}")
    for title, planned, measured in rows:
        print(f"{title:24}{planned:9.2f}{measured:10.2f}{planned / measured - 1:+8.0%}")
    met = all(abs(planned / measured - 1) <= TOLERANCE for _, planned, measured in rows)
    print(f"{'met' if met else 'MISSED'}: every figure within {TOLERANCE:.0%}")
    return met


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", help="a hub model, in place of the tests' own widened to 20M parameters")
    parser.add_argument("--exchange", choices=["dither", "pulse"], default="dither")
    parser.add_argument("--trainers", type=int, default=2, help="each takes a thread")
    parser.add_argument("--rounds", type=int, default=5, help=f"measured, after {WARM_UP} that are not")
    parser.add_argument("--upload", type=int, default=2, help="a home's, in Mbit/s")
    parser.add_argument("--download", type=int, default=10, help="a home's, in Mbit/s")
    parser.add_argument("--bootstrap-link", type=int, default=200, help="in Mbit/s")
    options = parser.parse_args()
    lab.check()
    folder = Path(os.environ.get(FOLDER) or tempfile.mkdtemp(prefix="pulse-bench-"))
    try:
        if FOLDER not in os.environ:  # the model has to be fetched while there is still a way out
            chosen = {
                "model": options.model or str(widened_model(folder / "model")),
                "lr": 5e-6 if options.model else 5e-7,
                "exchange": options.exchange,
                "rounds": WARM_UP + options.rounds + CLOSING,
                "start_trainers": options.trainers,
            }
            found_run(folder / "run", load_config(None, {**SETTINGS, **chosen}))
            os.environ |= {FOLDER: str(folder), "HF_HUB_OFFLINE": "1"}
        lab.isolate()
        sys.exit(not compare(folder, options))
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    try:
        main()
    except (PulseError, OSError) as error:
        raise SystemExit(f"error: {error}") from None
