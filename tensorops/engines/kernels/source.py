"""The pieces of CUDA C++ that every kernel family shares. Only numbers and our own names reach the source."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, reduce
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from tensorops.engines.candidate import DeclinedError
from tensorops.problem import formula as tree
from tensorops.problem.dtypes import DType
from tensorops.problem.formula import Apply, Constant, Load, Node, Reduce, Scale
from tensorops.problem.operators import BinaryOperator, Operator
from tensorops.problem.problem import Problem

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


class Entry(NamedTuple):
    """A kernel function, and how it is launched."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int = 0


@dataclass(frozen=True)
class Program:
    """Kernels that run in turn. Each takes one `Arguments`."""

    source: str
    entries: tuple[Entry, ...]
    workspace_bytes: int = 0


def c_type(dtype: DType) -> str:
    if dtype.name not in _C_TYPES or not dtype.isnative:
        raise DeclinedError(f"GPUs have no {dtype}")
    return _C_TYPES[dtype.name]


@cache
def header(name: str) -> str:
    return (files(__package__) / f"{name}.cuh").read_text()


def preamble(problem: Problem) -> str:
    """The prelude, the operators that the formula uses, and the `Arguments` struct."""
    operators = dict.fromkeys(node.operator for node in tree.walk(problem.formula) if isinstance(node, Apply | Reduce))
    elementary = problem.dtype.kind == "c" and any("i" not in operator.kinds for operator in operators)
    return "\n".join(
        [
            header("prelude"),
            header("complex_functions") if elementary else "",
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


def _definition(operator: Operator) -> str:
    parameters = "T x, T y" if isinstance(operator, BinaryOperator) else "T x"
    return f"template <class T> INLINE auto op_{operator}({parameters}) {{ return {operator.cuda}; }}"


def expression(problem: Problem, node: Node, load: Callable[[int], str], total: str = "total") -> str:
    """A formula in C++. `load` gives an operand's stored element, and `total` stands for the `Reduce`."""

    def typed(argument: Node, dtype: DType) -> str:
        text = expression(problem, argument, load, total)
        return text if problem.dtype_of(argument) == dtype else f"convert<{c_type(dtype)}>({text})"

    dtype = problem.dtype_of(node)
    match node:
        case Load(index):
            return f"convert<{c_type(dtype)}>(convert<{c_type(problem.dtype)}>({load(index)}))"
        case Constant(value):
            return f"convert<{c_type(dtype)}>({value})"
        case Reduce():
            return total
        case Scale(scalar, (argument,)):
            return f"scale(convert<{c_type(dtype)}>(arguments.scalar[{scalar}]), {typed(argument, dtype)})"
        case Apply(operator, (argument,)):
            return f"op_{operator}({expression(problem, argument, load, total)})"
    return reduce(lambda x, y: f"op_{node.operator}({x}, {y})", (typed(argument, dtype) for argument in node.arguments))


def identity(operator: BinaryOperator, dtype: DType) -> str:
    """The value that a reduction starts from."""
    if operator.identity is not None or dtype.kind == "b":
        return f"convert<{c_type(dtype)}>({operator.identity or int(operator is BinaryOperator.MIN)})"
    lowest = operator is BinaryOperator.MAX
    if dtype.kind in "iu":
        return f"convert<{c_type(dtype)}>({(np.iinfo(dtype).min if lowest else np.iinfo(dtype).max) % 2**64}ull)"
    infinity = f"{'-' if lowest else ''}__int_as_float(0x7f800000)"
    return f"{c_type(dtype)}({infinity}, {infinity})" if dtype.kind == "c" else f"{c_type(dtype)}({infinity})"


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
        reach = max(abs(end) for access in problem.tensors for end in problem.span(access))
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


def load_from(problem: Problem, index: int, address: str) -> str:
    access = problem.inputs[index]
    return f"load<{c_type(access.dtype)}, {int(access.is_regular)}>({address})"


def stored_value(problem: Problem, load: Callable[[int], str], total: str = "total") -> str:
    """The whole formula, in the type of the output."""
    return f"convert<{c_type(problem.output.dtype)}>({expression(problem, problem.formula, load, total)})"


def lines(statements: Iterable[str], indent: int = 1) -> str:
    return ("\n" + "    " * indent).join(statements)
