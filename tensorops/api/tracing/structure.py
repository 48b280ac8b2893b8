"""Arrays and scalars in nested tuples, lists, dicts, named tuples and dataclasses."""

import dataclasses
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, auto
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from tensorops.api.block_tensor import BlockTensor
from tensorops.base import dtypes, limits
from tensorops.base.block_structure import BlockStructure
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.runtime.arrays import is_transformed, library_of
from tensorops.runtime.datasets import is_dataset
from tensorops.runtime.recording import Traceable, is_dynamo_tracing

_NUMBERS = (float, complex, np.number, np.bool_)
_PLAIN = (*_NUMBERS, int, str, type(None))
_DEEPEST_STATE = 6


class Leaf(Enum):
    ARRAY = auto()
    SCALAR = auto()
    """A number that each call brings. Its key is its type."""
    FIXED = auto()
    """Anything else. Its keys are its type, itself and the state of its attributes."""

    __hash__ = object.__hash__  # Each call hashes its structure, and an Enum's own hash runs in Python.


class Structure(NamedTuple):
    """All of a value but its arrays and its scalars."""

    kind: Any
    """A `Leaf`, or the type of a container."""
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()

    def paths(self, name: str) -> Iterator[tuple[str, "Structure"]]:
        """Each array and scalar, with how Python would spell it."""
        if self.kind is Leaf.ARRAY or self.kind is Leaf.SCALAR:
            yield name, self
        for position, child in enumerate(self.children):
            yield from child.paths(name + self._step(position))

    def _step(self, position: int) -> str:
        if issubclass(self.kind, dict):
            return f"[{self.keys[position]!r}]"
        return f".{self.keys[position]}" if self.keys else f"[{position}]"

    def build(self, leaves: Iterator[Any]) -> Any:
        """Put other arrays and scalars in their places."""
        kind = self.kind
        if type(kind) is Leaf:
            return self.keys[1] if kind is Leaf.FIXED else next(leaves)
        children = [child.build(leaves) for child in self.children]
        if issubclass(kind, dict):
            return kind(zip(self.keys, children, strict=True))
        if issubclass(kind, tuple | list):
            return kind._make(children) if self.keys else kind(children)
        instance = object.__new__(kind)  # Its constructor may check its fields, or compute more of them.
        for name, child in zip(self.keys, children, strict=True):
            object.__setattr__(instance, name, child)
        return instance

    def collect(self, value: Any, name: str, leaves: list[Any]) -> None:
        """Append the arrays and scalars of a value that must have this structure. A dict may be in another order."""
        kind = self.kind
        if kind is Leaf.ARRAY and (_is_array(value) or isinstance(value, np.generic)):
            leaves.append(value)
        elif kind is Leaf.SCALAR and (number := _as_number(value, self.keys[0])) is not None:
            leaves.append(number)
        elif kind is Leaf.FIXED and type(value) is self.keys[0]:
            if not (value is self.keys[1] or value == self.keys[1]):
                raise InvalidValueError(f"{name} is {reprlib.repr(value)}, but the program is for {self}")
            if _state(value) != self.keys[2]:
                raise InvalidValueError(f"an attribute of {name} has changed since the program was traced")
        elif type(kind) is not Leaf and (parts := self._parts_of(value)) is not None:
            for position, (child, part) in enumerate(zip(self.children, parts, strict=True)):
                if child is ARRAY and library_of(part):
                    leaves.append(part)
                else:
                    child.collect(part, name + self._step(position), leaves)
        else:
            raise InvalidTypeError(f"{name} is {flatten(value, [])}, but the program is for {self}")

    def _parts_of(self, value: Any) -> Sequence[Any] | None:
        if (found := parts_of(value)) is None or len(found[2]) != len(self.children):
            return None
        kind, keys, parts = found
        if issubclass(self.kind, dict):
            return [value[key] for key in self.keys] if isinstance(value, dict) and {*keys} == {*self.keys} else None
        return parts if kind is self.kind or {kind, self.kind} == {tuple, list} else None

    def as_tuples(self) -> tuple[Any, ...]:
        """A form that names none of our classes, and that holds no address of an object."""
        if type(self.kind) is Leaf:
            return self.kind.name.lower(), self.keys[:2], ()
        return self.kind, self.keys, tuple([child.as_tuples() for child in self.children])

    @staticmethod
    def from_tuples(tuples: tuple[Any, ...]) -> "Structure":
        kind, keys, children = tuples
        if isinstance(kind, str):
            return ARRAY if kind == "array" else Structure(Leaf.SCALAR, keys) if kind == "scalar" else _fixed(keys[1])
        return Structure(kind, keys, tuple(map(Structure.from_tuples, children)))

    def __str__(self) -> str:
        if self.kind is Leaf.FIXED:
            return reprlib.repr(self.keys[1])
        if type(self.kind) is Leaf:
            return "an array" if self.kind is Leaf.ARRAY else f"a scalar of type {self.keys[0].__name__}"
        return f"a {self.kind.__name__} of {reprlib.repr(list(self.keys)) if self.keys else len(self.children)}"


