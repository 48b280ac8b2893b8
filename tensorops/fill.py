"""Writing constants, patterns and random numbers into any view. Each function returns `out`.

The diagonal is where all coordinates are equal. Every function also takes `stream` and the options.
"""

import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from numbers import Integral
from typing import Any

import numpy as np

from tensorops.api.map_form import Coordinate, Relayout
from tensorops.api.mapping import run_map
from tensorops.api.spec_builder import read_dtype
from tensorops.base import dtypes
from tensorops.base.dtypes import BOOL, FLOAT64, UINT64, DType, check_storable
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import Layout
from tensorops.base.options import parse_options
from tensorops.ir.notation import Subscripts
from tensorops.runtime.arrays import as_operand, checked_out, layout_of, untracked

__all__ = [
    "constant",
    "copy_diagonal_in",
    "copy_diagonal_out",
    "diagonal",
    "diagonal_only",
    "gaussian",
    "identity",
    "linear",
    "off_diagonal_only",
    "sequential",
    "uniform",
]

_MOST_BITS = 64
_WORDS_PER_ELEMENT = 4


def constant(out: Any, value: Any, *, stream: Any = None, **options: Any) -> Any:
    target = _Target(out, stream, options)
    return target.from_index(lambda _, x: x, target.fitted(value, "value"))


def sequential(out: Any, start: Any = 0, step: Any = 1, *, stream: Any = None, **options: Any) -> Any:
    """start + step * n, where n counts the elements in row-major order."""
    target = _Target(out, stream, options)
    first, stride = target.coefficient(start, "start"), target.coefficient(step, "step")
    return target.from_index(lambda n, x, dx: x + dx * n.astype(dtypes.real_part(first.dtype)), first, stride)


def linear(out: Any, steps: Iterable[Any], start: Any = 0, *, stream: Any = None, **options: Any) -> Any:
    """start + steps[0] * i + steps[1] * j + ..."""
    target = _Target(out, stream, options)
    first, rank = target.coefficient(start, "start"), len(target.shape)
    if not isinstance(steps, Iterable) or len(steps := list(steps)) != rank:
        given = reprlib.repr(steps)
        raise InvalidValueError(f"steps={given} does not give one step for each axis of shape {target.shape}")

    def element(coordinates: Sequence[Any], x: Any, *slopes: Any) -> Any:
        real = dtypes.real_part(first.dtype)
        return sum((slope * at.astype(real) for slope, at in zip(slopes, coordinates, strict=True)), x)

    return target.from_coordinates(element, first, *(target.coefficient(step, "a step") for step in steps))


def uniform(
    out: Any, low: Any = 0, high: Any = 1, *, seed: int, bits: int | None = None, stream: Any = None, **options: Any
) -> Any:
    """Random numbers, at least `low` and below `high`, and then truncated to `bits` fractional bits."""
    target = _Target(out, stream, options)
    if dtypes.is_inexact(target.dtype):
        low, high = _finite(low, "low"), _finite(high, "high")
        bottom, top = _ends_within(low, high, target.dtype)

        def between(word: Callable[[int], Any], a: Any, b: Any, least: Any, most: Any) -> Any:
            share = _fraction(word(0))
            return np.clip(a * (1 - share) + b * share, least, most)  # Rounding must not reach `high`.

        return _random(target, seed, bits, between, low, high, bottom, top)

    def among(word: Callable[[int], Any], least: Any, widest: Any) -> Any:
        return least + np.where(widest == 2**64 - 1, word(0), word(0) % (widest + 1))

    bottom = int(target.fitted(low, "low"))
    if not isinstance(high, Integral) or int(high) <= bottom:
        raise InvalidValueError(f"high={high!r} is not an integer above low={low!r}")
    top = int(target.fitted(int(high) - 1, "the number below high"))
    _check_bits(bits)
    return _random(target, seed, None, among, np.uint64(bottom % 2**64), np.uint64(top - bottom))


