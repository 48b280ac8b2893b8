"""The calls that a recipe starts from: of a function, of a stateful operation, or of a program."""

import json
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tensorops.api.defaults import Settings
from tensorops.api.descriptions import CLASSES, keywords_from, rebuild
from tensorops.api.einsum import TorchEinsum
from tensorops.api.function_cache import new_operation
from tensorops.api.lifecycle import Operation
from tensorops.api.map_form import Coordinate
from tensorops.api.mapping import Map
from tensorops.api.numbers import numbers_promoted
from tensorops.api.plain_data import from_plain
from tensorops.api.tracing.arrays import Symbolic
from tensorops.api.tracing.calls import record_map_operation, record_operation
from tensorops.api.tracing.function import trace_function
from tensorops.api.tracing.tracer import TracedArray
from tensorops.base import dtypes
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.dtypes import DType
from tensorops.base.errors import ClosedError, InvalidValueError
from tensorops.base.layout import ANYWHERE, HOST, packed_layout, slowest_first
from tensorops.base.options import Autotune, Options, parse_options
from tensorops.base.spec import RawTensor, TensorSpec
from tensorops.compiler.constants import Constants
from tensorops.paths.exhaustive import MOST_OPERANDS
from tensorops.plans.program_spec import ProgramSpec, squeezed
from tensorops.runtime.activity import Activity
from tensorops.runtime.arrays import layout_of
from tensorops.runtime.recording import Invocation

FUNCTIONS = {**CLASSES, "einsum": TorchEinsum}
ARRAY, NUMBER, TRACED_NUMBER = "array", "number", "traced number"
"""A role says what stands in the place of an operand or a scalar. It is one of these, or a coordinate's shape.

A traced number comes as a 0-d array, but is promoted as a Python number is.
"""

FIXED_SHAPES = "fixed shapes"
"""It stands among the keywords in the text of a function's call."""

_PLAIN_OPTIONS = vars(Options(device=HOST))
_PROGRAMS_KEPT = 1024

Broadcast = Callable[[Any, Any], Any]
"""Gives the extent to which two extents broadcast. A framework can do that without fixing the values of symbols."""


class ArrayType(NamedTuple):
    shape: tuple[Any, ...]
    """An extent may be a framework's symbol."""
    dtype: DType

    @property
    def is_concrete(self) -> bool:
        return all(type(extent) is int for extent in self.shape)


