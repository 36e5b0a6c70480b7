"""Custom rewards, and the metadata of an installed package that offers them."""

import json

CALLS = []


def bonus(bonus, **rest):
    CALLS.append(rest)
    return bonus


async def later(completion_ids, **_):
    return [len(tokens) if len(tokens) > 1 else None for tokens in completion_ids]


def short(**_):
    return []


def broken(completions, **_):
    return [json.loads(completion) for completion in completions]


def install_rewards(folder):
    """Returns the folder to put on sys.path."""
    info = folder / "site" / "some_rewards-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: some-rewards\nVersion: 1.0\n")
    offered = "".join(
        f"{name} = {__name__}:{name}\n" for name in ("bonus", "later", "short", "broken", "unloadable")
    )
    (info / "entry_points.txt").write_text(f"[pulse_swarm.rewards]\n{offered}")
    return info.parent
