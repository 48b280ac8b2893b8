"""The contraction of one operand or thousands."""

import contextvars
import operator
from collections.abc import Iterable, Sequence
from typing import Any, Self
from uuid import uuid4
from weakref import WeakValueDictionary

import numpy as np

from tensorops.api.classes import with_addend
from tensorops.api.copies import PLAIN_OPTIONS, copies_on
from tensorops.api.in_parts import InParts, progress_bar
from tensorops.api.lifecycle import Arguments, Operation, while_open
from tensorops.api.scalars import convert_scalar
from tensorops.api.spec_builder import building_spec
from tensorops.base import dtypes
from tensorops.base.errors import InvalidTypeError, InvalidValueError, TensorOpsError, concerning
from tensorops.base.layout import HOST, Layout
from tensorops.base.options import parse_flag
from tensorops.base.spec import RawTensor, TensorSpec
from tensorops.compiler import scaling
from tensorops.compiler.loops import on_slice
from tensorops.compiler.target import ResultForm
from tensorops.distributed.executors import check_executor
from tensorops.plans.plan_file import File
from tensorops.runtime.arrays import NUMPY, Call, allocate, gpu_library, still_writable, untracked
from tensorops.runtime.recording import Invocation, NeedsGradientError, Recorder, is_intercepted
from tensorops.scalar.formula import Factor, Product
from tensorops.scalar.operators import UnaryOperator

BY_TOKEN: WeakValueDictionary[str, "Contraction"] = WeakValueDictionary()
"""How compiled code, which can hold only text, finds an operation."""


