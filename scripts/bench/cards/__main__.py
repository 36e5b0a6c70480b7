"""What a dithered trainer asks of a GPU and its host, counted on the simulated one. It needs a CPU build of torch."""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

PARTS = ("sizes", "waits", "shapes")  # the first forks, and the last never frees its models


def main() -> None:
    parser = argparse.ArgumentParser("scripts/bench_cards", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--scratch", type=Path, default=Path(), help="a folder on a disk")
    options = parser.parse_args()
    from tests.gpu.simulated import driver

    driver.install()
    driver.skip_triton()
    for part in sorted(options.only, key=PARTS.index):
        module = import_module(f"scripts.bench.cards.{part}")
        print(f"\n{module.__doc__}\n", flush=True)
        with tempfile.TemporaryDirectory(dir=options.scratch) as folder:
            module.run(Path(folder).absolute())


if __name__ == "__main__":
    main()
