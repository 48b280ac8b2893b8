"""The pieces of CUDA C++ that every kernel family shares. No text from the user reaches the source."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from tensorops.base.dtypes import DType, Number, arithmetic, number_as
from tensorops.base.layout import span
from tensorops.engines.decision import DeclinedError
from tensorops.problem.problem import Problem
from tensorops.scalar import formula as tree
from tensorops.scalar.formula import WORD_BYTES, Apply, Constant, Formula, Load, Parameter, Position, Reduce, Scale
from tensorops.scalar.function import Action, Conversion, Function, FunctionStep, Literal, constituents
from tensorops.scalar.operators import Binary, Structural

_C_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
    "float16": "Half",
    "bfloat16": "BFloat",
    "float32": "float",
    "float64": "double",
    "complex64": "Complex<float>",
    "complex128": "Complex<double>",
}


class EntryPoint(NamedTuple):
    """A kernel function, and how it is launched."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int = 0
    splits: int = 1
    """The second dimension of the grid."""
    geometry: bytes = b""
    """The second parameter of a generic kernel, which holds the extents and strides."""


@dataclass(frozen=True)
class KernelSource:
    """Kernels that run in turn. Each takes one `Arguments`."""

    source: str
    entries: tuple[EntryPoint, ...]
    workspace_bytes: int = 0
    geometry_bytes: int = 0


@cache
def c_type(dtype: DType) -> str:
    if dtype.names:
        return f"Pair<{c_type(dtype[0])}, {c_type(dtype[1])}>"
    if dtype.name not in _C_TYPES or not dtype.isnative:
        raise DeclinedError(f"GPUs have no {dtype}")
    return _C_TYPES[dtype.name]


@cache
def header(name: str) -> str:
    return (files(__package__) / f"{name}.cuh").read_text()


def preamble(problem: Problem) -> str:
    """The prelude, the operators that the formula uses, and the `Arguments` struct."""
    nodes = [node for node in tree.walk(problem.formula) if isinstance(node, Apply | Reduce)]
    operators = dict.fromkeys(operator for node in nodes for operator in constituents(node.operator))
    contracts = problem.product and len(problem.product.factors) == 2
    return "\n".join(
        [
            *map(header, ["prelude"] if contracts else ["prelude", "complex_functions", "catalogue"]),
            *map(_definition, operators),
            f"""
struct Arguments {{
    alignas(16) {c_type(problem.scalar_dtype)} scalar[{problem.scalar_count}];
    alignas(16) char* tensor[{len(problem.tensors)}];
    char* workspace;
}};
""",
        ]
    )


def _definition(operator: Action) -> str:
    if isinstance(operator, Function):
        return _function(operator)
    if isinstance(operator, Structural):
        return f"template <class... T> INLINE auto op_{operator}(T... x) {{ return {operator.cuda}; }}"
    parameters = "T x, T y" if isinstance(operator, Binary) else "T x"
    return f"template <class T> INLINE auto op_{operator}({parameters}) {{ return {operator.cuda}; }}"


def _function(function: Function) -> str:
    def held(dtype: DType) -> str:
        return c_type(arithmetic(dtype))

    def value(step: FunctionStep) -> str:
        arguments = ", ".join(f"v{place}" for place in step.arguments)
        if isinstance(step.action, Literal):
            return _by_bits(step.action.array)
        if isinstance(step.action, Conversion):
            return f"convert<{held(step.dtype)}>(convert<{c_type(step.dtype)}>({arguments}))"
        return f"op_{step.action}({arguments})"

    parameters = ", ".join(f"{held(dtype)} v{place}" for place, dtype in enumerate(function.parameters))
    steps = enumerate(function.steps, start=len(function.parameters))
    body = [
        *(f"const {held(step.dtype)} v{place} = {value(step)};" for place, step in steps),
        f"return v{function.result};",
    ]
    return f"INLINE {held(function.dtype)} op_{function}({parameters}) {{\n    {lines(body)}\n}}"


def _by_bits(value: np.ndarray) -> str:
    name = c_type(value.dtype)
    low, high = np.frombuffer(value.tobytes().ljust(2 * WORD_BYTES, b"\0"), np.uint64)
    return f"from_words<{name}>({low:#x}ull, {high:#x}ull)"


def constant(value: Number, dtype: DType) -> str:
    if isinstance(value, tuple):
        return f"paired({constant(value[0], dtype[0])}, {constant(value[1], dtype[1])})"
    plain = isinstance(value, int) and value in (0, 1)
    return f"convert<{c_type(dtype)}>({value:d})" if plain else _by_bits(number_as(value, dtype))


def _no_positions(_: Position) -> str:
    raise DeclinedError("this kernel does not know its coordinates")


