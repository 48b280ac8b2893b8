"""Calls on block-sparse tensors. Each runs as a `Program`, which is traced once for each set of structures."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Self

from tensorops.api.addend import with_addend
from tensorops.api.block_tensor import BlockTensor
from tensorops.api.bound import BoundCall
from tensorops.api.compiled import CompiledFunction
from tensorops.api.contraction import Contraction, positions_in
from tensorops.api.function_cache import compiled_functions, hashable_keywords
from tensorops.api.lifecycle import checking_arguments, while_open
from tensorops.api.program import Program
from tensorops.api.signatures import Stream
from tensorops.api.spec_builder import settled_options
from tensorops.api.tracing.blocks import BlockCall, BlockExpression, Like, flat, move_blocks
from tensorops.api.tracing.function import trace_function
from tensorops.api.tracing.structure import flatten, is_scalar
from tensorops.api.tracing.trace import UntraceableError
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.errors import InvalidTypeError, InvalidValueError, concerning
from tensorops.base.options import Options, parse_memory_limit
from tensorops.base.spec import TensorSpec
from tensorops.ir.notation import Subscripts, spell, split_arguments
from tensorops.runtime.arrays import as_operand, layout_of
from tensorops.runtime.recording import open_traces

_EXPRESSIONS_KEPT, _PATHS_KEPT, _SPECS_KEPT = 128, 256, 8
_OPTIONS = set(vars(Options()))

_functions = BoundedCache[CompiledFunction](_EXPRESSIONS_KEPT)
compiled_functions.add(_functions)

moved = CompiledFunction(move_blocks, None, {})


def _split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of the program, and the keywords of the call in it."""
    options = {name: value for name, value in keywords.items() if name in _OPTIONS}
    return options, {name: value for name, value in keywords.items() if name not in options}


def _with_addend(expression: str | Subscripts, call: BlockCall) -> BlockCall:
    """A C that is given stays even if beta is 0, so that the result's blocks do not depend on a scalar's value."""
    if call.c is None and len(with_addend(expression, (), call.alpha, call.beta, None, call.out)[1]) == 2:
        return call._replace(c=call.out)
    return call._replace(beta=0) if call.c is None else call


def _arguments(call: BlockCall) -> BlockCall:
    """Those of the program. That is traced anew for each integer, so integers become floats where they can."""
    operands = tuple([x if isinstance(x, BlockTensor) else as_operand(x, n) for n, x in enumerate(call.operands)])
    alpha, beta = (float(x) if isinstance(x, int) and 1 != abs(x) < 2**53 else x for x in (call.alpha, call.beta))
    return BlockCall(
        operands, alpha, 0 if call.c is None else beta, call.c, None if call.out is None else Like.of(call.out)
    )


def _program_for(
    kind: Any, expression: str | Subscripts, keywords: Mapping[str, Any], arguments: BlockCall
) -> tuple[Program, list[Any]]:
    settings = hashable_keywords(keywords)
    if settings is None or (function := _functions.get((kind, expression, settings))) is None:
        options, own = _split(keywords)
        traced = BlockExpression(kind, expression, own)
        traced.paths, traced.specs = BoundedCache(_PATHS_KEPT), BoundedCache(_SPECS_KEPT)
        function = CompiledFunction(traced, own.get("memory_limit"), options)
        function = function if settings is None else _functions.add((kind, expression, settings), function)
    leaves: list[Any] = []
    return function._program_for(arguments, {}, flatten(arguments, leaves), leaves), leaves


def run(kind: Any, expression: str | Subscripts, keywords: Mapping[str, Any], stream: Stream, **fields: Any) -> Any:
    """Run or record a function's call, which has these `fields` of a `BlockCall`."""
    with concerning(spell(expression)):
        call = _with_addend(expression, BlockCall(**fields))
        if open_traces and call.tracer() is not None:
            if stream is not None:
                raise UntraceableError("a call in it names a stream", "give the stream to the whole program")
            return BlockExpression(kind, expression, keywords)(*call)
        program, leaves = _program_for(kind, expression, keywords, _arguments(call))
        result = program._execute_leaves(leaves, None if call.out is None else [flat(call.out)], stream)
        return result if call.out is None else call.out


async def run_async(
    kind: Any, expression: str | Subscripts, keywords: Mapping[str, Any], stream: Stream, **fields: Any
) -> Any:
    call = _with_addend(expression, BlockCall(**fields))
    program, _ = _program_for(kind, expression, keywords, arguments := _arguments(call))
    result = await program.execute_async(*arguments, out=call.out, stream=stream)
    return result if call.out is None else call.out


def _check_structure(given: Any, planned: Any, position: int) -> None:
    if isinstance(planned, BlockTensor) and isinstance(given, BlockTensor) and given.structure != planned.structure:
        if given.sections != planned.sections:
            raise InvalidValueError(f"operand {position} has the sections {given.sections}, not {planned.sections}")
        where = min(set(given.blocks) ^ set(planned.blocks))
        verb = "has" if where in given.structure.numbers else "lacks"
        raise InvalidValueError(f"operand {position} {verb} block {where}, unlike the one that the operation is for")


