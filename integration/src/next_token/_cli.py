"""The `next-token` command. It imports torch late, so that --help and most errors are quick."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from next_token._base.errors import RunError, Stopped
from next_token._base.settings import Options, Settings
from next_token._data.text import clean, read_text

_REDRAW_S = 0.25

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """A byte-level language model on parallel-nets, lstm-ops, param-store and fastloader."""


@app.command()
def train(
    files: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[FILE]...",
            help="Text files.",
            show_default="Python's language reference",
            readable=False,
        ),
    ] = None,
    steps: Annotated[
        int, typer.Option(min=1, max=10**9, help="Steps of 32 windows of 64 bytes.")
    ] = Settings.steps,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the whole run.")] = 0,
    shards: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=64,
            help="Shard processes; 0 keeps the store in this one.",
            show_default="0, or 2 with --ray",
        ),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=0, max=64, help="Loader processes.", show_default="1 if a core is idle"),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep a checkpoint and a plot here.", readable=False),
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    save_every: Annotated[
        int, typer.Option(min=1, help="Steps between checkpoints.")
    ] = Options.save_every,
    stock: Annotated[bool, typer.Option("--stock", help="Use torch's own parts.")] = False,
    device: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where the model runs.")] = "cpu",
    ray: Annotated[bool, typer.Option("--ray", help="Run trainers and shards on Ray.")] = False,
    trainers: Annotated[int, typer.Option(min=1, help="Data-parallel trainers, with --ray.")] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="End with a line of JSON.")] = False,
) -> None:
    """Train, then report the loss on the last tenth of the text, the speed and a sample."""
    settings = Settings(steps=steps, seed=seed, stock=stock, trainers=trainers)
    options = Options(
        shards=(2 if ray else 0) if shards is None else shards,
        device=device,
        ray=ray,
        out=out,
        resume=resume,
        save_every=save_every,
    )
    with _one_line_errors():
        _check_together(settings, options)
        text = read_text(files or [])
        from next_token._data.corpus import Corpus
        from next_token._run import train as run
        from next_token._saving.checkpoint import RunDirectory
        from next_token._training.machine import default_workers

        workers = default_workers(device, ray=ray) if workers is None else workers
        options = dataclasses.replace(options, workers=workers)

        def on_resume(step: int) -> None:
            what = "is already finished" if step == steps else "resumes"
            print(f"the run in {out} {what} after step {step} of {steps}", file=sys.stderr)

        afresh = resume and out and not RunDirectory(out).holds_run()
        with _progress_bar(
            "nothing to resume; training" if afresh else "training", steps
        ) as on_step:
            result = run(Corpus(text), settings, options, on_step, on_resume)

    place = f"on {options.shards} gRPC shards" if options.shards else "in this process"
    _print(
        f"validation loss  {result.validation_loss:.3f} nats per byte\n"
        f"5-gram baseline  {result.baseline_loss:.3f} nats per byte\n"
        f"speed            {result.tokens_per_s:,.0f} tokens per second\n"
        f"ran on           {f'{trainers} Ray trainers, ' if ray else ''}"
        f"the {result.lstm_backend} LSTM backend, {workers} loader workers, "
        f"{result.rows:,} rows {place}\n"
        f"sample\n\n{result.sample}\n"
    )
    if as_json:
        print(json.dumps(dataclasses.asdict(result)))


@app.command()
def sample(
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="The --out of a run.", readable=False)
    ],
    prompt: Annotated[str, typer.Option(help="The text to go on from.")] = "",
    length: Annotated[int, typer.Option(min=1, help="Bytes to add.")] = 400,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Fixes the sample.")] = 0,
) -> None:
    """Print the prompt, and what the model of a checkpoint writes after it."""
    from next_token._sampling import sample_run

    start = clean(prompt).encode(errors="surrogateescape")
    with _one_line_errors():
        _print((start + sample_run(directory, start, length, seed)).decode(errors="replace"))


def _check_together(settings: Settings, options: Options) -> None:
    for wrong, message in (
        (options.resume and not options.out, "--resume needs --out DIR, the run to go on with"),
        (settings.trainers > 1 and not options.ray, f"--trainers {settings.trainers} needs --ray"),
        (settings.stock and options.ray, "--stock runs in one process; leave out --ray"),
        (settings.stock and options.shards, "--stock has no store; leave out --shards"),
        (options.ray and not options.shards, "--ray needs --shards of at least 1, got 0"),
        (options.ray and options.device != "cpu", "--ray trains on CPUs; leave out --device"),
    ):
        if wrong:
            raise RunError(message)


@contextmanager
def _one_line_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (RunError, ConnectionError) as error:
        print("next-token:", *str(error).splitlines(), file=sys.stderr)
        raise typer.Exit(128 + error.signal_number if isinstance(error, Stopped) else 1) from None


@contextmanager
def _progress_bar(title: str, steps: int) -> Iterator[Callable[[int, float], None]]:
    """It appears with the first step, so that an earlier error stands alone."""
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # No refresh thread: the loader forks.
    bar = Progress(
        *columns,
        TextColumn("{task.fields[loss]}"),
        console=Console(stderr=True),
        auto_refresh=False,
    )
    drawn_at = -math.inf

    def on_step(step: int, loss: float) -> None:
        nonlocal drawn_at
        if not bar.task_ids:
            bar.add_task(title, total=steps, completed=step, loss="")
            bar.start()
        bar.update(bar.task_ids[0], completed=step, loss=f"loss {loss:.3f}")
        if step == steps or time.monotonic() - drawn_at > _REDRAW_S:
            bar.refresh()
            drawn_at = time.monotonic()

    try:
        yield on_step
    finally:
        if bar.task_ids:
            bar.stop()


def _print(text: str) -> None:
    """A console need not be able to show every character that the model draws."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))
