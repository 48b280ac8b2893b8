"""The operator table. Each row holds all that the engines know about one operator."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from tensorops.base import dtypes
from tensorops.base.choices import NamedChoice
from tensorops.base.dtypes import BOOL, BYTE, FLOAT16, FLOAT64, INT8, DType, Number, real_part
from tensorops.base.errors import InvalidTypeError
from tensorops.scalar import numpy_forms as forms

# The dtype kinds on which an operator is defined.
_ANY, _NUMBERS, _REALS, _REAL_NUMBERS, _INEXACT, _FLOATS = "biufc", "iufc", "biuf", "iuf", "fc", "f"
_EXACT, _INTEGERS, _PAIRS = "biu", "iu", "V"


class TypeSignature(NamedTuple):
    """The types to which an operator's arguments are converted, and that of its result."""

    arguments: tuple[DType, ...]
    result: DType


class Typing(NamedTuple):
    """An operator's rules for promoting its arguments and for the dtype of its result."""

    lift: DType | None = FLOAT16
    """Integers and bools on which the operator is not defined are promoted with this, as in NumPy."""
    result: Callable[[DType], DType] = lambda dtype: dtype


_USUAL, _NO_LIFT, _BOOL_AS_INT8, _TRUE_DIVISION = Typing(), Typing(None), Typing(INT8), Typing(FLOAT64)
_TO_REAL, _TO_BOOL, _TO_BYTE = Typing(result=real_part), Typing(result=lambda _: BOOL), Typing(None, lambda _: BYTE)


class Operator(NamedChoice):
    """The base of the operator enums. A member holds its NumPy code, its CUDA code and its typing rules."""

    numpy: Callable[..., object]
    """Takes the arguments and then `out`. A unary operator's `out` never aliases its argument."""
    cuda: str
    """A C++ expression in x (and y), over the overloads in the kernels' headers."""
    kinds: str
    typing: Typing

    def __new__(cls, name: str, numpy: Any, cuda: str, kinds: str, typing: Typing = _USUAL) -> Self:
        member = str.__new__(cls, name)
        member._value_, member.numpy, member.cuda, member.kinds, member.typing = name, numpy, cuda, kinds, typing
        return member

    def signature(self, arguments: Sequence[DType]) -> TypeSignature:
        common = dtypes.promote(arguments)
        if dtypes.kind(common) not in self.kinds and not dtypes.is_inexact(common) and self.typing.lift:
            common = dtypes.promote([*arguments, self.typing.lift])
        return TypeSignature((common,) * len(arguments), self.typing.result(common))

    def checked_signature(self, arguments: Sequence[DType]) -> TypeSignature:
        signature = self.signature(arguments)
        if dtypes.kind(signature.arguments[-1]) not in self.kinds:
            raise InvalidTypeError(f"operator {self.value!r} is not defined for {dtypes.promote(arguments)}")
        return signature


class Binary(Operator):
    """The base of the operators that take two arguments, and so may also reduce."""

    @property
    def identity(self) -> Number | None:
        """The result of reducing nothing, where there is one."""
        return getattr(self.numpy, "identity", None)

    @property
    def neutral(self) -> Number | None:
        """What a reduction may start from. For integers, an infinity stands for the end of their range."""
        ends: dict[str, Number] = {
            "max": -math.inf,
            "min": math.inf,
            "argmax": (-math.inf, math.inf),
            "argmin": (math.inf, math.inf),
        }
        return ends.get(self, self.identity)


