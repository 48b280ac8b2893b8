"""The largest input that is accepted. Beyond these, a mistake would cost minutes or all the memory."""

from typing import NamedTuple

from tensorops.problem.errors import InvalidValueError


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, count: int, subject: str) -> None:
        if count > self.most:
            raise InvalidValueError(f"{subject} has more than {self.most:,} {self.unit}, which is the limit")


OPERANDS = Limit(100_000, "operands")
MODES = Limit(256, "modes")
"""Of one operand or result."""
ELEMENTS = Limit(2**56, "elements")
EXPRESSION = Limit(2_000_000, "characters")
PLAN_FILE = Limit(2**26, "bytes")
