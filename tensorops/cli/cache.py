"""List or clear the stored plans and compiled kernels."""

from argparse import ArgumentParser, Namespace

from tensorops.problem.printing import printable
from tensorops.problem.sizes import format_size
from tensorops.runtime.files import Shelf, cache_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", type=str.lower, choices=["list", "clear"], default="list")


def run(arguments: Namespace) -> None:
    print(printable(str(cache_folder())))
    for shelf in Shelf:
        if arguments.action == "clear":
            print(f"  {shelf.name.lower()}: {shelf.trim(0):,} file(s) removed")
        else:
            sizes = [status.st_size for status in shelf.files().values()]
            print(f"  {shelf.name.lower()}: {len(sizes):,} file(s), {format_size(sum(sizes))}")
