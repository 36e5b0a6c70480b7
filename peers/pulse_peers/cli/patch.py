"""`pulse-swarm patch` and `pulse-swarm sparsity`: PULSESync on files, with no swarm."""

import json
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pulse_swarm.sync import PatchInfo
    from pulse_swarm.sync.checkpoint import ChangeCount

app = typer.Typer()
patch_app = typer.Typer(no_args_is_help=True, help="Make, apply and inspect lossless weight patches.")
app.add_typer(patch_app, name="patch")

_CHECKPOINT = "a safetensors file or a Hugging Face folder"
Old = Annotated[Path, typer.Argument(metavar="OLD", help=f"The earlier weights: {_CHECKPOINT}.")]
New = Annotated[Path, typer.Argument(metavar="NEW", help="The later weights, with the same tensors.")]
AsBf16 = Annotated[bool, typer.Option("--bf16", help="Round FP16, FP32 and FP64 tensors to BF16 first.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def _working(description: str) -> Iterator[Callable[[int, int], None]]:
    """Show progress on a terminal, and turn SIGTERM into an exit that removes unfinished output."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(description, total=None)
            yield lambda done, total: bar.update(task, advance=done, total=total)
    finally:
        signal.signal(signal.SIGTERM, previous)


def _summary(change: "PatchInfo | ChangeCount") -> list[str]:
    size = f"{change.patch_bytes:,} bytes"
    if change.changed:
        size += f", {change.patch_bytes / change.changed:.2f} per changed entry"
    if change.weight_bytes > change.patch_bytes:
        size += f", {change.weight_bytes / change.patch_bytes:,.1f}x smaller than the weights"
    share = change.changed / max(change.entries, 1)
    return [f"changed  {change.changed:,} of {change.entries:,} entries ({share:.3%})", f"patch    {size}"]


def _describe(info: "PatchInfo") -> str:
    weights = f"weights  {info.weight_bytes:,} bytes in {info.tensors:,} tensors"
    return "\n".join(
        [f"base     {info.base.hex()}", f"result   {info.result.hex()}", weights, *_summary(info)]
    )


@patch_app.command()
def diff(
    old: Old,
    new: New,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="PATCH", help="The file to write.")],
    as_bf16: AsBf16 = False,
) -> None:
    """Write the patch that turns OLD into NEW."""
    from pulse_swarm.sync.checkpoint import diff_checkpoints

    with _working("Comparing") as progress:
        info = diff_checkpoints(old, new, out, progress, as_bf16)
    print(_describe(info))


@patch_app.command()
def apply(
    base: Annotated[Path, typer.Argument(metavar="BASE", help=f"The weights to start from: {_CHECKPOINT}.")],
    patches: Annotated[list[Path], typer.Argument(metavar="PATCH...", help="Patches, oldest first.")],
    out: Annotated[
        Path, typer.Option("--out", "-o", metavar="OUT", help="The file or folder to write, as BASE is.")
    ],
    as_bf16: AsBf16 = False,
) -> None:
    """Write BASE with the patches applied. BASE stays as it is."""
    from pulse_swarm.sync.checkpoint import apply_to_checkpoint

    with _working("Applying") as progress:
        result = apply_to_checkpoint(base, patches, out, progress, as_bf16)
    print(f"wrote    {out}\nresult   {result.hex()}")


@patch_app.command()
def inspect(
    patch: Annotated[Path, typer.Argument(metavar="PATCH", help="A patch file.")], as_json: AsJson = False
) -> None:
    """Check that a patch is undamaged, and show its digests and sizes."""
    from pulse_swarm.sync.checkpoint import map_patch
    from pulse_swarm.sync.container import read_whole

    info = read_whole(map_patch(patch), str(patch))
    if as_json:
        public = {key: value for key, value in asdict(info).items() if not key.startswith("_")}
        print(json.dumps(public, indent=2, default=bytes.hex))
    else:
        print(f"format   {info.version}\n{_describe(info)}")


@app.command()
def sparsity(old: Old, new: New, as_bf16: AsBf16 = False, as_json: AsJson = False) -> None:
    """Show how much changed between two checkpoints, and how large their patch would be."""
    from pulse_swarm.sync.checkpoint import count_changes

    with _working("Comparing") as progress:
        total, tensors = count_changes(old, new, progress, as_bf16)
    if as_json:
        by_tensor = {name: asdict(change) for name, change in tensors.items()}
        print(json.dumps({**asdict(total), "by_tensor": by_tensor}, indent=2))
        return
    print(f"{'entries':>14} {'changed':>14} {'share':>9} {'patch bytes':>14}  tensor")
    for name, change in tensors.items():
        share = change.changed / max(change.entries, 1)
        shown = name if name.isprintable() else repr(name)
        print(f"{change.entries:14,} {change.changed:14,} {share:9.3%} {change.patch_bytes:14,}  {shown}")
    print("", *_summary(total), sep="\n")
