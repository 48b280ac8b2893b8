"""Functions of elements as JAX's operations. A pair is a tuple of two arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.scalar.function import Action, Conversion, Function, Literal
from tensorops.scalar.operators import BinaryOperator as Binary
from tensorops.scalar.operators import Operator, Structural, UnnamedBinary, UnnamedUnary
from tensorops.scalar.operators import UnaryOperator as Unary


def converted(x: Any, dtype: DType) -> Any:
    """Round to `dtype`, and hold the result in the type of its arithmetic."""
    if isinstance(x, tuple):
        return tuple([converted(part, dtype[n]) for n, part in enumerate(x)])
    x = x.real if x.dtype.kind == "c" and dtype.kind not in "cb" else x
    return x.astype(jax.dtypes.canonicalize_dtype(dtype)).astype(_held(dtype))


def _held(dtype: DType) -> DType:
    return jax.dtypes.canonicalize_dtype(dtypes.arithmetic(dtype))


def rounded(x: Any) -> Any:
    """The same value, which XLA may not fuse into a multiply-add."""
    if isinstance(x, tuple) or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return jax.lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)


def applied(action: Action, *arguments: Any, rounds: bool = False) -> Any:
    """With `rounds`, every step is `rounded`, so the result is the same wherever XLA computes it."""
    if isinstance(action, Function):
        return _evaluated(action, arguments, rounds)
    result = (_FORMS.get(action) or getattr(jnp, action.numpy.__name__))(*arguments)
    return rounded(result) if rounds else result


def _evaluated(function: Function, arguments: Sequence[Any], rounds: bool) -> Any:
    values = list(arguments)
    for action, places, dtype in function.steps:
        if isinstance(action, Literal):
            values.append(jnp.asarray(action.array))
        elif isinstance(action, Conversion):
            values.append(converted(values[places[0]], dtype))
        else:
            value = applied(action, *[values[place] for place in places], rounds=rounds)
            values.append(value if dtype.names else value.astype(_held(dtype)))
    return values[function.result]


def _zero_on_zero(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """An integer that is divided by zero gives zero."""
    return lambda x, y: divide(x, y) if x.dtype.kind == "f" else jnp.where(y == 0, 0, divide(x, y))


def _rounding(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: function(x) if x.dtype.kind in "fc" else x


def _power(x: Any, y: Any) -> Any:
    """JAX's own power of integers reads only the six lowest bits of the exponent."""
    if x.dtype.kind not in "iu":
        return jnp.power(x, y)
    result, square = jnp.ones_like(x), x
    for bit in range(8 * x.dtype.itemsize):
        result, square = jnp.where((y >> bit) & 1, result * square, result), square * square
    return jnp.where((y < 0) & (abs(x) != 1), 0, result)


def _winner(is_better: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """NaN beats any number, and a tie goes to the lower index."""

    def beats(one: Any, other: Any) -> Any:
        return ~jnp.isnan(other) & (jnp.isnan(one) | is_better(one, other))

    return lambda x, y: _where(beats(x[0], y[0]) | (~beats(y[0], x[0]) & (x[1] < y[1])), x, y)


def _where(condition: Any, x: Any, y: Any) -> Any:
    return jax.tree.map(lambda one, other: jnp.where(condition, one, other), x, y)


def _tropical_product(end: str) -> Callable[[Any, Any], Any]:
    """A sum of integers that saturates, and in which this end of their range is an infinity unless it is zero."""

    def add(x: Any, y: Any) -> Any:
        limits = np.iinfo(x.dtype)
        lowest, highest, infinity = (x.dtype.type(n) for n in (limits.min, limits.max, getattr(limits, end)))
        total = x + jnp.clip(y, lowest - jnp.minimum(x, 0), highest - jnp.maximum(x, 0))
        return jnp.where((x == infinity) | (y == infinity), infinity, total) if infinity else total

    return add


_FORMS: dict[Operator, Callable[..., Any]] = {
    Unary.IDENTITY: lambda x: x,
    Unary.RELU: lambda x: jnp.maximum(x, x.dtype.type(0)),
    Unary.NEG: jnp.negative,
    Unary.SIGMOID: jax.nn.sigmoid,
    Unary.SWISH: jax.nn.silu,
    Unary.MISH: jax.nn.mish,
    Unary.SOFT_PLUS: jax.nn.softplus,
    Unary.SOFT_SIGN: jax.nn.soft_sign,
    Unary.ERF: jax.lax.erf,
    Unary.ERFC: jax.lax.erfc,
    Unary.ROUND: _rounding(jnp.rint),
    Unary.CEIL: _rounding(jnp.ceil),
    Unary.FLOOR: _rounding(jnp.floor),
    Unary.TRUNC: _rounding(jnp.trunc),
    UnnamedUnary.BITWISE_COUNT: lambda x: jnp.bitwise_count(x.astype(np.uint8) if x.dtype == bool else x),
    Binary.POW: _power,
    Binary.MOD: _zero_on_zero(jnp.remainder),
    Binary.SAFE_DIV: lambda x, y: jnp.where(y == 0, 0, x / y),
    UnnamedBinary.FMOD: _zero_on_zero(jnp.fmod),
    UnnamedBinary.FLOOR_DIVIDE: lambda x, y: jnp.where(y == 0, x / y if x.dtype.kind == "f" else 0, x // y),
    UnnamedBinary.ARGMAX: _winner(jnp.greater),
    UnnamedBinary.ARGMIN: _winner(jnp.less),
    UnnamedBinary.MAX_PLUS_PRODUCT: _tropical_product("min"),
    UnnamedBinary.MIN_PLUS_PRODUCT: _tropical_product("max"),
    Structural.WHERE: _where,
    Structural.PAIR: lambda x, y: tuple(jnp.broadcast_arrays(x, y)),
    Structural.FIRST: lambda x: x[0],
    Structural.SECOND: lambda x: x[1],
}
"""Any other operator has the name of its NumPy form in `jax.numpy`."""