class Contraction(Operation):
    """D = alpha * (sum over the dropped modes of the product of the operands) + beta * C.

    `conj` lists the positions of operands to conjugate. Those in `constants` are copied now, and left out
    of every call. `optimize` orders three or more operands: a path finder's name, a linear path, an
    opt_einsum optimizer or a cotengra tree. Slicing keeps intermediates and workspace within `memory_limit`.
    `semiring` replaces the sum and the product: a name, or (add, multiply, identity).
    """

    _scalar_names = ("alpha", "beta")
    _in_parts: InParts | None = None
    _semiring: Any = None
    _backward: Any = None
    """The backward pass, which `interop` plans when a gradient is first needed."""

    def __init__(
        self,
        expr: Any,
        /,
        *operands: Any,
        conj: int | Iterable[int] = (),
        semiring: Any = None,
        optimize: Any = "auto",
        constants: int | Iterable[int] | None = (),
        memory_limit: int | str | None = None,
        **options: Any,
    ) -> None:
        with building_spec(expr, operands) as builder:
            factors = [Factor(position) for position in range(len(builder.operands))]
            builder.parameters["conj"] = conjugated = positions_in("conj", conj, len(factors))
            for position in conjugated:
                factors[position] = Factor(position, UnaryOperator.CONJ)
            fixed = positions_in("constants", () if constants is None else constants, len(factors))
            # A function passes layouts, and reads every operand on every call.
            fixed = [position for position in fixed if not isinstance(builder.arguments[position], Layout)]
            builder.network(optimize, memory_limit, fixed)
            builder.semiring(semiring)
            self._semiring = semiring
            super().__init__(builder.spec(Product(tuple(factors)).node, **options))
            if fixed:
                self._copy_constants({position: builder.arguments[position] for position in fixed})
        self._take_token()

    def _take_token(self) -> None:
        self._token = uuid4().hex
        BY_TOKEN[self._token] = self

    def __copy__(self) -> Self:
        other = super().__copy__()
        other._in_parts = other._backward = None
        other._take_token()
        return other

    def load_plan(self, path: File) -> None:
        super().load_plan(path)
        self._backward = None

    def _copy_constants(self, arrays: dict[int, Any]) -> None:
        spec, calls = self._spec, {}
        for position, array in arrays.items():
            if isinstance(array, TensorSpec):
                raise InvalidTypeError(f"operand {position} is a constant, so it must be an array and not a TensorSpec")
            spec.placed(spec.operands[position], f"operand {position}")
            calls[position] = call = Call([array], array if isinstance(array, RawTensor) else None)
            self._device.await_inputs(call, None)
        tensors = {n: RawTensor(spec.operands[n], call.pointers[0]) for n, call in calls.items()}
        self._plans.constants = copies_on(self._device, tensors)
        # If all are constants, no call will say what kind the result is.
        device = spec.device if call.layouts[0][3] == spec.device else HOST
        mutable = NUMPY if device == HOST else gpu_library()
        self._result_kind = mutable if call.library.is_immutable else call.library, device

    def execute(
        self,
        *operands: Any,
        alpha: Any = 1,
        beta: Any = 0,
        c: Any = None,
        out: Any = None,
        stream: Any = None,
        executor: Any = None,
        progress: bool = False,
    ) -> Any:
        """With `beta` and no `c`, C is `out`. With beta = 0, C is not read.

        `executor` spreads the slices over a Dask client or a concurrent.futures executor, and `progress`
        shows a bar. With either, the call waits for the result.
        """
        if executor is not None or progress is not False:
            arguments = self._arguments(*operands, alpha=alpha, beta=beta, c=c, out=out)
            return self._execute_in_parts(arguments, out, stream, ResultForm.PARTIAL_SUMS, executor, progress)[0]
        if c is None and type(beta) is int and not beta and 0 < len(operands) == len(self._spec.variables):
            arguments = operands, (alpha,)  # The same, in less time.
        else:
            arguments = self._arguments(*operands, alpha=alpha, beta=beta, c=c, out=out)
            out = self._out_for(arguments[0], out)
        if not is_intercepted(arguments[0]):
            try:
                return self._execute(arguments, out, stream)
            except NeedsGradientError:
                pass
        try:
            return Recorder.run(Invocation(self, self._expression, {}, *arguments, out, stream))
        except TensorOpsError as error:
            error.concerning(self._expression)
            raise

    def execute_scaled(
        self,
        *operands: Any,
        alpha: Any = 1,
        out: Any = None,
        stream: Any = None,
        executor: Any = None,
        progress: bool = False,
    ) -> tuple[Any, int]:
        """(mantissa, exponent) such that D = mantissa * 10**exponent, for values beyond the dtype's range.

        The mantissa's largest magnitude is from 1 to 10, unless it is all zero. The call waits for the result.
        """
        with concerning(self._expression):
            if self._semiring is not None:
                raise InvalidValueError("a scaled result is for ordinary arithmetic, and this has a semiring")
            if not dtypes.is_inexact(dtype := self._spec.typed.result_dtype):
                raise InvalidTypeError(
                    f"a scaled result needs floating point, but this one is {dtype}; pass dtype=float"
                )
        arguments = self._arguments(*operands, alpha=alpha, out=out)
        return self._execute_in_parts(arguments, out, stream, ResultForm.SCALED_PARTIAL_SUMS, executor, progress)

    def _arguments(self, *operands: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, out: Any) -> Arguments:
        spec = self._spec
        if len(operands) != len(spec.variables):
            besides = f" besides its {len(spec.constants)} constant(s)" if spec.constants else ""
            with concerning(spec.expression):
                raise InvalidValueError(
                    f"the operation takes {len(spec.variables)} operand(s){besides}, not {len(operands)}"
                )
        return with_addend(spec.expression, operands, alpha, beta, c, out)

    def _out_for(self, inputs: Sequence[Any], out: Any) -> Any:
        if inputs or out is not None:
            return out
        library, device = self._result_kind
        with concerning(self._expression), self._device.active():
            return allocate(library, self._spec.result._replace(device=device), "result")[0]

    @while_open
    def _execute_in_parts(
        self, arguments: Arguments, out: Any, stream: Any, form: ResultForm, executor: Any, progress: Any
    ) -> tuple[Any, int]:
        spec = self._spec
        progress = parse_flag(progress, "progress")
        if executor is not None:
            check_executor(executor)
        call = self._accept(Call(arguments[0], self._out_for(arguments[0], out)), arguments[1])
        indivisible = 0 in spec.equation.extents or spec.optimize is None
        if indivisible or (form is ResultForm.PARTIAL_SUMS and executor is None):
            return self._run_watched(call, stream) if progress else self._run(call, stream), 0
        self._needs_transfers(call)
        self._allocate_result(call)
        self._device.await_inputs(call, stream)
        self._in_parts = self._in_parts or InParts(spec, self._plans.paths, self._device)
        total = self._in_parts.sum(self._all_operands(call), self._plans.path, form, executor, progress)
        self._notes["parts"] = f"the last call on an executor, or scaled, had {self._in_parts.slices:,} slices"
        (values, exponent), scalars = (total.values, 0), dict(zip(self._scalar_names, call.scalars, strict=False))
        if form is ResultForm.SCALED_PARTIAL_SUMS:
            del scalars["alpha"]  # Here it is taken as given, since the exponent has room for any.
            values, exponent = scaling.in_base_ten(
                *total, convert_scalar(spec.typed, untracked(arguments[1][0]), "alpha")
            )
        if "beta" in scalars:
            scalars["c"] = call.arrays[-2]
        return self._finish(np.asarray(values), call.arrays[-1], stream, scalars), exponent

    def _run_watched(self, call: Call, stream: Any) -> Any:
        def report(slices: int, running_on: int) -> None:
            self._device.wait_for(running_on)
            bar.total = slices
            bar.update()

        with progress_bar(1) as bar:
            context = contextvars.copy_context()
            context.run(on_slice.set, report)
            result = context.run(self._run, call, stream, blocking=True)
            bar.update(bar.total - bar.n)
        return result

    def _all_operands(self, call: Call) -> list[RawTensor]:
        constants, given = self._plans.constants, zip(call.layouts, call.pointers, strict=True)
        tensors = {
            n: RawTensor(Layout(*fields), pointer)
            for n, (fields, pointer) in zip(self._spec.variables, given, strict=False)
        }
        tensors |= constants.tensors if constants else {}
        return [tensors[position] for position in range(len(tensors))]

    def _finish(self, total: np.ndarray, out: Any, stream: Any, scalars: dict[str, Any]) -> Any:
        modes, target = range(total.ndim), still_writable(out)
        with Contraction(
            total, modes, modes, semiring=self._semiring, out=target, device=self._device.name, **PLAIN_OPTIONS
        ) as finishing:
            finishing.execute(total, out=target, stream=stream, **scalars)
        return out

    def close(self) -> None:
        """Wait for the work in flight and free everything. Later use raises; closing again does nothing."""
        try:
            super().close()
        finally:
            self._in_parts = self._backward = self._plans.constants = None


def positions_in(name: str, given: Any, count: int) -> list[int]:
    try:
        listed = list(given) if isinstance(given, Iterable) else [given]
        if any(isinstance(position, bool) for position in listed):
            raise TypeError
        positions = list(map(operator.index, listed))
    except TypeError:
        raise InvalidTypeError(f"{name}={given!r} must list the positions of operands, as in {name}=(0,)") from None
    for position in positions:
        if not -count <= position < count:
            raise InvalidValueError(f"{name} names operand {position}, but there are {count} operand(s)")
    return sorted({position % count for position in positions})
