"""The command's entry point."""

import os
import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from kvbaton import __version__, host
from kvbaton.errors import SetupError
from kvbaton_cli.commands import controller, serve, services
from kvbaton_cli.commands.flag_groups import with_groups
from kvbaton_cli.commands.parsing import Command, RootCommand
from kvbaton_cli.processes import ranks
from kvbaton_cli.runtime import logs
from kvbaton_cli.tools import admin
from kvbaton_cli.tools.bench.command import bench
from kvbaton_cli.tools.doctor import command as doctor
from kvbaton_cli.tools.drill import command as drill
from kvbaton_cli.tools.plan.command import plan
from kvbaton_cli.tools.plan.profile_command import profile

_COMMANDS: list[Callable[..., None]] = [
    serve.serve,
    services.router,
    services.prefill,
    services.decode,
    controller.controller,
    admin.status,
    admin.drain,
    doctor.doctor,
    drill.drill,
    bench,
    plan,
    profile,
]


def _root(
    version: Annotated[bool, typer.Option("--version", help="Show the release and exit.")] = False,
) -> None:
    """Serve language models with prefill and decode in separate processes."""
    if version:
        print(__version__)
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=RootCommand,
        context_settings={"help_option_names": ["--help", "-h"]},
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(invoke_without_command=True)(_root)
    for command in _COMMANDS:
        app.command(cls=Command)(with_groups(command))
    app.command(hidden=True)(ranks.rank)
    return app


def main() -> None:
    # The image blocks SIGTERM until here, since process 1 ignores a signal that has no handler.
    if os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    host.allow_many_sockets()
    try:
        build_app()(prog_name="kvbaton")
    except SetupError as error:
        logs.say(f"error: {error}")
        sys.exit(1)
