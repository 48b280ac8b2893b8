"""Writing constants, patterns and random numbers into any view. Each function returns `out`.

The diagonal is where all coordinates are equal, so it is as long as the shortest axis.
"""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from numbers import Integral
from typing import Any, Unpack

import numpy as np

from tensorops.api.map_form import Coordinate, Relayout
from tensorops.api.mapping import run_map
from tensorops.api.signatures import AnyArray, Array, Operand, Out, Result, Scalar, SharedOptions, Stream
from tensorops.api.spec_builder import read_dtype
from tensorops.base import dtypes
from tensorops.base.dtypes import BOOL, FLOAT64, UINT64, DType, check_storable
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import Layout
from tensorops.base.options import parse_options
from tensorops.ir.notation import Subscripts
from tensorops.runtime.arrays import as_tiled_operand, checked_out, layout_of, untracked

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


def constant(out: Out, value: Scalar, *, stream: Stream = None, **options: Unpack[SharedOptions]) -> Out:
    """Set `out[i, j, ...] = value`.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    value
        The value of every element.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> to.fill.constant(np.zeros(3, int), 7).tolist()
    [7, 7, 7]
    """
    target = _Destination(out, stream, options)
    return target.from_index(lambda _, x: x, target.fitted(value, "value"))


def sequential(
    out: Out, start: Scalar = 0, step: Scalar = 1, *, stream: Stream = None, **options: Unpack[SharedOptions]
) -> Out:
    """Set each element to `start + step * n`, where `n` counts the elements in row-major order.

    An integer sequence wraps at the end of its type's range.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    start
        The first element.
    step
        The difference between an element and the one before it.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> to.fill.sequential(np.zeros((2, 2), int), start=1, step=2).tolist()
    [[1, 3], [5, 7]]
    """
    target = _Destination(out, stream, options)
    first, stride = target.coefficient(start, "start"), target.coefficient(step, "step")
    return target.from_index(lambda n, x, dx: x + dx * n.astype(dtypes.real_part(first.dtype)), first, stride)


def linear(
    out: Out, steps: Iterable[Scalar], start: Scalar = 0, *, stream: Stream = None, **options: Unpack[SharedOptions]
) -> Out:
    """Set `out[i, j, ...] = start + steps[0] * i + steps[1] * j + ...`.

    An integer sequence wraps at the end of its type's range.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    steps
        One step for each axis.
    start
        The first element.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    ValueError
        If `steps` does not give one step for each axis.
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> to.fill.linear(np.zeros((2, 2), int), steps=(10, 1)).tolist()
    [[0, 1], [10, 11]]
    """
    target = _Destination(out, stream, options)
    first, rank = target.coefficient(start, "start"), len(target.shape)
    if not isinstance(steps, Iterable) or len(steps := list(steps)) != rank:
        given = reprlib.repr(steps)
        raise InvalidValueError(f"steps={given} does not give one step for each axis of shape {target.shape}")

    def element(coordinates: Sequence[Any], x: Any, *slopes: Any) -> Any:
        real = dtypes.real_part(first.dtype)
        return sum((slope * at.astype(real) for slope, at in zip(slopes, coordinates, strict=True)), x)

    return target.from_coordinates(element, first, *(target.coefficient(step, "a step") for step in steps))


def uniform(
    out: Out,
    low: Scalar = 0,
    high: Scalar = 1,
    *,
    seed: int,
    bits: int | None = None,
    stream: Stream = None,
    **options: Unpack[SharedOptions],
) -> Out:
    """Set each element to a uniformly distributed random number, with `low <= x < high`.

    An element depends only on `seed`, the dtype and its row-major position. Strides do not matter, and the CPU and the
    GPU agree to rounding. The parts of a complex number are drawn independently.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    low
        The lower bound, which is included.
    high
        The upper bound, which is excluded. It is an integer if `out` holds integers.
    seed
        An integer, 0 or more.
    bits
        Truncate each number toward zero to this many fractional bits, from 0 to 64. With few bits, sums of products are
        exact, so a test can compare bits.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    ValueError
        If a bound is not finite, no number of the dtype lies in the range, or `seed` or `bits` is wrong.
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> x = to.fill.uniform(np.empty(100), 2, 3, seed=0)
    >>> bool(2 <= x.min() < x.max() < 3)
    True
    """
    target = _Destination(out, stream, options)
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
    out: Out,
    mean: Scalar = 0,
    stddev: Scalar = 1,
    *,
    seed: int,
    bits: int | None = None,
    stream: Stream = None,
    **options: Unpack[SharedOptions],
) -> Out:
    """Set each element to `mean + stddev * z`, where `z` is a standard normal random number.

    An element depends only on `seed`, the dtype and its row-major position. Strides do not matter, and the CPU and the
    GPU agree to rounding. The parts of a complex number are drawn independently. For integers, the numbers are rounded
    and clamped to the type's range.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    mean
        The mean.
    stddev
        The standard deviation.
    seed
        An integer, 0 or more.
    bits
        Truncate each number toward zero to this many fractional bits, from 0 to 64. With few bits, sums of products are
        exact, so a test can compare bits.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    ValueError
        If `mean` or `stddev` is not finite, `stddev` is negative, or `seed` or `bits` is wrong.

    Examples
    --------
    >>> x = to.fill.gaussian(np.empty(10_000), mean=5, stddev=2, seed=0)
    >>> round(x.mean()), round(x.std())
    (5, 2)
    """
    target = _Destination(out, stream, options)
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


