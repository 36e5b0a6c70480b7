"""`init`."""

import shutil
from typing import Annotated

import typer

from pulse_peers.cli import options as o
from pulse_peers.cli.owner import Rate, Rounds, Verifiers, Voters, split_ids

app = typer.Typer()


@app.command(rich_help_panel=o.ORGANISE)
@o.grouped(choices=o.task_choices)
def init(
    folder: o.RunFolder,
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face model name, a folder, or a safetensors file.")
    ] = None,
    inner_steps: Annotated[int | None, typer.Option(help="H: local steps in a round.")] = None,
    lr: Rate = None,
    rounds: Rounds = None,
    exchange: Annotated[
        str | None,
        typer.Option(help="dither, pulse, pulse-fp32, dense or publish. By default dither for a task."),
    ] = None,
    voters: Voters = None,
    verifiers: Verifiers = None,
    *,
    choices: o.TaskChoices,
) -> None:
    """Found a run: pin its model and sign its settings."""
    from rich.filesize import decimal

    from pulse_peers.monitor.planning.memory import cards_that_can_join
    from pulse_peers.organiser.config import load_config
    from pulse_peers.organiser.founding import disk_needed, found_run
    from pulse_swarm.protocol.retention import Keeping
    from pulse_swarm.protocol.spec import EXTERNAL

    given = {"model": model, "inner_steps": inner_steps, "lr": lr, "rounds": rounds}
    chosen = {"exchange": exchange, "voters": split_ids(voters), "verifiers": split_ids(verifiers)}
    run = found_run(folder, load_config(choices.file, given | chosen | choices.given))
    pinned, free = run.spec.model, shutil.disk_usage(folder).free
    print(f"Founded run {run.id.hex()[:12]} on {pinned.name} ({pinned.parameters:,} parameters).")
    print(f"Each voter needs about {decimal(disk_needed(run))} of disk; {decimal(free)} is free here.")
    print(f"Kept versions take up to {decimal(Keeping().budget_for(run.spec))} more, while there is room.")
    if run.spec.settings.task != EXTERNAL and run.spec.exchange.has_outer_step:
        print(cards_that_can_join(pinned.parameters, run.spec.exchange))
    print(f"Back up {folder / 'owner.key'}: only it can invite to the run or amend it.")
    print(f"Next: pulse-swarm bootstrap {folder}")
