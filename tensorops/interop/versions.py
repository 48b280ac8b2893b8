"""The oldest releases of PyTorch and JAX that the adapters work with."""

import re

from tensorops.base.errors import MissingExtraError

JAX = (0, 7)
"""The first release whose arrays have `format.layout`, which gives the order of their axes in memory."""
TORCH = (2, 3)
"""The first release that works with NumPy 2 and has `torch.compiler.is_compiling`."""
TORCH_AUTOCAST = (2, 4)
"""The first release whose autocast state can be read by device type."""
TORCH_OPERATOR = (2, 8)
"""The first release whose `torch.compiler.disable` takes a reason."""


def is_older(found: str, needed: tuple[int, ...]) -> bool:
    """Whether `found` is older than `needed`. A nightly counts as its release, and an unreadable version as new."""
    release = re.match(r"\d+(\.\d+)*", found)
    return release is not None and tuple(map(int, release[0].split("."))) < needed


def require_version(package: str, found: str, needed: tuple[int, ...], purpose: str) -> None:
    if is_older(found, needed):
        lowest = ".".join(map(str, needed))
        raise MissingExtraError(
            f"tensorops needs {package} {lowest} or later for {purpose}, but {found} is installed; "
            f"upgrade with pip install '{package}>={lowest}'"
        )
