"""`--report-to`, which `train` and `dashboard` share."""

from pathlib import Path
from typing import Annotated

import typer

ReportTo = Annotated[
    list[str] | None,
    typer.Option(
        metavar="tensorboard|wandb", help="Write each round's figures for it.", rich_help_panel="Reporting"
    ),
]
ReportDir = Annotated[Path, typer.Option(help="Where --report-to writes.", rich_help_panel="Reporting")]