class UnaryOperator(Operator):
    """The named functions of one element, for `op_a`, `op_b` and `op_c`.

    A member's value works too, as a string in any letter case.

    Examples
    --------
    >>> to.permute("i->i", [-1, 2], op_a=to.UnaryOperator.RELU).tolist()
    [0, 2]
    """

    IDENTITY = "identity", forms.copy, "x", _ANY
    SQRT = "sqrt", np.sqrt, "sqrt(x)", _INEXACT
    RELU = "relu", forms.relu, "maximum(x, T(0))", _REALS
    CONJ = "conj", forms.conj, "conjugate(x)", _ANY
    RCP = "rcp", np.reciprocal, "reciprocal(x)", _INEXACT
    SIGMOID = "sigmoid", forms.sigmoid, "1 / (1 + exp(-x))", _FLOATS
    TANH = "tanh", np.tanh, "tanh(x)", _INEXACT
    EXP = "exp", np.exp, "exp(x)", _INEXACT
    LOG = "log", np.log, "log(x)", _INEXACT
    ABS = "abs", np.absolute, "magnitude(x)", _ANY, _TO_REAL
    NEG = "neg", forms.neg, "negate(x)", _NUMBERS, _NO_LIFT
    SIN = "sin", np.sin, "sin(x)", _INEXACT
    COS = "cos", np.cos, "cos(x)", _INEXACT
    TAN = "tan", np.tan, "tan(x)", _INEXACT
    SINH = "sinh", np.sinh, "sinh(x)", _INEXACT
    COSH = "cosh", np.cosh, "cosh(x)", _INEXACT
    ASIN = "asin", np.arcsin, "asin(x)", _INEXACT
    ACOS = "acos", np.arccos, "acos(x)", _INEXACT
    ATAN = "atan", np.arctan, "atan(x)", _INEXACT
    ASINH = "asinh", np.arcsinh, "asinh(x)", _INEXACT
    ACOSH = "acosh", np.arccosh, "acosh(x)", _INEXACT
    ATANH = "atanh", np.arctanh, "atanh(x)", _INEXACT
    CEIL = "ceil", np.ceil, "round_up(x)", _REALS
    FLOOR = "floor", np.floor, "round_down(x)", _REALS
    MISH = "mish", forms.mish, "x * tanh(soft_plus(x))", _FLOATS
    SWISH = "swish", forms.swish, "x / (1 + exp(-x))", _FLOATS
    SOFT_PLUS = "soft_plus", forms.soft_plus, "soft_plus(x)", _FLOATS
    SOFT_SIGN = "soft_sign", forms.soft_sign, "x / (magnitude(x) + 1)", _FLOATS
    LOG10 = "log10", np.log10, "log10(x)", _INEXACT
    CBRT = "cbrt", np.cbrt, "cbrt(x)", _FLOATS
    SIGN = "sign", np.sign, "sign_of(x)", _NUMBERS, _NO_LIFT
    ROUND = "round", forms.nearest, "round_to_even(x)", _ANY
    TRUNC = "trunc", np.trunc, "round_to_zero(x)", _REALS
    SQUARE = "square", np.square, "multiply(x, x)", _NUMBERS, _BOOL_AS_INT8
    ERF = "erf", forms.erf, "erf(x)", _FLOATS
    ERFC = "erfc", forms.erfc, "erfc(x)", _FLOATS
    ISFINITE = "isfinite", np.isfinite, "!has_nan(x) && !has_infinity(x)", _ANY, _TO_BOOL
    NOT = "not", np.logical_not, "equals(x, 0)", _ANY, _TO_BOOL


class BinaryOperator(Binary):
    """The named functions of two elements, for `op_ac`, `op_ab` and `op_abc`.

    A member's value works too, as a string in any letter case. Those whose result does not depend on the order of the
    terms are also reductions.

    Examples
    --------
    >>> to.elementwise_binary("i,i->i", [1, 5], [3, 2], op_ac=to.BinaryOperator.MAX).tolist()
    [3, 5]
    """

    ADD = "add", np.add, "add(x, y)", _ANY
    MUL = "mul", np.multiply, "multiply(x, y)", _ANY
    MAX = "max", np.maximum, "maximum(x, y)", _ANY
    MIN = "min", np.minimum, "minimum(x, y)", _ANY
    SUB = "sub", np.subtract, "subtract(x, y)", _NUMBERS, _NO_LIFT
    DIV = "div", np.divide, "divide(x, y)", _INEXACT, _TRUE_DIVISION
    MOD = "mod", np.remainder, "floored_remainder(x, y)", _REAL_NUMBERS, _BOOL_AS_INT8
    POW = "pow", forms.power, "raised(x, y)", _NUMBERS, _BOOL_AS_INT8
    SAFE_DIV = "safe_div", forms.safe_div, "equals(y, 0) ? T(0) : divide(x, y)", _INEXACT, _TRUE_DIVISION
    LOGADDEXP = "logaddexp", np.logaddexp, "log_add_exp(x, y)", _FLOATS
    EQ = "eq", np.equal, "is_equal(x, y)", _ANY, _TO_BOOL
    NE = "ne", np.not_equal, "!is_equal(x, y)", _ANY, _TO_BOOL
    LT = "lt", np.less, "is_less(x, y)", _ANY, _TO_BOOL
    LE = "le", np.less_equal, "is_at_most(x, y)", _ANY, _TO_BOOL
    GT = "gt", np.greater, "is_less(y, x)", _ANY, _TO_BOOL
    GE = "ge", np.greater_equal, "is_at_most(y, x)", _ANY, _TO_BOOL
    AND = "and", np.logical_and, "!equals(x, 0) && !equals(y, 0)", _ANY, _TO_BOOL
    OR = "or", np.logical_or, "!equals(x, 0) || !equals(y, 0)", _ANY, _TO_BOOL
    XOR = "xor", np.logical_xor, "equals(x, 0) != equals(y, 0)", _ANY, _TO_BOOL


