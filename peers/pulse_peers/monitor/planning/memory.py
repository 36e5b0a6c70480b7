"""The memory that each role needs, as `plan` and `init` give it."""

from typing import Any

from rich.filesize import decimal
from rich.text import Text

from pulse_peers.terminal import table
from pulse_swarm.node.footprint import MemoryNeeds, Workload, card_bytes, serving_needs, verifying_needs
from pulse_swarm.protocol.exchanges import DITHERED, ExchangeRules
from pulse_swarm.rl.arrangement import ARRANGEMENTS, Arrangement

CARDS = (4, 6, 8, 10, 12, 16, 20, 24, 32, 48, 80, 96, 141)  # in GB


def plan_memory(parameters: int, exchange: ExchangeRules = DITHERED) -> dict[str, Any]:
    """A GPU's figure is the size of the card, the driver's share included."""
    work = Workload.guess(parameters, exchange)

    def trainer(arrangement: Arrangement) -> dict[str, int]:
        place: Any = "disk" if arrangement == "disk" else "host"
        return _figures(work.needs(arrangement, "adamw8bit", place))

    trainers: dict[str, dict[str, int]] = {arrangement: trainer(arrangement) for arrangement in ARRANGEMENTS}
    return {
        "least_gpu_bytes": min(figures["gpu_bytes"] for figures in trainers.values()),
        "trainer": trainers | {"cpu": _figures(work.needs(None, "adamw", "host"))},
        "inference": {name: _figures(serving_needs(parameters, name == "gpu")) for name in ("gpu", "cpu")},
        "verifier": {"cpu": _figures(verifying_needs(parameters))},
    }


def memory_table(memory: dict[str, Any]) -> Text:
    titles = {"cpu": "on a CPU", "gpu": "on a GPU"}
    rows = [
        [
            f"  {title} {titles.get(name, f'with --arrangement {name}')}",
            *(decimal(n) if n else "-" for n in sizes.values()),
        ]
        for role, title in (("trainer", "trainer"), ("inference", "inference peer"), ("verifier", "verifier"))
        for name, sizes in memory[role].items()
    ]
    return table(["memory", "GPU", "host", "mapped files"], rows, left={"memory"})


def cards_that_can_join(parameters: int, exchange: ExchangeRules) -> str:
    memory = plan_memory(parameters, exchange)
    in_memory, on_disk = (memory["trainer"][name] for name in ("host", "disk"))
    return (
        f"A trainer needs {_card(memory['least_gpu_bytes'])} and {decimal(in_memory['host_bytes'])} of host memory, "
        f"or {decimal(on_disk['host_bytes'])} with {decimal(on_disk['disk_bytes'])} of disk. "
        f"Supplying rollouts needs {_card(memory['inference']['gpu']['gpu_bytes'])}."
    )


def _card(size: int) -> str:
    return (
        f"a card of {next((f'{card} GB' for card in CARDS if card * 10**9 >= size), decimal(size))} or more"
    )


def _figures(needs: MemoryNeeds) -> dict[str, int]:
    return {
        "gpu_bytes": needs.gpu and card_bytes(needs.gpu),
        "host_bytes": needs.host,
        "disk_bytes": needs.disk,
    }