ARRAY = Structure(Leaf.ARRAY)


def flatten(value: Any, leaves: list[Any], scalars: bool = True, depth: int = 0) -> Structure:
    """Append the arrays to `leaves`, and with `scalars` those too."""
    if type(value) is BlockTensor:  # What follows would find the same, in several times as long.
        limits.NESTING.check(depth, "an argument or a result")
        structure = Structure(Leaf.FIXED, (BlockStructure, value.structure, None))
        return Structure(
            BlockTensor, ("structure", "data"), (structure, flatten(value.data, leaves, scalars, depth + 1))
        )
    if value is None or type(value) is int:
        return _fixed(value)
    if _is_array(value):
        leaves.append(value)
        return ARRAY
    if scalars and is_scalar(value):
        leaves.append(value)
        return Structure(Leaf.SCALAR, (type(value),))
    if (found := parts_of(value)) is None:
        return _fixed(value)
    limits.NESTING.check(depth, "an argument or a result")
    kind, keys, parts = found
    return Structure(kind, keys, tuple([flatten(part, leaves, scalars, depth + 1) for part in parts]))


def _fixed(value: Any) -> Structure:
    return Structure(Leaf.FIXED, (type(value), value, _state(value)))


def _state(value: Any, depth: int = 0) -> Any:
    """An ordinary object equals only itself, however its attributes change. So those are compared too."""
    if isinstance(value, _PLAIN):
        return type(value), value
    if depth < _DEEPEST_STATE and (found := parts_of(value)):
        return found[1], tuple([_state(part, depth + 1) for part in found[2]])
    kind: Any = type(value)
    if depth < _DEEPEST_STATE and kind.__hash__ is object.__hash__ and not isinstance(value, type | ModuleType):
        return id(value), _state(object.__getstate__(value), depth + 1)
    return id(value) if depth else None


def check_hashable(structure: Structure, name: str) -> None:
    """A value that is fixed when a program is traced must not be able to change."""
    if structure.kind is Leaf.FIXED and not _is_hashable(structure.keys[1]):
        raise InvalidTypeError(
            f"{name} is a {structure.keys[0].__name__}, which is not hashable; an argument holds arrays, numbers and "
            "hashable values, in tuples, lists, dicts, named tuples and dataclasses"
        )
    for position, child in enumerate(structure.children):
        check_hashable(child, name + structure._step(position))


def _is_hashable(value: Hashable) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def is_scalar(value: Any) -> bool:
    return isinstance(value, _NUMBERS) or (isinstance(value, np.generic) and dtypes.is_bfloat16(value.dtype))


def is_traced_number(array: Any) -> bool:
    """Whether an array stands for a Python number that `jax.jit` or the like was given."""
    return getattr(array, "weak_type", False) and not array.shape and is_transformed(array)


def _is_array(value: Any) -> bool:
    return isinstance(value, Traceable) or library_of(value) is not None or is_dataset(value)


def _as_number(value: Any, kind: type) -> Any:
    """A number of any type will do for a scalar, if that holds it but for rounding."""
    value = value[()] if isinstance(value, np.ndarray) and not value.ndim else value
    if type(value) is kind:
        return value
    fits = (is_scalar(value) or isinstance(value, int)) and dtypes.keeps_kind(dtypes.of_scalar(value), np.dtype(kind))
    return value if fits else None


def parts_of(value: Any) -> tuple[type, tuple[Any, ...], Sequence[Any]] | None:
    """A container's type, its keys or the names of its fields, and what it holds."""
    kind = type(value)
    if isinstance(value, dict):
        return dict if isinstance(value, defaultdict) else kind, tuple(value), list(value.values())
    if isinstance(value, tuple | list):
        return kind, getattr(kind, "_fields", ()), value
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        others = () if is_dynamo_tracing() else getattr(value, "__dict__", ())  # Not every version can read that.
        keys = tuple(dict.fromkeys([*names, *others]))
        return kind, keys, [getattr(value, key) for key in keys]
    return None