class UnnamedUnary(Operator):
    """Unary operators that users reach only through traced functions."""

    EXP2 = "exp2", np.exp2, "exp2(x)", _FLOATS
    EXPM1 = "expm1", np.expm1, "expm1(x)", _FLOATS
    LOG2 = "log2", np.log2, "log2(x)", _FLOATS
    LOG1P = "log1p", np.log1p, "log1p(x)", _FLOATS
    FABS = "fabs", np.fabs, "fabs(x)", _FLOATS
    RINT = "rint", np.rint, "round_to_even(x)", _INEXACT
    RECIPROCAL = "reciprocal", np.reciprocal, "reciprocal(x)", _INEXACT, _NO_LIFT
    REAL = "real", forms.real, "real_of(x)", _ANY, _TO_REAL
    IMAG = "imag", forms.imag, "imaginary_of(x)", _ANY, _TO_REAL
    ISNAN = "isnan", np.isnan, "has_nan(x)", _ANY, _TO_BOOL
    ISINF = "isinf", np.isinf, "has_infinity(x)", _ANY, _TO_BOOL
    SIGNBIT = "signbit", np.signbit, "copysign(T(1), x) < 0", _FLOATS, _TO_BOOL
    INVERT = "invert", np.invert, "T(same<T, bool> ? !x : ~x)", _EXACT
    BITWISE_COUNT = "bitwise_count", np.bitwise_count, "bits_set(x)", _EXACT, _TO_BYTE


class UnnamedBinary(Binary):
    """Binary operators that users reach only through traced functions, reductions and semirings."""

    ATAN2 = "atan2", np.arctan2, "atan2(x, y)", _FLOATS
    HYPOT = "hypot", np.hypot, "hypot(x, y)", _FLOATS
    COPYSIGN = "copysign", np.copysign, "copysign(x, y)", _FLOATS
    FMAX = "fmax", np.fmax, "has_nan(y) || is_at_most(y, x) ? x : y", _ANY
    FMIN = "fmin", np.fmin, "has_nan(y) || is_at_most(x, y) ? x : y", _ANY
    FMOD = "fmod", np.fmod, "truncated_remainder(x, y)", _REAL_NUMBERS, _BOOL_AS_INT8
    FLOOR_DIVIDE = "floor_divide", np.floor_divide, "floored_quotient(x, y)", _REAL_NUMBERS, _BOOL_AS_INT8
    BITWISE_AND = "bitwise_and", np.bitwise_and, "T(x & y)", _EXACT
    BITWISE_OR = "bitwise_or", np.bitwise_or, "T(x | y)", _EXACT
    BITWISE_XOR = "bitwise_xor", np.bitwise_xor, "T(x ^ y)", _EXACT
    LEFT_SHIFT = "left_shift", np.left_shift, "shifted_left(x, y)", _INTEGERS, _BOOL_AS_INT8
    RIGHT_SHIFT = "right_shift", np.right_shift, "shifted_right(x, y)", _INTEGERS, _BOOL_AS_INT8
    ARGMAX = "argmax", forms.argmax, "winner<true>(x, y)", _PAIRS
    ARGMIN = "argmin", forms.argmin, "winner<false>(x, y)", _PAIRS
    MAX_PLUS_PRODUCT = "max_plus_product", forms.max_plus_product, "tropical_product<true>(x, y)", _INTEGERS
    MIN_PLUS_PRODUCT = "min_plus_product", forms.min_plus_product, "tropical_product<false>(x, y)", _INTEGERS


class Structural(Operator):
    """Operators that select, pair or unpack values of differing types. In their C++, x is all the arguments."""

    WHERE = "where", forms.where, "chosen(x...)", _ANY + _PAIRS
    PAIR = "pair", forms.pair, "paired(x...)", _ANY
    FIRST = "first", forms.first, "first_of(x...)", _PAIRS
    SECOND = "second", forms.second, "second_of(x...)", _PAIRS

    def signature(self, arguments: Sequence[DType]) -> TypeSignature:
        if self is Structural.WHERE:
            common = dtypes.promote(arguments[1:])
            return TypeSignature((BOOL, common, common), common)
        if self is Structural.PAIR:
            return TypeSignature(tuple(arguments), dtypes.pair(*arguments))
        return TypeSignature(tuple(arguments), arguments[0][self.value])
