"""The commands. Each imports what it needs when it runs, so that all start quickly."""

import json
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from shardfeed.clients.client import Client
from shardfeed.daemon.cli.terminal import Terminal, echo
from shardfeed.daemon.problems import ConfigError, ProblemError, problem_of
from shardfeed.daemon.workers.heartbeat import Report
from shardfeed.protocol.errors import ShardfeedError, UsageError
from shardfeed.protocol.release import RELEASE

log = logging.getLogger("shardfeed")
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Root = Annotated[Path, typer.Argument(metavar="ROOT", help="The data root.")]
Target = Annotated[str, typer.Argument(metavar="TARGET", help="A data root, or tcp://HOST:PORT.")]
Timeout = Annotated[float, typer.Option(min=0, help="Seconds to wait for the daemon.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"shardfeed {RELEASE}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Turn text and token shards into exact, resumable batches for trainers."""


@app.command()
def demo() -> None:
    """Go from text to batches on made-up data, with no network."""
    from shardfeed.daemon.cli.demo import run_demo

    run_demo()


@app.command()
def init(
    root: Root,
    tokenizer: Annotated[
        str | None,
        typer.Option(metavar="hf:NAME|PATH", help="A tokenizer to save in the root first."),
    ] = None,
) -> None:
    """Write a shardfeed.toml from what the text, the shards and the tokenizer show."""
    from shardfeed.daemon.cli.init.command import init as init_root

    init_root(root, tokenizer)


@app.command()
def tokenize(
    root: Root,
    again: Annotated[
        bool, typer.Option("--again", help="Make anew the shards of an earlier tokenizer.")
    ] = False,
) -> None:
    """Make shards of the root's text, with no daemon. Under srun or torchrun, the processes share it."""
    from shardfeed.daemon.cli.tokenize import tokenize as tokenize_root

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    raise typer.Exit(0 if tokenize_root(root, again=again) else 1)


@app.command()
def serve(
    root: Root,
    idle_exit: Annotated[
        float | None,
        typer.Option(
            min=0,
            metavar="SECONDS",
            help="End after this long with no client and no build, or when a plain serve starts.",
        ),
    ] = None,
    detached: Annotated[bool, typer.Option("--detached", hidden=True)] = False,
) -> None:
    """Run the daemon. SIGTERM stops it, and SIGHUP reloads the configuration."""
    from shardfeed.daemon.cli.detached import Detached
    from shardfeed.daemon.supervisor.lifetime import Lifetime
    from shardfeed.daemon.supervisor.loop import serve

    with Terminal(timestamps=True) as terminal:
        if detached:
            lifetime = Detached(idle_exit)
            lifetime.run(lambda: serve(root, terminal.show, lifetime))
        else:
            serve(root, terminal.show, Lifetime(idle_exit))


@app.command()
def build(root: Root) -> None:
    """Bring all outputs up to date once, without waiting for files to settle."""
    from shardfeed.daemon.cli.build import build as build_root
    from shardfeed.daemon.supervisor.configuration import read_config

    raise typer.Exit(0 if build_root(read_config(root)) else 1)


@app.command()
def status(
    target: Target,
    as_json: Annotated[bool, typer.Option("--json", help="Print the status as JSON.")] = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Refresh every second until Ctrl-C.")
    ] = False,
    timeout: Timeout = 3,
) -> None:
    """Show problems, runs, jobs and the corpus. Exits with 1 on an error, so it is a health check."""
    from shardfeed.daemon.cli import status_view

    client = Client(target, timeout, autostart=False)  # a health check changes nothing
    if watch:
        status_view.watch(client, as_json)
        return
    document: dict[str, Any] = client.status()
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        status_view.show(document)
    raise typer.Exit(0 if document["healthy"] else 1)


@app.command()
def inspect(
    file: Annotated[
        Path,
        typer.Argument(metavar="ROOT|FILE", help="A data root, a file, or a tokenizer's folder."),
    ],
    dtype: Annotated[
        str | None, typer.Option(help="uint16 or uint32, for a file with no header.")
    ] = None,
    separator: Annotated[
        int | None, typer.Option(min=0, help="The id that delimits documents.")
    ] = None,
    text: Annotated[
        bool, typer.Option("--text", help="Decode documents with the root's tokenizer.")
    ] = False,
    seq_len: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1 << 22,
            metavar="N",
            help="For a root: show what rows of N tokens do to documents.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="For a root: print JSON.")] = False,
) -> None:
    """Say what a root holds; or a shard, a val.bin, a tokenizer, a BPE table or an encoder file."""
    from shardfeed.daemon.cli.inspection import files, root

    if root.is_root(file):
        if dtype is not None or separator is not None or text:
            raise typer.BadParameter("--dtype, --separator and --text are for a file, not a root.")
        raise typer.Exit(0 if root.inspect(file, seq_len, as_json=as_json) else 1)
    if file.exists() and (seq_len or as_json):
        raise typer.BadParameter("--seq-len and --json are for a data root.")
    if dtype not in (None, "uint16", "uint32"):
        raise typer.BadParameter("it must be uint16 or uint32.", param_hint="--dtype")
    for line in files.describe(file, dtype, separator, text):
        echo(line)


@app.command()
def show(
    target: Target,
    state: Annotated[Path, typer.Argument(metavar="STATE", help="A stream's state, as JSON.")],
    skip: Annotated[int, typer.Option(min=0, metavar="N", help="Steps to pass over first.")] = 0,
    world_size: Annotated[int, typer.Option(min=1, metavar="N", help="The job's ranks.")] = 1,
    timeout: Timeout = 30,
) -> None:
    """Print the step that follows a state: each row's shard, offset and text. It makes no pin."""
    from shardfeed.daemon.cli.show import show as show_step

    show_step(target, state, skip, world_size, timeout)


@app.command()
def fetch(
    target: Target,
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="val.bin, val.json, tokenizer.bpe.bin or tokenizer.enc.bin."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("-o", "--output", help="A file or a folder.")
    ] = None,
    version: Annotated[str | None, typer.Option(help="An earlier version.")] = None,
    timeout: Timeout = 10,
) -> None:
    """Copy an output from a daemon."""
    with Terminal() as terminal:
        version = Client(target, timeout).fetch(
            name, output, version, progress=lambda *at: terminal.show({"fetch": Report(name, *at)})
        )
    echo(f"Fetched version {version} of {name}.")


