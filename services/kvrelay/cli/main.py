"""The `kvrelay` command: registers the subcommands, and turns expected failures into one line."""

import logging
import sys
from typing import Annotated

import typer

from kvrelay.cli.commands import (
    answers,
    batch,
    bench,
    cache,
    credentials,
    embed,
    export,
    gateway,
    serve,
    status,
    verify,
    workers,
)
from kvrelay.core.errors import KvrelayError
from kvrelay.rpc.logs import logging_as_json

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # Typer's tracebacks would print local variables, and with them prompts and keys.
    pretty_exceptions_enable=False,
    # Plain help needs no import of rich, and keeps the layout of the examples.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
app.command("serve")(serve.command)
app.command("gateway", cls=gateway.AddressListCommand)(gateway.command)
app.command("prefill")(workers.prefill)
app.command("decode")(workers.decode)
app.command("generate")(answers.generate)
app.command("run")(answers.run)
app.command("embed")(embed.command)
app.command("batch")(batch.command)
app.command("verify")(verify.command)
app.command("export")(export.command)
app.add_typer(cache.app, name="cache")
app.command("credentials")(credentials.command)
app.command("chat")(answers.chat)
app.command("status")(status.command)
app.command("bench")(bench.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"kvrelay {version('kvrelay')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the release and exit."
        ),
    ] = False,
) -> None:
    """Serve language and vision-language models, with separate prefill and decode workers.

    \b
    Examples:
      kvrelay serve
      kvrelay generate "What is in this picture?" --image cat.jpg
      kvrelay chat
    """


def main() -> None:
    """Run the command line. An expected failure is one line on standard error and exit status 1."""
    try:
        app(prog_name="kvrelay")
    except Exception as error:
        # Imported late, so that --help does not wait for gRPC.
        from kvrelay.client import AuthenticationError, ClientError

        if not isinstance(error, KvrelayError | ClientError | OSError):
            raise
        message = " ".join(str(error).splitlines())
        if type(error) is AuthenticationError:  # a forbidden model needs no other key
            message += "; give it as --api-key or KVRELAY_API_KEY"
        if logging_as_json():
            logging.getLogger(__name__).error("%s", message)
            sys.exit(1)
        sys.exit(f"kvrelay: {message}")
