"""The `hmstunet` command. Commands import torch when they run, so that `--help` is instant."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from hmstunet import __version__
from hmstunet.cli.commands import check_data, demo, doctor, evaluate, export, predict
from hmstunet.cli.train import train
from hmstunet.errors import HMSTUNetError, cause_of, is_out_of_memory

_HELP: dict[str, Any] = {"help_option_names": ["-h", "--help"]}
app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Rich would double the time that --help takes.
    pretty_exceptions_enable=False,
    context_settings=_HELP,
)
for command in (demo, predict, train, evaluate, check_data, export, doctor):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"hmstunet {__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version.")
    ] = False,
) -> None:
    """Count people in crowds with HMSTUNet."""
    from hmstunet.console import show_messages

    show_messages()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name can be in any script
        sys.stdout.reconfigure(errors="backslashreplace")


def main(args: Sequence[str] | None = None) -> None:
    """Run a command and exit. What a user can put right is one line, with no traceback."""
    args = sys.argv[1:] if args is None else list(args)
    group: Any = typer.main.get_command(app)
    # Parsing the group's options first would import pydantic and rich, and triple the time.
    if args[1:] in (["--help"], ["-h"]) and args[0] in group.commands:
        group.commands[args[0]](args[1:], prog_name=f"hmstunet {args[0]}", **_HELP)
    try:
        group(args, prog_name="hmstunet")
    except Exception as error:
        if (message := _explain(error)) is None:
            raise
        from hmstunet.console import printable

        print(f"error: {printable(message)}", file=sys.stderr)
        sys.exit(1)


def _explain(error: Exception) -> str | None:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {cause_of(error)}"
    if isinstance(error, HMSTUNetError):
        return str(error)
    if is_out_of_memory(error):
        return f"out of memory ({cause_of(error)})"
    kernels = sys.modules.get("hmstunet_kernels")
    if isinstance(error, OSError) or (
        kernels and isinstance(error, kernels.BackendUnavailableError)
    ):
        return cause_of(error)
    return None