@app.command()
def c_source(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder to write them in.")],
) -> None:
    """Write the C reader of the encoder file: shardfeed_bpe.h and shardfeed_bpe.c."""
    from shardfeed.daemon.cli.c_source import write_c_source

    for path in write_c_source(folder):
        echo(f"Wrote {path}.")


@app.command()
def keygen(
    name: Annotated[
        Path, typer.Argument(metavar="[NAME]", help="The files' path, less the ending.")
    ] = Path("shardfeed"),
) -> None:
    """Make CURVE keys: NAME.key to hand out, and NAME.key_secret to keep."""
    from shardfeed.daemon.cli.keygen import make_keys

    public, secret = make_keys(name)
    echo(f"Public key: {public}")
    echo(f"Secret key: {secret} (keep it to its owner)")


def main() -> None:
    """Run the command line. A wrong configuration or usage exits with 2, and any other failure with 1."""
    # File names must read the same on every host, and as they do in the configuration.
    if sys.getfilesystemencoding() != "utf-8":
        os.environ["PYTHONUTF8"] = "1"
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    # A client's note that it is waiting would only precede the error that says the same.
    log.addHandler(logging.NullHandler())
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (ProblemError, ShardfeedError, OSError) as failure:
        message = failure if isinstance(failure, ShardfeedError) else problem_of(failure, ".")
        echo(f"error: {message}", is_error=True)
        sys.exit(2 if isinstance(failure, ConfigError | UsageError) else 1)