def gaussian(
    out: Any, mean: Any = 0, stddev: Any = 1, *, seed: int, bits: int | None = None, stream: Any = None, **options: Any
) -> Any:
    """Normally distributed numbers, truncated to `bits` fractional bits. Integers are rounded and clamped."""
    target = _Target(out, stream, options)
    mean, stddev = _finite(mean, "mean"), _finite(stddev, "stddev")
    if stddev < 0:
        raise InvalidValueError(f"stddev={stddev} is negative")

    def normal(word: Callable[[int], Any], centre: Any, spread: Any) -> Any:
        radius = np.sqrt(-2 * np.log(1 - _fraction(word(0))))  # Box and Muller's method.
        value = centre + spread * radius * np.cos(2 * math.pi * _fraction(word(1)))
        if dtypes.is_inexact(target.dtype):
            return value
        least, most = (0, 1) if target.dtype == BOOL else (np.iinfo(target.dtype).min, np.iinfo(target.dtype).max)
        return np.floor(np.clip(np.rint(value), *_ends_within(least, most + 1, FLOAT64)))

    return _random(target, seed, bits, normal, mean, stddev)


def identity(out: Any, *, stream: Any = None, **options: Any) -> Any:
    return diagonal(out, 1, stream=stream, **options)


def diagonal(out: Any, value: Any, other: Any = 0, *, stream: Any = None, **options: Any) -> Any:
    """`value` on the diagonal, and `other` off it."""
    target = _Target(out, stream, options)
    values = target.fitted(value, "value"), target.fitted(other, "other")
    return target.from_coordinates(lambda at, on, off: np.where(_all_equal(at), on, off), *values)


def diagonal_only(out: Any, value: Any, *, stream: Any = None, **options: Any) -> Any:
    target = _Target(out, stream, options)
    operands = Coordinate(min(target.shape, default=1)), target.fitted(value, "value")
    return run_map("i->i", lambda _, x: x, operands, out, stream, options, Relayout(out=_diagonal_of))


def off_diagonal_only(out: Any, value: Any, *, stream: Any = None, **options: Any) -> Any:
    target = _Target(out, stream, options)
    new = target.fitted(value, "value")
    return target.from_coordinates(lambda at, old, x: np.where(_all_equal(at), old, x), new, reads_out=True)


def copy_diagonal_in(out: Any, values: Any, *, stream: Any = None, **options: Any) -> Any:
    """out[i, i, ...] = values[i]. The rest stays."""
    target, vector = _Target(out, stream, options), as_operand(values, 0)
    layout, needed = layout_of(vector, 0), (min(target.shape, default=1),)
    if layout.shape != needed:
        raise InvalidValueError(f"values has shape {layout.shape}, but the diagonal of out has shape {needed}")
    check_storable(read_dtype(layout.dtype, "the dtype of values"), target.dtype)
    return run_map("i->i", "identity", [vector], out, stream, options, Relayout(out=_diagonal_of))


def copy_diagonal_out(a: Any, *, out: Any = None, stream: Any = None, **options: Any) -> Any:
    """The vector of a[i, i, ...]."""
    return run_map("i->i", "identity", [as_operand(a, 0)], out, stream, options, Relayout(inputs=_diagonal_of))


