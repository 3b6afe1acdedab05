"""The `next-token` command."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from next_token._text import TextError, read_text

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """A byte-level language model on parallel-nets, lstm-ops, param-store and fastloader."""


@app.command()
def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...", help="Text files.", show_default="Python's language reference"
        ),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps of 32 windows of 64 bytes.")] = 1500,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the whole run.")] = 0,
    shards: Annotated[
        int, typer.Option(min=0, max=64, help="Shard processes; 0 keeps the store in this one.")
    ] = 0,
    workers: Annotated[int, typer.Option(min=0, max=64, help="Loader processes.")] = 2,
    as_json: Annotated[bool, typer.Option("--json", help="End with a line of JSON.")] = False,
) -> None:
    """Train, then report the loss on the last tenth of the text, the speed and a sample."""
    # Imported late, so that --help need not wait for torch.
    from next_token import _baseline, _corpus, _training

    try:
        corpus = _corpus.Corpus(read_text(files or []))
    except TextError as error:
        print(f"next-token: {error}", file=sys.stderr)
        raise typer.Exit(1) from None

    columns = (
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        TextColumn("{task.fields[loss]}"),
    )
    # No refresh thread: the loader is about to fork.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False) as progress:
        task = progress.add_task("training", total=steps, loss="")

        def on_step(loss: float) -> None:
            due = progress.tasks[task].completed % 10 == 0
            progress.update(task, advance=1, loss=f"loss {loss:.3f}", refresh=due)

        result = _training.train(
            corpus, steps=steps, seed=seed, shards=shards, workers=workers, on_step=on_step
        )

    baseline = _baseline.baseline_loss(corpus)
    place = f"on {shards} gRPC shards" if shards else "in this process"
    # A console need not be able to show every character that the model draws.
    encoding = sys.stdout.encoding or "utf-8"
    print(
        f"validation loss  {result.validation_loss:.3f} nats per byte\n"
        f"5-gram baseline  {baseline:.3f} nats per byte\n"
        f"speed            {result.tokens_per_s:,.0f} tokens per second\n"
        f"ran on           the {result.lstm_backend} LSTM backend, {workers} loader workers, "
        f"{result.rows:,} rows {place}\n"
        f"sample\n\n{result.sample.encode(encoding, 'replace').decode(encoding)}\n"
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(result) | {"baseline_loss": baseline}))