def identity(out: Out, *, stream: Stream = None, **options: Unpack[SharedOptions]) -> Out:
    """Set `out` to 1 on the diagonal and to 0 off it.

    The diagonal is where all coordinates are equal, so it is as long as the shortest axis.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    TypeError
        If `out` is not an array.

    Examples
    --------
    >>> to.fill.identity(np.empty((2, 3), int)).tolist()
    [[1, 0, 0], [0, 1, 0]]
    """
    return diagonal(out, 1, stream=stream, **options)


def diagonal(
    out: Out, value: Scalar, other: Scalar = 0, *, stream: Stream = None, **options: Unpack[SharedOptions]
) -> Out:
    """Set `out` to `value` on the diagonal and to `other` off it.

    The diagonal is where all coordinates are equal, so it is as long as the shortest axis.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    value
        The value on the diagonal.
    other
        The value everywhere else.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> to.fill.diagonal(np.zeros((2, 2), int), 5, other=1).tolist()
    [[5, 1], [1, 5]]
    """
    target = _Destination(out, stream, options)
    values = target.fitted(value, "value"), target.fitted(other, "other")
    return target.from_coordinates(lambda at, on, off: np.where(_all_equal(at), on, off), *values)


def diagonal_only(out: Out, value: Scalar, *, stream: Stream = None, **options: Unpack[SharedOptions]) -> Out:
    """Set `out[i, i, ...] = value`, and leave the other elements as they are.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    value
        The value on the diagonal.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> to.fill.diagonal_only(np.ones((2, 2), int), 5).tolist()
    [[5, 1], [1, 5]]
    """
    target = _Destination(out, stream, options)
    operands = Coordinate(min(target.shape, default=1)), target.fitted(value, "value")
    return run_map("i->i", lambda _, x: x, operands, out, stream, options, Relayout(out=_diagonal_of))


def off_diagonal_only(out: Out, value: Scalar, *, stream: Stream = None, **options: Unpack[SharedOptions]) -> Out:
    """Set `out` to `value` off the diagonal, and leave the diagonal as it is.

    The diagonal is where all coordinates are equal, so it is as long as the shortest axis.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    value
        The value off the diagonal.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> to.fill.off_diagonal_only(np.ones((2, 2), int), 5).tolist()
    [[1, 5], [5, 1]]
    """
    target = _Destination(out, stream, options)
    new = target.fitted(value, "value")
    return target.from_coordinates(lambda at, old, x: np.where(_all_equal(at), old, x), new, reads_out=True)


def copy_diagonal_in(
    out: Out, values: Operand[AnyArray], *, stream: Stream = None, **options: Unpack[SharedOptions]
) -> Out:
    """Set `out[i, i, ...] = values[i]`, and leave the other elements as they are.

    Parameters
    ----------
    out
        The array to write, which may be any writable view.
    values
        A vector as long as the shortest axis of `out`.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`.

    Raises
    ------
    ValueError
        If `values` has another shape than the diagonal.
    TypeError
        If a value does not fit `out`, as a complex one for real elements or a fraction for integers.

    Examples
    --------
    >>> to.fill.copy_diagonal_in(np.zeros((2, 2), int), [3, 4]).tolist()
    [[3, 0], [0, 4]]
    """
    target, vector = _Destination(out, stream, options), as_tiled_operand(values, 0)
    layout, needed = layout_of(vector, 0), (min(target.shape, default=1),)
    if layout.shape != needed:
        raise InvalidValueError(f"values has shape {layout.shape}, but the diagonal of out has shape {needed}")
    check_storable(read_dtype(layout.dtype, "the dtype of values"), target.dtype)
    return run_map("i->i", "identity", [vector], out, stream, options, Relayout(out=_diagonal_of))


def copy_diagonal_out(
    a: Operand[Array], *, out: Result | None = None, stream: Stream = None, **options: Unpack[SharedOptions]
) -> Result:
    """Compute `result[i] = a[i, i, ...]`, a vector as long as the shortest axis of `a`.

    Parameters
    ----------
    a
        The array to read.
    out
        The array to write, which may overlap an input. By default a new one is made.
    stream
        The CUDA stream to run on, or its raw handle. The default is the current stream of the arrays' library.
    **options
        The options `autotune`, `tune_seconds`, `workspace`, `engine`, `algorithm`, `jit`, `precision`, `deterministic`,
        `blocking` and `device`, which `set_defaults` describes.

    Returns
    -------
    array
        `out`, or else a new array of the operands' library.

    Raises
    ------
    ValueError
        If `out` has another shape than the diagonal.

    Examples
    --------
    >>> to.fill.copy_diagonal_out(np.array([[1, 2], [3, 4]])).tolist()
    [1, 4]
    """
    return run_map("i->i", "identity", [as_tiled_operand(a, 0)], out, stream, options, Relayout(inputs=_diagonal_of))


class _Destination:
    def __init__(self, out: Any, stream: Any, options: Mapping[str, Any]) -> None:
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


def _random(target: _Destination, seed: Any, bits: Any, draw: Callable[..., Any], *scalars: Any) -> Any:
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
