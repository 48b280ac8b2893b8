"""List or clear the stored plans and compiled kernels."""

from argparse import ArgumentParser, Namespace

from tensorops.base.printing import printable
from tensorops.base.sizes import format_size
from tensorops.runtime.files import CacheFolder, cache_folder


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", type=str.lower, choices=["list", "clear"], default="list")


def run(arguments: Namespace) -> None:
    print(printable(str(cache_folder())))
    for folder in CacheFolder:
        if arguments.action == "clear":
            print(f"  {folder.name.lower()}: {folder.trim(0):,} file(s) removed")
        else:
            sizes = [status.st_size for status in folder.files().values()]
            print(f"  {folder.name.lower()}: {len(sizes):,} file(s), {format_size(sum(sizes))}")
