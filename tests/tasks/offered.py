"""A package that offers a tool, an environment, and rewards that need a service or a secret."""

import os
from pathlib import Path


def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any.
    """
    return 2 * number


class Parity:
    """Makes its own prompts, and pays for an odd seed."""

    def reset(self, seed, **_):
        self._seed = seed
        return f"Game {seed}."

    def get_reward(self):
        return self._seed % 2


def secret(completions, answer, hidden, **_):
    if any("crash" in turns[-1]["content"] for turns in completions):
        raise ValueError(f"expected {answer}")
    return [
        float(turns[-1]["content"] == a) + h for turns, a, h in zip(completions, answer, hidden, strict=True)
    ]


def service(completions, **_):
    """Fails for as long as the file that OUTAGE names exists."""
    if Path(os.environ["OUTAGE"]).exists():
        raise ConnectionError("the service is down")
    return [sum(turns[-1]["content"].encode()) % 2 for turns in completions]


def install_offered(folder):
    """Returns the folder to put on sys.path."""
    info = folder / "site" / "some_games-2.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: some-games\nVersion: 2.0\n")
    groups = {"tools": ["double"], "environments": ["Parity"], "rewards": ["secret", "service"]}
    (info / "entry_points.txt").write_text(
        "".join(
            f"[pulse_swarm.{group}]\n" + "".join(f"{name.lower()} = {__name__}:{name}\n" for name in names)
            for group, names in groups.items()
        )
    )
    return info.parent
