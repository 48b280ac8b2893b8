"""The `tensorops` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from tensorops.base.errors import TensorOpsError
from tensorops.base.printing import printable
from tensorops.cli import cache, explain, info
from tensorops.version import __version__

_COMMANDS = {"info": info, "explain": explain, "cache": cache}
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    """An argument parser that escapes unprintable characters in its errors."""

    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="tensorops", description="An einsum engine for CUDA and the CPU.")
    parser.add_argument("--version", action="version", version=f"tensorops {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        command.add_arguments(subparsers.add_parser(name, help=command.__doc__, description=command.__doc__))
    words = list(sys.argv[1:] if argv is None else argv)
    name = parser.parse_known_args(words)[0].command
    # Only a subcommand's own parser takes extents on both sides of a flag.
    arguments = subparsers.choices[name].parse_intermixed_args(words[words.index(name) + 1 :])
    try:
        _COMMANDS[name].run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return 1
    except (TensorOpsError, OSError, UnicodeError) as error:
        print(f"tensorops: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0
