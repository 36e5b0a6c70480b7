"""scripts/simulate: seeded fault schedules, planted bugs, or the control traffic of a large swarm."""

import argparse
import sys
import time
from collections import Counter

from scripts.experiments.simulator import crowd
from scripts.experiments.simulator.oracle import Violation
from scripts.experiments.simulator.planted import BUGS
from scripts.experiments.simulator.schedule import EXPECTED, play

REAL_KEYS_EVERY = 100
ENOUGH_FOR_EVERY_FAULT = 200


def schedules(seeds: range, sliced: bool | None) -> bool:
    events: Counter[str] = Counter()
    failures = 0
    for seed in seeds:
        try:
            events += play(seed, real_keys=seed % REAL_KEYS_EVERY == 0, sliced=sliced)
        except Violation as violation:
            failures += 1
            print(f"seed {seed}: {violation}", flush=True)
        except Exception as error:
            error.add_note(f"in the schedule of seed {seed}")
            raise
    for event in ("commit", "seal", "sealed piece", *EXPECTED):
        print(f"{events[event]:>10}  {event}")
    print(f"{len(seeds)} schedules, {failures} violations")
    expected = {*EXPECTED} - ({"verifier change"} if sliced else set())
    unfired = [
        event for event in sorted(expected) if not events[event] and len(seeds) >= ENOUGH_FOR_EVERY_FAULT
    ]
    if unfired:
        print("never happened:", ", ".join(unfired))
    return not failures and not unfired


def planted(seeds: range) -> bool:
    missed = 0
    for name, bug in BUGS.items():
        caught = bug.catch(seeds)
        missed += caught is None
        print(f"a voter that {name}:", f"seed {caught[0]}, {caught[1]}" if caught else "MISSED", flush=True)
    return not missed


def traffic(peers: int, trainers: int) -> bool:
    report = crowd.measure(peers, trainers, rounds=2)
    print(f"a round takes {report.round_seconds:.1f} s", end="; ")
    print(f"its certificate has {report.entries} entries in {report.certificate_bytes} bytes")
    print(f"{'role':<10}{'peers':>6}{'messages':>10}{'kB':>10}  per peer and round, sent and received")
    for cost in report.costs:
        print(f"{cost.role:<10}{cost.peers:>6}{cost.messages:>10.0f}{cost.bytes / 1000:>10.1f}")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("what", nargs="?", choices=("schedules", "planted", "traffic"), default="schedules")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=10_000, help="how many seeds")
    parser.add_argument("--sliced", action="store_true", help="only runs whose trainers hold slices")
    parser.add_argument("--peers", type=int, default=1000, help="for traffic: all peers, 3 voters included")
    parser.add_argument("--trainers", type=int, default=100, help="for traffic: how many of them train")
    options = parser.parse_args()
    if options.count < 1 or not 1 <= options.trainers <= min(1024, options.peers - 3):
        parser.error("--count must be positive, and --trainers from 1 to 1024 and at most --peers less 3")
    seeds = range(options.first, options.first + options.count)
    if options.what == "traffic":
        passed = traffic(options.peers, options.trainers)
    else:
        passed = schedules(seeds, options.sliced or None) if options.what == "schedules" else planted(seeds)
    print(f"{time.process_time():.0f} s of CPU")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
