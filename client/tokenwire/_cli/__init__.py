"""The `tokenwire` command. No module here imports grpc or protobuf, so that `--help` answers at once."""

import os
import sys

import tokenwire
from tokenwire._cli import failures, terminal
from tokenwire._cli.connection import open_client
from tokenwire._cli.parser import build_parser
from tokenwire._interrupts import unmasked_interrupts


def main() -> int:
    """Runs the command line and returns the exit status."""
    # gRPC's own log lines would bury the one line that a failure prints.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    terminal.configure_output()
    try:
        with unmasked_interrupts():
            return _run(sys.argv[1:])
    except KeyboardInterrupt:
        return failures.INTERRUPTED
    except BrokenPipeError:
        return failures.PIPE_CLOSED
    except (OSError, tokenwire.StartupError) as error:
        terminal.note(str(error))
        return failures.FAILED
    except ValueError as error:
        terminal.note(str(error))
        return failures.BAD_USAGE
    finally:
        terminal.drop_unwritable_output()


def _run(argv: list[str]) -> int:
    args = build_parser().parse_args(argv)
    if "run_offline" in args:
        return int(args.run_offline(args))
    try:
        with open_client(args) as client:
            status: int = args.run(client, args)
    except tokenwire.TokenwireError as error:
        terminal.note(failures.describe(error, args.address))
        return failures.FAILED
    return status