class Source(ABC):
    """A call without its arrays and numbers. It keeps the programs that are derived from it."""

    constants: Constants | None = None
    has_fixed_shapes = False
    """Whether it was recorded by a compiler that would record it again for other shapes."""
    order_of_result: Sequence[int] | None = None
    """Its axes in memory, from the slowest to the fastest, if that may not be C order."""
    own_extents: Collection[int] = ()
    """The extents that it has whatever its arrays."""
    defaults: Settings = ()
    """Those of its last run, for compiled code. A backward pass may run outside their block, or on another thread."""

    def __init__(self, text: str, expression: str) -> None:
        self.text, self.expression, self.cache = text, expression, BoundedCache[Any](_PROGRAMS_KEPT)
        self.activity: Activity | None = None

    @abstractmethod
    def result_types(self, types: Sequence[ArrayType], numbers: Sequence[Any], broadcast: Broadcast) -> list[ArrayType]:
        """Check a call, and say what it returns."""

    @abstractmethod
    def spec(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> ProgramSpec:
        """The call as a program on the host, with no options. It takes the `numbers` that are not `fixed`."""

    @abstractmethod
    def options(self) -> Options: ...

    @abstractmethod
    def invocation(self, arrays: Sequence[Any], numbers: Sequence[Any], device: str) -> Invocation | None:
        """The call as the user made it, unless that cannot run these arrays."""

    @property
    def is_product(self) -> bool:
        """Whether it is an ordinary contraction of arrays, with numbers as its scalars."""
        return False

    def fixed(self, numbers: Sequence[Any]) -> Sequence[bool]:
        """For each number, whether its value is built into a program."""
        return [False] * len(numbers)

    def constants_of(self, spec: ProgramSpec) -> Constants | None:
        return self.constants


class Roles(NamedTuple):
    inputs: Sequence[Any]
    scalars: Sequence[Any]


class _CallSource(Source):
    """A call of any operation but a program."""

    _has_semiring: bool

    def __init__(self, text: str, expression: str, kind: Any, roles: Roles | None) -> None:
        """Without `roles`, all the inputs are arrays and all the scalars numbers."""
        super().__init__(text, expression)
        self.kind, self.roles = kind, roles
        self._has_scalar_arrays = bool(roles and (ARRAY in roles.scalars or TRACED_NUMBER in roles.inputs))
        """Reading those as numbers would wait for the device, so such a call runs as a program."""

    @abstractmethod
    def _operation(self, call: Invocation) -> Any:
        """An operation that checks and types the call, whose arrays are layouts."""

    def _call(
        self,
        source: Any,
        keywords: Mapping[str, Any],
        arrays: Sequence[Any],
        numbers: Sequence[Any],
        as_number: Callable[[Any], Any] = lambda x: x,
    ) -> Invocation:
        given = {ARRAY: (own := iter(arrays)), NUMBER: iter(numbers), TRACED_NUMBER: map(as_number, own)}
        inputs, scalars = (
            [[next(given[role]) if role in given else Coordinate(*role) for role in roles] for roles in self.roles]
            if self.roles
            else (arrays, numbers)
        )
        return Invocation(source, self.expression, keywords, inputs, tuple(scalars), None, None)

    @property
    def is_product(self) -> bool:
        return (
            self.kind._is_contraction
            and not self._has_semiring
            and (not self.roles or (NUMBER not in self.roles.inputs and ARRAY not in self.roles.scalars))
        )

    def fixed(self, numbers: Sequence[Any]) -> Sequence[bool]:
        """The dtype of an integer can depend on its value. A scalar of 0 or 1 needs no arithmetic."""
        first_scalar = self.roles.inputs.count(NUMBER) if self.roles else 0
        return [isinstance(x, int) or (n >= first_scalar and x in (0, 1)) for n, x in enumerate(numbers)]

    def _described(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> tuple[Invocation, Any]:
        call = self._call(
            self.kind,
            {},
            [packed_layout(one.shape, one.dtype, HOST) for one in types],
            numbers,
            lambda x: x.dtype.type(1).item(),
        )
        return call, self._operation(call)

    def spec(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> ProgramSpec:
        (described, operation), fixed = self._described(types, numbers), self.fixed(numbers)
        held = [operation._spec.operands[n] for n in operation._spec.constants]

        def traced(arrays: Sequence[TracedArray], varying: list[TracedArray], constants: Sequence[TracedArray]) -> Any:
            trace, others = arrays[0]._trace, iter(varying)
            given = [x if is_fixed else next(others)._array for x, is_fixed in zip(numbers, fixed, strict=True)]
            call = self._call(self.kind, {}, [array._array for array in arrays], given)

            def as_array(x: Any, dtype: DType) -> Symbolic:
                return trace.astype(x, dtype) if isinstance(x, Symbolic) else trace.full((), x, dtype)

            if self.kind is Map:
                stated = iter(operation._spec.dtypes)
                pairs = zip(call.inputs, operation._roles, strict=True)
                operands = [as_array(x, next(stated)) if role is None else x for x, role in pairs]
                return arrays[0]._new(record_map_operation(trace, operation, operands))
            operands, addends = list(call.inputs[: described.operand_count]), call.inputs[described.operand_count :]
            for position, constant in zip(operation._spec.constants, constants, strict=True):
                operands.insert(position, constant._array)
            operands = list(map(as_array, operands, operation._spec.dtypes))
            return arrays[0]._new(record_operation(trace, operation, operands, call.scalars, next(iter(addends), None)))

        varying = [x for x, is_fixed in zip(numbers, fixed, strict=True) if not is_fixed]
        arguments = (
            [TensorSpec(*one) for one in types],
            varying,
            [TensorSpec(x.shape, dtypes.native(x.dtype)) for x in held],
        )
        spec = trace_function(traced, arguments, {}, (2,), Options(), operation._spec.memory_limit).spec
        return replace(spec, expression=self.expression)


class FunctionSource(_CallSource):
    """A call of `einsum`, `contract`, `map` or another of the functions, on arrays of any shape."""

    def __init__(self, text: str) -> None:
        name, expression, keywords, *roles = json.loads(text)
        super().__init__(text, expression, FUNCTIONS[name], Roles(*from_plain(roles)) if roles else None)
        self.has_fixed_shapes = keywords.pop(FIXED_SHAPES, False)
        self.keywords, self._has_semiring = keywords_from(keywords), keywords.get("semiring") is not None

    def suits_a_program(self, count: int, device: str) -> bool:
        """Whether a program may stand in for a call with so many arrays on this device. Its path may be another."""
        options, keywords = self.options(), self.keywords
        is_free = isinstance(keywords.get("optimize"), bool | None) and keywords.get("memory_limit") is None
        is_plain = is_free and not options.deterministic and options.device in (None, device)
        return is_plain and count <= MOST_OPERANDS

    def options(self, autotune: Autotune = Autotune.INCREMENTAL) -> Options:
        given = parse_options({name: value for name, value in self.keywords.items() if name in _PLAIN_OPTIONS})
        return Options(**{"autotune": autotune, **dict(self.defaults), **given})

    def invocation(self, arrays: Sequence[Any], numbers: Sequence[Any], device: str) -> Invocation | None:
        if self._has_scalar_arrays:
            return None
        return self._call(self.kind, dict(self.defaults) | self.keywords, arrays, numbers)

    def _operation(self, call: Invocation) -> Any:
        keywords = self.keywords | _PLAIN_OPTIONS
        if self.kind is Map:
            return Map(self.expression, keywords.pop("fn"), *call.inputs, **keywords)
        is_elementwise = "gamma" in self.kind._scalar_names
        inputs = numbers_promoted(call.inputs, keywords) if is_elementwise else call.inputs
        layouts = [layout_of(x, n) for n, x in enumerate(inputs)]
        operation = new_operation(self.kind, self.expression, layouts, call.operand_count, False, keywords)
        operation._spec.signature_of(layouts, None)
        return operation

    def result_types(self, types: Sequence[ArrayType], numbers: Sequence[Any], broadcast: Broadcast) -> list[ArrayType]:
        if all(one.is_concrete for one in types):
            spec = self._described(types, numbers)[1]._spec
            return [ArrayType(spec.result_shape, spec.typed.result_dtype)]
        # The modes and the dtype are those of the same call on single elements.
        operation = self._described([ArrayType((1,) * len(x.shape), x.dtype) for x in types], numbers)[1]
        equation = operation._form.equation if self.kind is Map else operation._spec.equation
        extents = dict(enumerate(equation.extents))
        for term, operand in zip(equation.inputs, self._call(self.kind, {}, types, numbers).inputs, strict=False):
            for mode, extent in zip(term, getattr(operand, "shape", ()), strict=True):
                extents[mode] = broadcast(extents[mode], extent)
        return [ArrayType(tuple([extents[mode] for mode in equation.output]), operation._spec.typed.result_dtype)]


class _Held:
    """The stateful operation of a call, or else an equal one that is built from its description."""

    def __init__(self, description: dict[str, Any], operation: Operation | None) -> None:
        self._description, self._rebuilt = description, dict[str, Operation]()
        self._original = weakref.ref(operation) if operation else lambda: None
        if operation is None and description.get("has_constants"):
            raise ClosedError(
                "this code was compiled for an operation with constants, which is closed or lives in another process"
            )
        self.spec: Any = (operation or rebuild(description))._spec
        arrays = [x.layout for x in self.spec.arrays] if isinstance(self.spec, ProgramSpec) else self.spec.operands
        self.has_no_device = all(layout.device == ANYWHERE for layout in arrays)

    def on(self, device: str) -> Any:
        """Return None if the operation has constants, and cannot run there any more."""
        original = self._original()
        if original and not original._activity.closed and (device == self.spec.device or not self.has_no_device):
            return original
        if self._description.get("has_constants"):
            return None
        device = device if self.has_no_device else ANYWHERE
        if device not in self._rebuilt:
            self._rebuilt[device] = rebuild(self._description, device)
        return self._rebuilt[device]


class OperationSource(_CallSource):
    """A call of `execute`, of any class but `Program`."""

    def __init__(self, text: str, operation: Operation | None) -> None:
        _, description, *roles = json.loads(text)
        self._held = _Held(description, operation)
        super().__init__(text, self._held.spec.expression, CLASSES[description["kind"]], Roles(*from_plain(roles)))
        self._model, self._has_semiring = rebuild(description), "semiring" in description["keywords"]
        self.constants = operation._plans.constants if operation else None
        self.own_extents = self._held.spec.equation.extents
        self.order_of_result = None if self._has_scalar_arrays else slowest_first(self._held.spec.result.strides)

    def options(self) -> Options:
        return self._held.spec.options

    def invocation(self, arrays: Sequence[Any], numbers: Sequence[Any], device: str) -> Invocation | None:
        operation = None if self._has_scalar_arrays else self._held.on(device)
        return operation and self._call(operation, {}, arrays, numbers)

    def _operation(self, call: Invocation) -> Any:
        model, inputs = self._model, call.inputs
        if self.kind is Map:
            model._check_roles(inputs)
            inputs = [x for x, role in zip(inputs, model._roles, strict=True) if role is None]
        model._spec.signature_of([layout_of(x, n)._replace(device=ANYWHERE) for n, x in enumerate(inputs)], None)
        return model

    def result_types(self, types: Sequence[ArrayType], numbers: Sequence[Any], broadcast: Broadcast) -> list[ArrayType]:
        if all(one.is_concrete for one in types):
            self._described(types, numbers)
        return [ArrayType(self._held.spec.result_shape, self._held.spec.typed.result_dtype)]

    def constants_of(self, spec: ProgramSpec) -> Constants | None:
        if self.constants is None:
            return None
        numbers = [value.number for value in spec.traced.inputs if value.number in spec.traced.constants]
        tensors = [RawTensor(squeezed(one.layout), one.pointer) for one in self.constants.tensors.values()]
        return self.constants.viewed_as(dict(zip(numbers, tensors, strict=True)))


class ProgramSource(Source):
    """A call of a `Program`, or of a compiled function."""

    def __init__(self, text: str, operation: Operation | None) -> None:
        self._held = _Held(json.loads(text)[1], operation)
        super().__init__(text, self._held.spec.expression)
        self.own_extents = self._held.spec.table.extents
        self.constants = operation._plans.constants if operation else None

    def options(self) -> Options:
        return self._held.spec.options

    def invocation(self, arrays: Sequence[Any], numbers: Sequence[Any], device: str) -> Invocation | None:
        operation = self._held.on(device)
        return operation and Invocation(operation, self.expression, {}, arrays, tuple(numbers), None, None)

    def spec(self, types: Sequence[ArrayType], numbers: Sequence[Any]) -> ProgramSpec:
        own: ProgramSpec = self._held.spec
        if len(types) != len(own.arrays):
            raise InvalidValueError(f"the program takes {len(own.arrays)} array(s), not {len(types)}")
        own.signature_of([packed_layout(one.shape, one.dtype, ANYWHERE) for one in types], None)
        return own.on(HOST, Options())

    def result_types(self, types: Sequence[ArrayType], numbers: Sequence[Any], broadcast: Broadcast) -> list[ArrayType]:
        spec = self.spec(types, numbers) if all(one.is_concrete for one in types) else self._held.spec
        return [ArrayType(one.layout.shape, one.value.dtype) for one in spec.returned]
