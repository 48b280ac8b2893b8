"""The one lifecycle of every operation: build, plan, execute, close."""

import inspect
import math
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any, ClassVar, Self, TypeVar, cast

from tensorops.api.bound import BoundCall
from tensorops.api.fast_path import FastPath
from tensorops.api.runnable import Runnable
from tensorops.api.scalars import ScalarChecks
from tensorops.base.errors import InvalidTypeError, OutOfMemoryError, TensorOpsError, concerning
from tensorops.base.forking import import_module
from tensorops.base.layout import HOST, Layout
from tensorops.base.printing import printable_logger
from tensorops.base.sizes import format_size
from tensorops.compiler.fitting import TooSlowError
from tensorops.compiler.target import CallSignature
from tensorops.plans import plan_file
from tensorops.plans.cache import CachedPlan, PlanCache
from tensorops.plans.explanation import Explanation, explain, explain_refusal
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.activity import Activity, wait_in_thread
from tensorops.runtime.arrays import Call
from tensorops.runtime.device import Binding, get_device
from tensorops.runtime.recording import (
    FrameworkHooks,
    Invocation,
    NeedsFrameworkError,
    caller_keeps_arrays,
    is_intercepted,
)
from tensorops.tuning import store

logger = printable_logger(__name__)

Arguments = tuple[Sequence[Any], tuple[Any, ...]]
"""A call's inputs and scalars."""

BY_TOKEN = weakref.WeakValueDictionary[str, Any]()
"""How compiled code, which can hold only text, finds an operation or a compiled function."""

Method = TypeVar("Method", bound=Callable[..., Any])


def while_open(method: Method) -> Method:
    """Make an operation's method refuse after `close`, make `close` wait for it, and name the expression in errors."""

    @wraps(method)
    def guarded(self: "Operation", /, *args: Any, **kwargs: Any) -> Any:
        with concerning(self._expression):
            return self._activity.call(partial(method, self, *args, **kwargs))

    return cast(Method, guarded)


