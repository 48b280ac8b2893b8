"""What a traced function is given in the place of an array. It means what a NumPy array does, or refuses."""

import gc
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from tensorops.api.block_tensor import BlockTensor
from tensorops.api.einsum import NumPyEinsum, einsum
from tensorops.api.map_form import Coordinate
from tensorops.api.mapping import Map
from tensorops.api.tracing import numpy_functions
from tensorops.api.tracing.arrays import Symbolic
from tensorops.api.tracing.calls import record_call, record_map
from tensorops.api.tracing.trace import ProgramTrace, UntraceableError
from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.runtime.recording import Invocation, Traceable
from tensorops.scalar.specialising import COMPARISONS
from tensorops.scalar.tracing import UFUNCS

_NUMBERS = (int, float, complex, np.generic)
_ELEMENTWISE = (np.where, np.clip, np.round, np.around, np.angle)
_WHAT_WORKS = "use einsum, arithmetic, NumPy's ufuncs, np.where, reductions, reshapes, transposes and slices"


class UnknownAttributeError(UntraceableError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works."""


class _Aliases:
    """The arrays that would share their memory in NumPy."""

    def __init__(self, first: "TracedArray", is_given: bool = False) -> None:
        self.members, self.is_given = weakref.WeakValueDictionary({id(first): first}), is_given

    def are_several(self) -> bool:
        if len(self.members) > 1:
            gc.collect()  # A view that only a cycle of garbage holds can never be read.
        return len(self.members) > 1


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments: arguments[0]._elementwise(function, *arguments)


def _operators(function: Callable[..., Any]) -> tuple[Callable[..., Any], ...]:
    """The plain form, the reflected one and the one in place."""
    plain = _operator(function)
    return plain, lambda y, x: y._elementwise(function, x, y), lambda x, y: x._updated(plain(x, y))


def _refusal(cause: str, remedy: str) -> Callable[..., Any]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UntraceableError(cause, remedy)

    return refuse


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: "TracedArray", *arguments: Any, **keywords: Any) -> "TracedArray":
        return self._new(getattr(numpy_functions, name)(self._trace, self._array, *arguments, **keywords))

    return method


class TracedArray(Traceable):
    """An update in place gives it another symbolic array, so that all its names see the change."""

    __slots__ = ("__weakref__", "_aliases", "_is_scalar", "_symbolic", "_trace")
    __array_priority__ = 1000

    def __init__(self, trace: ProgramTrace, array: Symbolic, is_scalar: bool = False, is_given: bool = False) -> None:
        """A scalar is immutable, as Python's and NumPy's are. An array that `is_given` must not be written."""
        self._trace, self._symbolic, self._is_scalar = trace, array, is_scalar
        self._aliases = _Aliases(self, True) if is_given else None

    @property
    def shape(self) -> tuple[int, ...]:
        return self._symbolic.shape

    @property
    def dtype(self) -> DType:
        return self._symbolic.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["TracedArray"]:
        return map(self.__getitem__, range(len(self)))

    # From arguments to symbolic arrays, and back

    @property
    def _array(self) -> Symbolic:
        if not self._trace.is_open:
            raise UntraceableError(
                "it uses a traced array after its function has returned", "return that array instead"
            )
        return self._symbolic

    def _read(self, value: Any) -> Any:
        """A symbolic array, or a number as it is."""
        if isinstance(value, TracedArray):
            if value._trace is not self._trace:
                raise UntraceableError("it uses an array from another traced function", "pass that array in")
            return value._array
        if value is None or isinstance(value, str | bytes):
            raise UntraceableError(f"it computes with {value!r}", "use only arrays and numbers")
        return value if isinstance(value, _NUMBERS) else self._trace.constant(value)

    def _as_array(self, value: Any) -> Symbolic:
        read = self._read(value)
        return read if isinstance(read, Symbolic) else self._trace.full((), read, dtypes.of_scalar(read))

    def _new(self, array: Symbolic) -> "TracedArray":
        return TracedArray(self._trace, array, is_scalar=not array.shape)

    def _view(self, array: Symbolic) -> "TracedArray":
        view = TracedArray(self._trace, array, self._is_scalar and not array.shape)
        if not self._is_scalar:
            view._aliases = self._aliases = self._aliases or _Aliases(self)
            self._aliases.members[id(view)] = view
        return view

    # Writing

    def _updated(self, result: "TracedArray") -> "TracedArray":
        return result if self._is_scalar else self._assigned(result._array, "same_kind")

    def _assigned(self, array: Symbolic, casting: str = "unsafe") -> "TracedArray":
        if self._is_scalar:
            raise InvalidTypeError("out must be an array, not a scalar")
        if self._aliases and self._aliases.is_given:
            raise UntraceableError("it writes to an argument", "compute a new array, as in x = x + y, and return that")
        if self._aliases and self._aliases.are_several():
            raise UntraceableError(
                "it writes to an array that shares its memory with a view", "write x = x + y for x += y"
            )
        fits = len(array.shape) <= self.ndim and all(
            n in (1, m) for n, m in zip(array.shape[::-1], self.shape[::-1], strict=False)
        )
        if not fits:
            raise InvalidValueError(
                f"a result of shape {array.shape} cannot be written to an array of shape {self.shape}"
            )
        if not dtypes.can_cast(array.dtype, self.dtype, casting):
            raise InvalidTypeError(f"a result of {array.dtype} cannot be written to an array of {self.dtype}")
        self._symbolic = self._trace.astype(array, self.dtype, self.shape)
        return self

    def _written_to(self, out: Any, result: "TracedArray", casting: str = "unsafe") -> "TracedArray":
        return result if out is None else traced_out(out)._assigned(result._array, casting)

    # The protocols of NumPy and of tensorops

    def _elementwise(self, function: Callable[..., Any], *arguments: Any) -> "TracedArray":
        return self._new(self._trace.elementwise(function, *map(self._read, arguments)))

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *arguments: Any, out: Sequence[Any] = (None,), **keywords: Any
    ) -> Any:
        name = ufunc.__name__
        if method != "__call__" or keywords:
            call = f"{name}.{method}" if method != "__call__" else f"{name} with {', '.join(keywords)}="
            raise UntraceableError(f"it calls np.{call}", "use .sum, .max, .min, .astype, np.where or einsum")
        if UFUNCS.get(name) in COMPARISONS and type(arguments[0]) is np.ndarray and not arguments[0].ndim:
            arguments = arguments[0][()], arguments[1]  # A NumPy scalar turns itself into an array to be compared.
        if ufunc is np.matmul:
            result = self._new(numpy_functions.matmul(self._trace, *map(self._as_array, arguments)))
        else:
            result = self._elementwise(ufunc, *arguments)
        return self._written_to(out[0], result, "same_kind")

    def __array_function__(self, function: Any, _types: Any, arguments: Any, keywords: Any) -> Any:
        name = function.__name__
        if function is np.einsum:
            return self._numpy_einsum(*arguments, **keywords)
        if function is np.clip and isinstance(arguments[0], TracedArray):
            return arguments[0].clip(*arguments[1:], **{key.removeprefix("a_"): x for key, x in keywords.items()})
        if function in _ELEMENTWISE and (function is not np.where or len(arguments) == 3):
            count = len(arguments)
            result = self._elementwise(
                lambda *x: function(*x[:count], **dict(zip(keywords, x[count:], strict=True))),
                *arguments,
                *keywords.values(),
            )
            return TracedArray(self._trace, result._array) if function is np.where else result
        if name in numpy_functions.PRODUCTS and function is getattr(np, name):
            operands = map(self._as_array, arguments[:2])
            return self._new(numpy_functions.PRODUCTS[name](self._trace, *operands, *arguments[2:], **keywords))
        if (
            name in _METHODS
            and function is getattr(np, name, None)
            and arguments
            and isinstance(arguments[0], TracedArray)
        ):
            member = getattr(arguments[0], _METHODS[name])
            return member(*arguments[1:], **keywords) if callable(member) else member
        raise UntraceableError(f"it calls {function.__module__}.{name}", _WHAT_WORKS)

    def _numpy_einsum(self, *arguments: Any, **keywords: Any) -> Any:
        """Unlike ours, NumPy's gives a view of one operand if it sums nothing."""
        result, operands = einsum(*arguments, **keywords), [x for x in arguments if isinstance(x, TracedArray)]
        is_view = len(arguments) <= 3 and len(operands) == 1 and keywords.get("out") is None and result.shape
        return operands[0]._view(result._array) if is_view and numpy_functions.sums_nothing(arguments) else result

    def _record(self, invocation: Invocation) -> Any:
        kind, (*operands, c), out = invocation.source, invocation.inputs, invocation.out
        if invocation.stream is not None:
            raise UntraceableError("a call in it names a stream", "give the stream to the whole program")
        target = None if out is None else self._read(traced_out(out))
        if kind is Map:
            are_scalars = [isinstance(x, TracedArray) and x._is_scalar for x in operands]
            operands = [x if isinstance(x, Coordinate) else self._read(x) for x in operands]
            array = record_map(self._trace, invocation.expression, operands, are_scalars, target, invocation.keywords)
            return self._written_to(out, TracedArray(self._trace, array))
        scalars, addend = [x if not isinstance(x, TracedArray) else self._read(x) for x in invocation.scalars], None
        if kind._scalar_names[1:] == ("beta",):
            if isinstance(scalars[1], Symbolic) or scalars[1] != 0:
                if c is None and out is None:
                    raise InvalidValueError("beta scales C, so pass c= or out=")
                addend = self._as_array(out if c is None else c)
            else:
                del scalars[1]
        operands = list(map(self._read, operands))
        array = record_call(
            self._trace, kind, invocation.expression, operands, scalars, addend, target, invocation.keywords
        )
        return self._written_to(out, TracedArray(self._trace, array, kind is NumPyEinsum and not array.shape))

    # Arithmetic

    __add__, __radd__, __iadd__ = _operators(operator.add)
    __sub__, __rsub__, __isub__ = _operators(operator.sub)
    __rmul__, __imul__ = _operators(operator.mul)[1:]
    __truediv__, __rtruediv__, __itruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__, __imod__ = _operators(operator.mod)
    __pow__, __rpow__, __ipow__ = _operators(operator.pow)
    __and__, __rand__, __iand__ = _operators(operator.and_)
    __or__, __ror__, __ior__ = _operators(operator.or_)
    __xor__, __rxor__, __ixor__ = _operators(operator.xor)
    __lshift__, __rlshift__, __ilshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _operators(operator.rshift)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __pos__, __neg__ = _operator(operator.pos), _operator(operator.neg)
    __abs__, __invert__ = _operator(operator.abs), _operator(operator.invert)

    def __mul__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, BlockTensor) else self._elementwise(operator.mul, self, other)

    def __matmul__(self, other: Any) -> "TracedArray":
        return self.__array_ufunc__(np.matmul, "__call__", self, other)

    def __rmatmul__(self, other: Any) -> "TracedArray":
        return self.__array_ufunc__(np.matmul, "__call__", other, self)

    def __imatmul__(self, other: Any) -> "TracedArray":
        return self._updated(self @ other)

    def dot(self, other: Any) -> "TracedArray":
        return self.__array_function__(np.dot, (), (self, other), {})

    def clip(self, min: Any = None, max: Any = None) -> "TracedArray":
        above = self.copy() if min is None else self._elementwise(np.maximum, self, min)
        return above if max is None else self._elementwise(np.minimum, above, max)

    def conj(self) -> "TracedArray":
        return self._elementwise(lambda x: x.conj(), self) if self.dtype.kind == "c" else self

    conjugate = conj

    @property
    def real(self) -> "TracedArray":
        return self._view(self._trace.elementwise(lambda x: x.real, self._array)) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> "TracedArray":
        return self._view(self._trace.elementwise(lambda x: x.imag, self._array))

    def astype(self, dtype: Any, *, copy: bool = True) -> "TracedArray":
        dtype = dtypes.native(dtypes.parse_dtype(dtype))
        if dtype == self.dtype and not copy:
            return self
        return TracedArray(self._trace, self._trace.astype(self._array, dtype), self._is_scalar)

    def copy(self, order: str = "C") -> "TracedArray":
        return self.astype(self.dtype)

    def __copy__(self) -> "TracedArray":
        return self if self._is_scalar else self.copy()

    def __deepcopy__(self, memo: object) -> "TracedArray":
        return self.copy()

    def _filled(self, number: Any, dtype: Any = None) -> "TracedArray":
        dtype = self.dtype if dtype is None else dtypes.native(dtypes.parse_dtype(dtype))
        if isinstance(read := self._read(number), Symbolic):
            return TracedArray(self._trace, self._trace.astype(read, dtype, self.shape))
        return TracedArray(self._trace, self._trace.full(self.shape, np.array(read).astype(dtype)[()], dtype))

    def _zeros(self, dtype: Any = None) -> "TracedArray":
        return self._filled(0, dtype)

    def _ones(self, dtype: Any = None) -> "TracedArray":
        return self._filled(1, dtype)

    sum, prod, mean = _reduction("total"), _reduction("product"), _reduction("mean")
    max, min, any, all = _reduction("largest"), _reduction("smallest"), _reduction("any_of"), _reduction("all_of")

    # Views

    def __getitem__(self, index: Any) -> "TracedArray":
        array, is_element = numpy_functions.indexed(self._trace, self._array, index)
        return self._new(array) if is_element else self._view(array)

    def transpose(self, *positions: Any, axes: Any = None) -> "TracedArray":
        return self._view(
            numpy_functions.transposed(self._array, positions[0] if len(positions) == 1 else positions or axes)
        )

    @property
    def T(self) -> "TracedArray":  # noqa: N802
        return self.transpose()

    @property
    def mT(self) -> "TracedArray":  # noqa: N802
        return self.swapaxes(-1, -2)

    def swapaxes(self, axis1: int, axis2: int) -> "TracedArray":
        return (
            self._moved((axis1, axis2), (axis2, axis1))
            if (axis1 - axis2) % (self.ndim or 1)
            else self._moved(axis1, axis2)
        )

    def _moved(self, source: Any, destination: Any) -> "TracedArray":
        return self._view(numpy_functions.moved(self._array, source, destination))

    def reshape(self, *extents: Any, shape: Any = None, order: str = "C") -> "TracedArray":
        if order != "C":
            raise UntraceableError(f"it reshapes in order {order!r}", "transpose before and after")
        wanted = shape if not extents else extents[0] if len(extents) == 1 else extents
        return self._with_shape_of(lambda like: like.reshape(wanted))

    def ravel(self) -> "TracedArray":
        return self.reshape(-1)

    def flatten(self) -> "TracedArray":
        return self.ravel().copy()

    def squeeze(self, axis: Any = None) -> "TracedArray":
        return self._with_shape_of(lambda like: like.squeeze(axis))

    def _expanded(self, axis: Any) -> "TracedArray":
        return self._with_shape_of(lambda like: np.expand_dims(like, axis))

    def _with_shape_of(self, reshape: Callable[[np.ndarray], np.ndarray]) -> "TracedArray":
        """NumPy works out the shape, on an array that takes no memory."""
        return self._view(self._trace.reshaped(self._array, reshape(np.broadcast_to(False, self.shape)).shape))

    # What a program cannot do

    __bool__ = _refusal(
        "it branches on a value that is known only when it runs",
        "choose with np.where, or branch outside the function and pass an integer or a string",
    )
    __float__ = __int__ = __complex__ = __index__ = __round__ = __hash__ = item = tolist = _refusal(
        "it needs a value as a Python number",
        "write np.sqrt(x) for math.sqrt(x), and return the array to read its value outside the function",
    )
    __array__ = __dlpack__ = _refusal(
        "it hands an array to code that needs its elements, or to a stateful operation", _WHAT_WORKS
    )
    __setitem__ = _refusal("it assigns to a part of an array", "build the whole array with np.where or a sum")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise UntraceableError(f"it calls PyTorch's {getattr(function, '__name__', function)}", _WHAT_WORKS)

    def __getattr__(self, name: str) -> NoReturn:
        raise UnknownAttributeError(f"it uses .{name} of an array", _WHAT_WORKS)


def traced_out(out: Any) -> TracedArray:
    if not isinstance(out, TracedArray):
        raise UntraceableError(
            "it writes to an array that is not traced", "start a sum from 0, or from np.zeros_like(x)"
        )
    return out


_REDUCTIONS = ["sum", "prod", "mean", "max", "min", "any", "all"]
_VIEWS = ["transpose", "swapaxes", "reshape", "ravel", "squeeze", "real", "imag"]
_METHODS = {
    **{name: name for name in [*_REDUCTIONS, *_VIEWS, "astype", "copy", "shape", "ndim", "size"]},
    "amax": "max",
    "amin": "min",
    "moveaxis": "_moved",
    "expand_dims": "_expanded",
    "zeros_like": "_zeros",
    "ones_like": "_ones",
    "full_like": "_filled",
}
"""NumPy's functions that are a member of their first argument."""
