"""A closed set of names, read as people type them."""

import re
from enum import StrEnum
from typing import Self

from tensorops.base.errors import InvalidValueError
from tensorops.base.limits import check_nesting


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


class NamedChoice(StrEnum):
    """An enum of strings whose members can be looked up by a loosely spelled name."""

    @classmethod
    def parse(cls, value: object, argument: str) -> Self:
        """Return the member named `value`, whatever its letter case, spaces and underscores."""
        if isinstance(value, cls):
            return value
        if isinstance(value, str):
            if value in cls._value2member_map_:
                return cls(value)
            name = _plain(value)
            for member in cls:
                if _plain(member) == name:
                    return member
        check_nesting(value, argument)
        raise InvalidValueError(f"{argument}={value!r} is not one of {cls.listing()}")

    @classmethod
    def listing(cls) -> str:
        return ", ".join(repr(member.value) for member in cls)