class _Target:
    def __init__(self, out: Any, stream: Any, options: dict[str, Any]) -> None:
        layout = layout_of(checked_out(out), -1)
        self.shape, self.dtype = layout.shape, read_dtype(layout.dtype, "the dtype of out")
        self._out, self._stream, self._options = out, stream, parse_options(options)
        self._modes = tuple(range(len(self.shape)))

    def fitted(self, value: Any, name: str) -> Any:
        return dtypes.fitted(untracked(value), self.dtype, name)[()]

    def coefficient(self, value: Any, name: str) -> Any:
        """In a type that computes a sequence without loss, or wraps as the elements do."""
        if dtypes.is_inexact(self.dtype):
            return dtypes.fitted(untracked(value), dtypes.promote([self.dtype, FLOAT64]), name)[()]
        if not isinstance(value, Integral) and not _finite(value, name).is_integer():
            raise InvalidTypeError(f"{name} is {value}, which does not fit {self.dtype}")
        return np.uint64(int(value) % 2**64)

    def from_index(self, element: Callable[..., Any], *scalars: Any) -> Any:
        """`element` takes the row-major index, and then the scalars."""
        return self._run([self._modes], element, [Coordinate(*self.shape), *scalars])

    def from_coordinates(self, element: Callable[..., Any], *scalars: Any, reads_out: bool = False) -> Any:
        """`element` takes a tuple of coordinates, then the old element if it `reads_out`, and then the scalars."""
        rank = len(self.shape)
        terms = [(mode,) for mode in self._modes] + [self._modes] * reads_out
        operands = [*map(Coordinate, self.shape), *[self._out] * reads_out, *scalars]
        return self._run(terms, lambda *all_of: element(all_of[:rank], *all_of[rank:]), operands)

    def _run(self, terms: Sequence[tuple[int, ...]], element: Callable[..., Any], operands: Sequence[Any]) -> Any:
        return run_map(Subscripts(tuple(terms), self._modes), element, operands, self._out, self._stream, self._options)


def _all_equal(coordinates: Sequence[Any]) -> Any:
    return reduce(operator.and_, (coordinates[0] == other for other in coordinates[1:]), True)


def _diagonal_of(layout: Layout) -> Layout:
    return layout._replace(shape=(min(layout.shape, default=1),), strides=(sum(layout.strides),))


def _random(target: _Target, seed: Any, bits: Any, draw: Callable[..., Any], *scalars: Any) -> Any:
    """`draw` makes one real number from the scalars, and from up to two random words that it asks for by number."""
    if not dtypes.is_integer(seed) or int(seed) < 0:
        raise InvalidValueError(f"seed={reprlib.repr(seed)} is not an integer, 0 or more")
    _check_bits(bits)

    def element(index: Any, key: Any, *others: Any) -> Any:
        def part(first_word: int) -> Any:
            value = draw(
                lambda n: _split_mix(key, index.astype(UINT64) * _WORDS_PER_ELEMENT + (first_word + n)), *others
            )
            return value if bits is None else np.trunc(value * 2.0**bits) / 2.0**bits

        return part(0) + 1j * part(2) if target.dtype.kind == "c" else part(0)

    return target.from_index(element, np.random.SeedSequence(int(seed)).generate_state(1, np.uint64)[0], *scalars)


def _split_mix(key: Any, counter: Any) -> Any:
    """Word number `counter` of the SplitMix64 generator. No word depends on another, so any order gives the same."""
    word = key + counter * 0x9E3779B97F4A7C15
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9
    word = (word ^ word >> 27) * 0x94D049BB133111EB
    return word ^ word >> 31


def _fraction(word: Any) -> Any:
    """At least 0, and below 1."""
    return (word >> 11) * 2.0**-53


def _check_bits(bits: Any) -> None:
    if bits is not None and not (dtypes.is_integer(bits) and 0 <= int(bits) <= _MOST_BITS):
        raise InvalidValueError(f"bits={reprlib.repr(bits)} is not an integer from 0 to {_MOST_BITS}")


def _finite(value: Any, name: str) -> float:
    if not math.isfinite(number := float(dtypes.fitted(untracked(value), FLOAT64, name))):
        raise InvalidValueError(f"{name}={value!r} is not finite")
    return number


def _ends_within(low: float, high: float, dtype: DType) -> tuple[float, float]:
    """The least and the greatest number of `dtype` that are at least `low` and below `high`."""
    real = min(dtypes.real_part(dtype), FLOAT64, key=lambda one: one.itemsize)
    bottom, top, infinity = (dtypes.scalar_as(float(number), real) for number in (low, high, math.inf))
    least = float(bottom if float(bottom) >= low else np.nextafter(bottom, infinity))
    most = float(top if float(top) < high else np.nextafter(top, -infinity))
    if least > most:
        raise InvalidValueError(f"no {real} is at least low={low} and below high={high}")
    return least, most
