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
from tensorops.api.tracing.blocks import Like, flat, record_blocks, record_move
from tensorops.api.tracing.function import trace_function
from tensorops.api.tracing.structure import flatten, is_scalar
from tensorops.api.tracing.trace import UntraceableError
from tensorops.api.tracing.tracer import TracedArray
from tensorops.base.bounded_cache import BoundedCache
from tensorops.base.errors import InvalidTypeError, InvalidValueError, concerning
from tensorops.base.options import Options, parse_memory_limit
from tensorops.base.spec import TensorSpec
from tensorops.ir.notation import Subscripts, spell, split_arguments
from tensorops.paths.tree import Path
from tensorops.runtime.arrays import as_operand, layout_of, library_of
from tensorops.runtime.recording import open_traces, traceable_among

_EXPRESSIONS_KEPT, _PATHS_KEPT = 128, 256
_OPTIONS = set(vars(Options()))

_functions = BoundedCache[CompiledFunction](_EXPRESSIONS_KEPT)
compiled_functions.add(_functions)

moved = CompiledFunction(record_move, None, {})


class _Recording:
    """The function that is traced for one expression and its keywords."""

    paths: BoundedCache[Path] | None = None
    """Only functions reuse paths. An operation's plan file must not depend on the calls before it."""

    def __init__(self, kind: Any, expression: str | Subscripts, keywords: Mapping[str, Any]) -> None:
        self.__name__, self.options = spell(expression), {name: x for name, x in keywords.items() if name in _OPTIONS}
        self.memory_limit = keywords.get("memory_limit")
        self._call = kind, expression, {name: x for name, x in keywords.items() if name not in _OPTIONS}

    def __call__(self, operands: Sequence[Any], scalars: Sequence[Any], out: Like | None) -> Any:
        tracer: Any = traceable_among(*map(flat, operands))
        return record_blocks(tracer, *self._call, operands, scalars, out, self.paths)


def _program_arguments(inputs: Sequence[Any], scalars: Sequence[Any], out: Any) -> tuple[Any, ...]:
    """A program is traced anew for each integer, so any scalar but 1 becomes a float."""
    arrays = [x if isinstance(x, BlockTensor) or library_of(x) else as_operand(x, n) for n, x in enumerate(inputs)]
    numbers = [float(x) if isinstance(x, int) and x != 1 else x for x in scalars]
    return tuple(arrays), tuple(numbers), None if out is None else Like.of(out)


def _program_for(
    kind: Any, expression: str | Subscripts, keywords: Mapping[str, Any], arguments: tuple[Any, ...]
) -> tuple[Program, list[Any]]:
    settings = hashable_keywords(keywords)
    if settings is None or (function := _functions.get((kind, expression, settings))) is None:
        recording = _Recording(kind, expression, keywords)
        recording.paths = BoundedCache(_PATHS_KEPT)
        function = CompiledFunction(recording, recording.memory_limit, recording.options)
        function = function if settings is None else _functions.add((kind, expression, settings), function)
    leaves: list[Any] = []
    return function._program_for(arguments, {}, flatten(arguments, leaves), leaves), leaves


def run(
    kind: Any,
    expression: str | Subscripts,
    inputs: Sequence[Any],
    scalars: Sequence[Any],
    out: Any,
    stream: Stream,
    keywords: Mapping[str, Any],
) -> Any:
    """Run or record a function's call. The last of the `inputs` is C if there are two `scalars`."""
    with concerning(spell(expression)):
        if open_traces and isinstance(tracer := traceable_among(*map(flat, (*inputs, out)), *scalars), TracedArray):
            if stream is not None:
                raise UntraceableError("a call in it names a stream", "give the stream to the whole program")
            return record_blocks(tracer, kind, expression, keywords, inputs, scalars, out)
        program, leaves = _program_for(kind, expression, keywords, _program_arguments(inputs, scalars, out))
        result = program._execute_leaves(leaves, None if out is None else [flat(out)], stream)
        return result if out is None else out


async def run_async(
    kind: Any,
    expression: str | Subscripts,
    inputs: Sequence[Any],
    scalars: Sequence[Any],
    out: Any,
    stream: Stream,
    keywords: Mapping[str, Any],
) -> Any:
    arguments = _program_arguments(inputs, scalars, out)
    result = await _program_for(kind, expression, keywords, arguments)[0].execute_async(
        *arguments, out=out, stream=stream
    )
    return result if out is None else out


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
            arrays, _, self._like = _program_arguments(operands, (), out)
            fixed = positions_in("constants", () if constants is None else constants, len(arrays))
            self._constants = {n: copy.deepcopy(arrays[n]) for n in fixed}
            self._recording, self._operands = (
                _Recording(Contraction, expression, keywords),
                tuple(map(_described, arrays)),
            )
            self._options, self._variants = settled_options(self._recording.options), dict[Any, Program]()
            self._trace(self, (arrays, (1,), self._like))

    def _trace(self, program: Program, arguments: Sequence[Any]) -> Program:
        limit = parse_memory_limit(self._recording.memory_limit)
        program._adopt(trace_function(self._recording, arguments, {}, (), self._options, limit))
        return program

    @while_open
    def _variant(self, operands: Sequence[Any], alpha: Any, beta: Any, c: Any, out: Any) -> tuple[Program, Any]:
        """Return the program of a call, and that program's arguments."""
        count, given = len(self._operands), iter(operands)
        if len(operands) != count - len(self._constants):
            raise InvalidValueError(
                f"the operation takes {count - len(self._constants)} operand(s), not {len(operands)}"
            )
        operands = [self._constants[n] if n in self._constants else next(given) for n in range(count)]
        inputs, scalars, like = _program_arguments(*with_addend(self._expression, operands, alpha, beta, c, out), out)
        like = like or self._like
        if like == self._like and len(scalars) == 1 and type(scalars[0]) is int:
            return self, (inputs, scalars, like)
        leaves: list[Any] = []
        structure = flatten((inputs[count:], scalars, like), leaves)
        if (key := (structure, *[x.dtype for x in leaves if not is_scalar(x)])) not in self._variants:
            described = (*self._operands, *inputs[count:]), scalars, like
            self._variants.setdefault(key, self._trace(Program.__new__(Program), described))
        return self._variants[key], (inputs, scalars, like)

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
        own = {name: vars(self)[name] for name in ("_like", "_constants", "_recording", "_operands", "_options")}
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