def _constant(operand: Any, position: int) -> Any:
    if getattr(flat(operand), "requires_grad", False):
        raise InvalidTypeError(f"operand {position} requires a gradient, which a constant cannot get; detach it")
    return copy.deepcopy(operand)


def _described(tensor: Any) -> Any:
    """The same, less the data."""
    layout = layout_of(flat(tensor), 0)
    spec = TensorSpec(layout.shape, layout.dtype, device=layout.device)
    return BlockTensor.from_flat(tensor.structure, spec) if isinstance(tensor, BlockTensor) else spec


class BlockContraction(Program, Contraction):
    """What `Contraction` builds if an operand is a `BlockTensor`.

    It is the program of the plain product. A call with scalars, C or another `out` runs a variant of that.
    """

    _is_contraction = False  # To the frameworks it is a program.

    def __init__(
        self, expr: Any, /, *operands: Any, constants: int | Iterable[int] | None = (), out: Any = None, **keywords: Any
    ) -> None:
        expression, operands = split_arguments((expr, *operands))
        with concerning(spell(expression)):
            call, (options, own) = _arguments(BlockCall(operands, out=out)), _split(keywords)
            fixed = positions_in("constants", () if constants is None else constants, len(operands))
            self._constants = {n: _constant(call.operands[n], n) for n in fixed}
            self._planned_call = call._replace(operands=tuple(map(_described, call.operands)))
            limit = parse_memory_limit(own.get("memory_limit"))
            self._tracing = BlockExpression(Contraction, expression, own), settled_options(options), limit
            self._variants: dict[Any, Program] = {}
            self._trace(self, call)

    def _trace(self, program: Program, arguments: BlockCall) -> Program:
        function, options, limit = self._tracing
        program._adopt(trace_function(function, arguments, {}, (), options, limit))
        return program

    @while_open
    def _variant(self, operands: Sequence[Any], alpha: Any, beta: Any, c: Any, out: Any) -> tuple[Program, BlockCall]:
        """Return the program of a call, and that program's arguments."""
        planned, given = self._planned_call, iter(operands)
        if len(operands) != (count := len(planned.operands) - len(self._constants)):
            raise InvalidValueError(f"the operation takes {count} operand(s), not {len(operands)}")
        operands = [self._constants[n] if n in self._constants else next(given) for n in range(len(planned.operands))]
        for position, operand in enumerate(operands):
            _check_structure(operand, planned.operands[position], position)
        call = _arguments(_with_addend(self._expression, BlockCall(tuple(operands), alpha, beta, c, out)))
        call = call._replace(out=call.out or planned.out)
        if call.out == planned.out and not call.is_scaled:
            return self, call
        leaves: list[Any] = []
        structure = flatten(call[1:], leaves)
        if (key := (structure, *[x.dtype for x in leaves if not is_scalar(x)])) not in self._variants:
            program = self._trace(Program.__new__(Program), call._replace(operands=planned.operands))
            self._variants.setdefault(key, program)
        return self._variants[key], call

    @checking_arguments
    def execute(  # type: ignore[override]
        self, *operands: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, out: Any = None, stream: Stream = None
    ) -> Any:
        program, arguments = self._variant(operands, alpha, beta, c, out)
        result = Program.execute(program, *arguments, out=out, stream=stream)
        return result if out is None else out

    @checking_arguments
    async def execute_async(
        self, *operands: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, out: Any = None, stream: Stream = None
    ) -> Any:
        program, arguments = self._variant(operands, alpha, beta, c, out)
        result = await Program.execute_async(program, *arguments, out=out, stream=stream)
        return result if out is None else out

    @checking_arguments
    def bind(
        self, *operands: Any, alpha: Any = 1, beta: Any = 0, c: Any = None, out: Any = None, stream: Stream = None
    ) -> BoundCall[Any]:
        program, arguments = self._variant(operands, alpha, beta, c, out)
        return Program.bind(program, *arguments, out=out, stream=stream)

    def execute_scaled(self, *_: Any, **__: Any) -> NoReturn:
        with concerning(self._expression):
            raise InvalidTypeError("a scaled result is for dense operands, and this operation has a BlockTensor")

    def __copy__(self) -> Self:
        other = super().__copy__()
        other._variants = {}
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        restore, arguments, public = super().__reduce__()
        own = {name: vars(self)[name] for name in ("_constants", "_planned_call", "_tracing")}
        return restore, arguments, (public or {}) | own | {"_variants": {}}

    def synchronize(self) -> None:
        super().synchronize()
        for variant in list(self._variants.values()):
            variant.synchronize()

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._constants = {}
            for variant in list(self._variants.values()):
                variant.close()
