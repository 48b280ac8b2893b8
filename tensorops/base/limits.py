"""Limits on the size of input. Beyond them, a mistake would cost minutes or all the memory."""

from typing import Any, NamedTuple

from tensorops.base.errors import InvalidValueError


class Limit(NamedTuple):
    """The largest count that is accepted, and the unit that the error message names."""

    most: int
    unit: str

    def check(self, count: int, subject: str) -> None:
        """A framework's symbolic count passes, since comparing it would constrain its value."""
        if isinstance(count, int) and count > self.most:
            raise InvalidValueError(f"{subject} has more than {self.most:,} {self.unit}, which is the limit")


OPERANDS = Limit(100_000, "operands")
MODES = Limit(256, "modes")
"""The most modes that one operand or result may have."""
ELEMENTS = Limit(2**56, "elements")
NODES = Limit(100_000, "operations")
"""The most that a traced function may do, counting repeats."""
BLOCKS = Limit(2**23, "blocks")
BLOCK_PRODUCTS = Limit(2**23, "products of blocks")
EXPRESSION = Limit(2_000_000, "characters")
PLAN_FILE = Limit(2**26, "bytes")
NESTING = Limit(32, "levels of nesting")

_CONTAINERS = (list, tuple, dict, set, frozenset)


def check_nesting(value: Any, name: str) -> None:
    """Refuse an argument that would exhaust the stack when it is hashed, compared or shown in a message."""
    level, depth = [value], 0
    # Visit a container once per level. Otherwise a list that holds itself twice would double every level.
    while containers := {id(item): item for item in level if isinstance(item, _CONTAINERS)}:
        NESTING.check(depth := depth + 1, name)
        level = [item for one in containers.values() for item in (one.values() if isinstance(one, dict) else one)]