def expression(
    problem: Problem,
    node: Formula,
    load: Callable[[int], str],
    total: str = "total",
    position: Callable[[Position], str] = _no_positions,
) -> str:
    """Write a formula as a C++ expression. It has no braces, so it can be part of a format string.

    `load` gives an operand's stored element, `total` stands for the `Reduce`, and `position` gives an integer.
    """

    def typed(argument: Formula, dtype: DType) -> str:
        text = expression(problem, argument, load, total, position)
        return text if problem.dtype_of(argument) == dtype else f"convert<{c_type(dtype)}>({text})"

    dtype = problem.dtype_of(node)
    match node:
        case Load(index, stated) if problem.inputs[index].dtype == (stated or problem.dtype) == dtype:
            return load(index)  # Needless conversions can double the compile time of an unrolled kernel.
        case Load(index, stated):
            return f"convert<{c_type(dtype)}>(convert<{c_type(stated or problem.dtype)}>({load(index)}))"
        case Constant(value):
            return constant(value, dtype)
        case Parameter(word, stated):
            words = (f"arguments.scalar[{n}]" for n in (word, word + (stated.itemsize > WORD_BYTES)))
            return f"convert<{c_type(dtype)}>(from_words<{c_type(stated)}>({', '.join(words)}))"
        case Position():
            return f"convert<{c_type(dtype)}>({position(node)})"
        case Reduce():
            return total
        case Scale(scalar, (argument,), zero):
            factor = f"convert<{c_type(dtype)}>(arguments.scalar[{scalar}])"
            scaled = f"scale({factor}, {typed(argument, dtype)})"
            return f"(equals({factor}, 0) ? {constant(zero, dtype)} : {scaled})" if zero else scaled
    assert isinstance(node, Apply)
    wanted = node.operator.signature([problem.dtype_of(argument) for argument in node.arguments]).arguments
    arguments = [typed(argument, arithmetic(own)) for argument, own in zip(node.arguments, wanted, strict=True)]
    if isinstance(node.operator, Binary):
        return reduce(lambda x, y: f"op_{node.operator}({x}, {y})", arguments)
    return f"op_{node.operator}({', '.join(arguments)})"


def identity(operator: Binary | Function, dtype: DType) -> str:
    """The value that a reduction starts from."""
    if operator.neutral is None:
        raise DeclinedError("its reduction has no value to start from")
    return constant(operator.neutral, dtype)


class Digit(NamedTuple):
    """One digit of a counter: it takes `size` values, each `step` further along `mode`."""

    mode: int
    size: int
    step: int


def counter_size(digits: Sequence[Digit]) -> int:
    return math.prod(digit.size for digit in digits)


class Indexing:
    """Index arithmetic with every extent and stride a constant, in 32 bits where that is enough."""

    def __init__(self, problem: Problem, largest_counter: int) -> None:
        spans = [*map(problem.span, problem.tensors), *(span(problem.extents, at.steps, 1) for at in problem.positions)]
        reach = max(abs(end) for ends in spans for end in ends)
        # Counters and the offsets of ragged tiles overshoot, so half the range is left free.
        self._suffix = "" if max(reach, largest_counter) < 2**30 else "ll"
        index, offset = ("unsigned long long", "long long") if self._suffix else ("unsigned", "int")
        self.declarations = f"using Index = {index};\nusing Offset = {offset};\n"

    def offset(self, counter: str, digits: Sequence[Digit], strides: Sequence[int]) -> str:
        """The sum of coordinate times stride, for a counter whose `digits` are given slowest first."""
        terms, below = [], 1
        for place, (mode, count, step) in reversed(list(enumerate(digits))):
            if strides[mode] and count > 1:
                value = counter if below == 1 else f"{counter} / {below}u{self._suffix}"
                value += f" % {count}u{self._suffix}" if place else ""
                terms.append(f"Offset({value}) * {step * strides[mode]}{self._suffix}")
            below *= count
        return " + ".join(terms) or "0"

    def coordinate(self, counter: str, digits: Sequence[Digit], mode: int) -> str:
        return self.offset(counter, digits, [int(other == mode) for other in range(1 + max(d.mode for d in digits))])

    def left_over(self, extents: Sequence[int], counter: str, digits: Sequence[Digit]) -> dict[str, str]:
        """For each mode that the tiles do not divide, write how much is left from a tile's origin, capped at a tile."""
        return {
            f"left{mode}": f"min(Offset({extents[mode]} - ({self.coordinate(counter, digits, mode)})), Offset({step}))"
            for mode, _, step in digits
            if extents[mode] % step
        }


def load_from(problem: Problem, index: int, address: str) -> str:
    access = problem.inputs[index]
    return f"load<{c_type(access.dtype)}, {int(access.is_regular)}>({address})"


def store_function(problem: Problem) -> str:
    """Name the C++ function that writes one element of the output. It takes the address and the value."""
    return f"store<{c_type(problem.output.dtype)}, {int(problem.output.is_regular)}>"


def stored_value(
    problem: Problem,
    load: Callable[[int], str],
    total: str = "total",
    position: Callable[[Position], str] = _no_positions,
) -> str:
    """Write the whole formula, converted to the type of the output."""
    return f"convert<{c_type(problem.output.dtype)}>({expression(problem, problem.formula, load, total, position)})"


def lines(statements: Iterable[str], indent: int = 1) -> str:
    return ("\n" + "    " * indent).join(statements)