def checking_arguments(method: Method) -> Method:
    """Make a call that does not match the method's signature a `TensorOpsError` that names the expression."""

    def call(self: "Operation", /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # It was raised inside the method.
                raise
            with concerning(self._expression):
                raise InvalidTypeError(str(error).replace(f".{method.__name__}()", "")) from None

    async def call_async(self: "Operation", /, *args: Any, **kwargs: Any) -> Any:
        return await call(self, *args, **kwargs)

    return cast(Method, wraps(method)(call_async if inspect.iscoroutinefunction(method) else call))


class Operation(Runnable):
    """Holds an `OperationSpec` and its plans, and never the data. Any thread may use it."""

    _scalar_names: ClassVar[tuple[str, ...]] = ()
    _arguments: Callable[..., Arguments]
    """Reads the arguments of `execute`, all but `stream`."""
    _may_be_product: ClassVar[bool] = False
    """Whether the class's function may take generic plans."""
    _is_contraction: ClassVar[bool] = False
    _sums_ellipsis: ClassVar[bool] = False
    _is_column_major: Callable[[Sequence[Any]], bool] = staticmethod(lambda operands: False)
    """Whether operands with these layouts would have a new result in F order."""

    def __init__(self, spec: OperationSpec) -> None:
        self._open(spec, PlanCache)
        self._scalar_checks, self._result = ScalarChecks(spec.typed, self._scalar_names), spec.result

    def _open(self, spec: OperationSpec, plans: type[PlanCache]) -> None:
        """Start with no plans and no work in flight."""
        self._spec, self._expression = spec, spec.expression
        self._device = get_device(spec.device)
        self._activity = Activity()
        self._plans = plans(spec, self._device, self._activity)
        self._bound: weakref.WeakValueDictionary[int, BoundCall[Any]] = weakref.WeakValueDictionary()
        self._notes: dict[str, str] = {}
        self._fast_path: FastPath | None = None
        self._tile_plans: Any = None
        self._texts: dict[Any, str] = {}
        self._sources: dict[str, Any] = {}
        """What the frameworks' transformations work on, by its text. `transforms` fills these two."""
        self._token = os.urandom(16).hex()
        BY_TOKEN[self._token] = self

    def __repr__(self) -> str:
        typed, state = self._spec.typed, ", closed" if self._activity.closed else ""
        name, shape = type(self).__name__, self._spec.result_shape
        return f"<{name} {self._expression!r} -> {typed.result_dtype}{list(shape)} on {self._device.name}{state}>"

    @while_open
    def __copy__(self) -> Self:
        """The same operation, to be planned and closed on its own."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        other._open(self._spec, type(self._plans))
        other._plans.constants = self._plans.constants
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    @while_open
    def __reduce__(self) -> tuple[Any, ...]:
        return import_module("tensorops.api.pickling").reduced(self)

    # Planning

    @while_open
    def plan(self) -> None:
        """Choose how to run, and tune if the options ask for it.

        This is optional, as the first `execute` plans.

        Raises
        ------
        ValueError
            If a named engine declines, or the path would run for over a year.
        MemoryError
            If the result does not fit, or `memory_limit` cannot be met.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> op.plan()
        """
        self._planned()

    async def plan_async(self) -> None:
        """Run `plan` on another thread, while the event loop goes on.

        Raises
        ------
        ValueError
            If a named engine declines, or the path would run for over a year.
        MemoryError
            If the result does not fit, or `memory_limit` cannot be met.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> import asyncio
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> asyncio.run(op.plan_async())
        """
        with concerning(self._expression):
            await self._activity.in_thread(self.plan)

    def _planned(self) -> CachedPlan:
        for result in self._spec.new_results:
            self._check_fits(result)
        return self._plans.plan_for(self._spec.signature, self._device.is_capturing(None, None))

    @while_open
    def explain(self) -> Explanation:
        """Describe the plan that was used last, planning first if there is none.

        A network that is too slow to run is described too, by its predicted figures.

        Returns
        -------
        Explanation
            The plan's figures. Print it to see each step and why it was chosen.

        Raises
        ------
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> op.explain().flops
        16
        """
        title = repr(self)[1:-1]
        try:
            plan = (self._plans.last_used or self._planned()).plan
        except TooSlowError as error:
            return explain_refusal(title, self._spec.typed.dtype, self._device, error.estimate, *error.args)
        return explain(title, self._plans.subject_of(plan), self._device, plan, list(self._notes.values()))

    @while_open
    def save_plan(self, path: plan_file.File) -> None:
        """Write the decisions of the first plan as JSON, planning first if there is none.

        Parameters
        ----------
        path
            The file to write, atomically. A file that is replaced keeps its permissions.

        Raises
        ------
        OSError
            If the file cannot be written.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> op.save_plan("plan.json")
        """
        plan_file.write(path, self._plan_text(self._plans.first or self._planned()))

    def _plan_text(self, cached: CachedPlan) -> str:
        saved = plan_file.SavedPlan(store.environment(self._plans.request), cached.plan.path, cached.plan.decisions)
        return plan_file.as_text(self._expression, self._identity(), saved)

    @while_open
    def load_plan(self, path: plan_file.File) -> None:
        """Follow the decisions in a plan file, without timing anything.

        If the file comes from another device or another version of an engine's library, its contraction path is kept
        and the rest is planned again. The log and `explain()` then say so.

        Parameters
        ----------
        path
            A file that `save_plan` wrote.

        Raises
        ------
        ValueError
            If the file is damaged, or is for another problem.
        OSError
            If the file cannot be read.
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> op.save_plan("plan.json")
        >>> to.Contraction("ij,jk->ik", a, a).load_plan("plan.json")
        """
        self._follow(plan_file.read(path), str(path))

    def _follow(self, text: str | bytes, name: str) -> None:
        saved = plan_file.from_text(text, name, self._identity(), self._plans.checked_path)
        changes = saved.changes_from(store.environment(self._plans.request))
        cached = self._plans.restart(
            saved.path, () if changes else saved.decisions, self._device.is_capturing(None, None)
        )
        self._tile_plans = None
        self._notes.pop("file", None)
        if changes or cached.plan.decisions != saved.decisions:
            cause = "; ".join(changes) or "other strides or options, or candidates that are no longer offered"
            self._notes["file"] = f"{name} was made for {cause}, so its path is kept and the rest is planned again"
            logger.warning("%s", self._notes["file"])

    def _identity(self) -> dict[str, Any]:
        return plan_file.identify(type(self).__name__, self._spec)

    # Executing

    def _execute(self, arguments: Arguments, out: Any, stream: Any) -> Any:
        """Run a call, through its framework if that must see it."""
        try:
            if not is_intercepted(arguments[0]):
                try:
                    return self._execute_directly(arguments, out, stream)
                except NeedsFrameworkError:
                    pass
            return FrameworkHooks.run(Invocation(self, self._expression, {}, arguments[0], arguments[1], out, stream))
        except TensorOpsError as error:  # Not `concerning`, which would cost a tenth of a small call.
            error.concerning(self._expression)
            raise

    def _execute_directly(self, arguments: Arguments, out: Any, stream: Any) -> Any:
        fast_path = self._fast_path
        if fast_path and out is None and stream is None and fast_path.cached is self._plans.last_used:
            with self._activity.thread_lock():
                result = None if self._activity.closed else fast_path.try_run(arguments[0], arguments[1])
            if result is not None:
                return result
        call = self._accept(Call(arguments[0], out), arguments[1])
        result = self._run(call, stream)
        if out is None and stream is None and not call.library.is_immutable:
            self._enable_fast_path(call)
        return result

    def _enable_fast_path(self, call: Call) -> None:
        """The fast path leaves no marker for `synchronize` and `close`, so it needs the default stream to have one."""
        cached, device = self._plans.shortcuts.get((call.layouts[:-1], None)), self._device
        plain = device.name != HOST and not self._spec.options.blocking and 0 in self._activity.markers
        if plain and cached and cached.calls_until_tuning == math.inf and not cached.plan.executable.workspace_bytes:
            self._fast_path = FastPath(device, cached, call)

    async def _execute_async(self, *args: Any, out: Any, stream: Any, **kwargs: Any) -> Any:
        with concerning(self._expression):
            return await self._run_async(self._read(args, kwargs, out), stream)

    @while_open
    def _bind(self, *args: Any, out: Any, stream: Any, **kwargs: Any) -> BoundCall[Any]:
        call = self._read(args, kwargs, out)
        return self._bound_call(call, stream, lambda: (call.arrays[-1], call.library.mark_written))

    def _bound_call(self, call: Call, stream: Any, result: Callable[[], tuple[Any, Any]]) -> BoundCall[Any]:
        """Once the results are allocated, `result` gives what a call returns, and what marks that as written."""
        if call.library.is_immutable:
            raise InvalidTypeError(f"a bound call writes one array again and again, which {call.library.name} forbids")
        if self._needs_transfers(call) or call.has_files:
            self._allocate_result(call)
            binding = Binding(partial(self._run, call, stream))
        else:
            executable = self._plan_for(call, stream).plan.executable
            binding = self._device.bind(executable, call, stream, self._spec.options.blocking, self._activity)
        bound = BoundCall(binding, *result())
        self._bound[id(bound)] = bound
        return bound

    def _read(self, args: Sequence[Any], kwargs: Mapping[str, Any], out: Any) -> Call:
        inputs, scalars = self._arguments(*args, out=out, **kwargs)
        return self._accept(Call(inputs, self._out_for(inputs, out)), scalars)

    def _out_for(self, inputs: Sequence[Any], out: Any) -> Any:
        """Return `out`. A subclass allocates it here for a call without inputs, which names no kind of array."""
        return out

    def _run(self, call: Call, stream: Any, blocking: bool = False) -> Any:
        with self._activity.thread_lock():
            if self._activity.closed:
                self._activity.refuse_new_call()
            if call.has_files:
                self._needs_transfers(call)
                return self._run_streamed(call, stream, blocking)
            shortcut = (call.layouts, self._spec.overlaps(call) if call.has_result else None)
            cached = self._plans.shortcuts.get(shortcut)
            if cached is None or cached.calls_until_tuning < 0:
                if self._needs_transfers(call):
                    return self._run_streamed(call, stream, blocking)
                cached = self._plan_for(call, stream, shortcut)
            cached.calls_until_tuning -= 1
            self._plans.last_used = cached
            blocking = blocking or self._spec.options.blocking
            try:
                self._device.run(cached.plan.executable, call, stream, blocking, self._activity)
            except OutOfMemoryError:
                if not (call.has_result and self._plans.replan_with_less_memory(cached)):
                    raise
                self._device.run(cached.plan.executable, call, stream, blocking, self._activity)
            return call.arrays[-1]

    def _run_streamed(self, call: Call, stream: Any, blocking: bool) -> Any:
        return import_module("tensorops.api.streaming").run(self, call, stream, blocking)

    def _hand_over(self, call: Call, stream: Any) -> AbstractContextManager[Any]:
        self._needs_transfers(call)
        return super()._hand_over(call, stream)

    def _layouts(self, call: Call) -> tuple[list[Layout], Layout | None]:
        layouts = [Layout(*fields) for fields in call.layouts]
        return (layouts[:-1], layouts[-1]) if call.has_result else (layouts, None)

    def _needs_transfers(self, call: Call) -> bool:
        """Check the call, and say whether any of its arrays must travel to or from the GPU."""
        inputs, out = self._layouts(call)
        self._spec.signature_of(inputs, out)
        there = [layout.device == self._device.name for layout in (*inputs, out) if layout]
        if out is None:
            self._check_fits(call.result_layout)
            if not any(there):
                call.result_layout = call.result_layout._replace(device=HOST)
                self._check_fits(call.result_layout)
        return self._device.name != HOST and not all(there)

    def _plan_for(self, call: Call, stream: Any, shortcut: Any = None) -> CachedPlan:
        signature, capturing = self._signature_of(call), self._device.is_capturing(call, stream)
        if capturing and caller_keeps_arrays.get():  # Compiled code may have warmed up with other alignments.
            with self._device.active(), self._device.despite_captures():
                return self._plans.plan_for(signature, False, shortcut)
        return self._plans.plan_for(signature, capturing, shortcut)

    def _signature_of(self, call: Call) -> CallSignature:
        return self._spec.signature_of(*self._layouts(call), call.has_result and self._spec.overlaps(call))

    def _check_fits(self, result: Layout) -> None:
        if result.nbytes > (memory := get_device(result.device).total_memory):
            raise OutOfMemoryError(
                f"the result, {result.dtype} of shape {result.shape}, needs {format_size(result.nbytes)}, "
                f"and {result.device} has {format_size(memory)}"
            )

    # Waiting and closing

    def _bound_calls(self) -> list[BoundCall[Any]]:
        """`valuerefs` copies in one step, so other threads may bind meanwhile."""
        return [bound for reference in self._bound.valuerefs() if (bound := reference()) is not None]

    def synchronize(self) -> None:
        """Wait for the work of every call that has returned or been awaited, on any stream.

        Raises
        ------
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> result = op.execute(a, a)
        >>> op.synchronize()
        """
        with concerning(self._expression):
            for bound in self._activity.call(self._bound_calls):
                bound._binding.wait()
            self._activity.wait()
            self._device.release_finished()

    async def synchronize_async(self) -> None:
        """Wait as `synchronize` does, while the event loop goes on.

        Raises
        ------
        RuntimeError
            If the operation is closed.

        Examples
        --------
        >>> import asyncio
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> result = op.execute(a, a)
        >>> asyncio.run(op.synchronize_async())
        """
        await wait_in_thread(self.synchronize)

    def close(self) -> None:
        """Wait for the work in flight, and free the plans and the bound calls.

        Later use raises a `RuntimeError`, and closing again does nothing. Leaving a `with` block closes too.

        Examples
        --------
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> op.close()
        >>> op
        <Contraction 'ij,jk->ik' -> float64[2, 2] on cpu, closed>
        """
        try:
            self._activity.close()
            for bound in self._bound_calls():
                bound._close()
            self._device.release_finished()
        finally:
            self._fast_path, self._tile_plans, self._sources = None, None, {}
            self._plans.clear()

    async def aclose(self) -> None:
        """Close as `close` does, while the event loop goes on. Leaving an `async with` block calls this.

        Examples
        --------
        >>> import asyncio
        >>> a = np.ones((2, 2))
        >>> op = to.Contraction("ij,jk->ik", a, a)
        >>> asyncio.run(op.aclose())
        """
        await wait_in_thread(self.close)

    @while_open
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
