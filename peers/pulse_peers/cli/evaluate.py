"""`evaluate`."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from pulse_peers.cli import options as o

app = typer.Typer()


@app.command(rich_help_panel=o.ORGANISE)
@o.grouped(choices=o.task_choices)
def evaluate(
    source: Annotated[
        str | None,
        typer.Argument(
            help="A model, an export, a run folder or a join code. By default the config's model."
        ),
    ] = None,
    *,
    choices: o.TaskChoices,
    prompts: Annotated[
        int | None,
        typer.Option(min=1, help="Use so many at most. By default all held out, and 32 to sample."),
    ] = None,
    group_size: Annotated[int | None, typer.Option(help="Samples of each training prompt.")] = None,
    steps: Annotated[int, typer.Option(min=0, help="Take so many GRPO steps here, and measure again.")] = 0,
    lr: Annotated[float | None, typer.Option(help="The learning rate of those steps.")] = None,
    samples: Annotated[Path | None, typer.Option(help="Append every completion as a JSON line.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="Picks the training prompts and samples.")] = 0,
    device: o.Device = None,
    round: o.Round = None,
    home: o.BorrowedHome = None,
    as_json: o.AsJson = False,
) -> None:
    """See what a model makes of a task, and whether it could learn it."""
    from pulse_peers.evaluation.subject import find_subject
    from pulse_swarm.models.driver import avoid_fragmentation

    avoid_fragmentation()
    if samples:
        samples.open("a").close()  # a bad path fails before the work
    given = choices.given | {k: v for k, v in (("lr", lr), ("group_size", group_size)) if v is not None}
    with TemporaryDirectory(prefix="pulse-swarm-") as scratch:
        subject = find_subject(source, round, home, choices.file, given, Path(scratch))
        from pulse_peers.evaluation import measuring, report

        plan = measuring.Plan(prompts, steps, seed, device, samples)
        found = report.as_json(subject, measuring.measure(subject, plan))
    print(json.dumps(found, indent=2) if as_json else "\n".join(report.as_text(found)))
