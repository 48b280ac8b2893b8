"""The text that is hashed into plan files, the keys of the plan store and the names of functions.

Users' files hold these hashes, so the text is a file format. It looks like the reprs of release 0.2.0 because it began
as those, but the names in it are only strings now: they stay when a class, a field or an enum is renamed. A new field
must add text only where it differs from its default.
"""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import assert_never

from tensorops.problem.dtypes import BFLOAT16, DType
from tensorops.problem.formula import Apply, Constant, Load, Node, Parameter, Position, Reduce, Scale
from tensorops.problem.function import Conversion, Function, Literal
from tensorops.problem.operators import Operator
from tensorops.problem.options import Options, Workspace
from tensorops.problem.problem import Access, Problem
from tensorops.problem.semirings import Algebra
from tensorops.problem.sizes import Share
from tensorops.problem.tracing import Captured, Recipe

_OPERATOR_GROUPS = {
    "UnaryOperator": """identity sqrt relu conj rcp sigmoid tanh exp log abs neg sin cos tan sinh cosh asin acos atan
        asinh acosh atanh ceil floor mish swish soft_plus soft_sign log10 cbrt sign round trunc square erf erfc
        isfinite not""",
    "BinaryOperator": "add mul max min sub div mod pow safe_div logaddexp eq ne lt le gt ge and or xor",
    "UnnamedUnary": "exp2 expm1 log2 log1p fabs rint reciprocal real imag isnan isinf signbit invert bitwise_count",
    "UnnamedBinary": """atan2 hypot copysign fmax fmin fmod floor_divide bitwise_and bitwise_or bitwise_xor left_shift
        right_shift argmax argmin""",
    "Structural": "where pair first second",
}
_GROUP_OF_OPERATOR = {name: group for group, names in _OPERATOR_GROUPS.items() for name in names.split()}
_KEY_VERSION = "0.2.0"
"""It stands in every key whatever the release, so that an upgrade keeps the store."""


def function_name(function: Function) -> str:
    """A C++ identifier that two functions share only if they compute the same."""
    steps = [
        f"Step(action={_action(step.action)}, arguments={step.arguments}, dtype={_dtype(step.dtype)})"
        for step in function.steps
    ]
    parameters = _tuple([_dtype(dtype) for dtype in function.parameters])
    return f"function_{_digest(f'({parameters}, {_tuple(steps)}, {function.result}, {function.identity!r})')[:24]}"


def traced_name(traced: Recipe | Algebra) -> str:
    """What a plan file calls a traced function, or a semiring of the user's own."""
    if isinstance(traced, Recipe):
        text = _action(traced)
    else:
        text = f"Algebra(add={_action(traced.add)}, multiply={_action(traced.multiply)}, identity={traced.identity!r})"
    return f"function {_digest(text)[:16]}"


def problem_text(problem: Problem) -> str:
    return (
        f"Problem(extents={problem.extents}, kept={problem.kept}, inputs={_tuple([*map(_access, problem.inputs)])}, "
        f"output={_access(problem.output)}, formula={_node(problem.formula)}, dtype={_dtype(problem.dtype)})"
    )


def network_text(
    terms: Iterable[Iterable[int]],
    output: Iterable[int],
    extents: Iterable[int],
    constants: Iterable[int],
    dtype: DType,
    memory_limit: Share | int | None,
) -> str:
    modes = f"{[sorted(term) for term in terms]}, {sorted(output)}"
    return f"({modes}, {tuple(extents)}, {sorted(constants)}, {_dtype(dtype)}, {_size(memory_limit)})"


def store_key(subject: str, options: Options, device_model: str, libraries: Mapping[str, str]) -> str:
    """The key for a `subject`, which is the text of a problem or of a network."""
    engine = _member("Engine", options.required_engine.value) if options.required_engine else None
    precision, algorithm = _member("Precision", options.precision.value), _member("Algorithm", options.algorithm.value)
    environment = {"device": device_model, "tensorops": _KEY_VERSION, **libraries}
    return (
        f"({subject}, ({precision}, {engine}, {algorithm}, {options.jit}, {_size(options.workspace)}), {environment})"
    )


def _access(access: Access) -> str:
    return f"Access(dtype={_dtype(access.dtype)}, strides={access.strides}, alignment={access.alignment})"


def _node(node: Node) -> str:
    arguments = f"arguments={_tuple([*map(_node, node.arguments)])}"
    match node:
        case Load():
            return f"Load(index={node.index}, dtype={_dtype(node.dtype)}, {arguments})"
        case Apply():
            return f"Apply(operator={_action(node.operator)}, {arguments})"
        case Scale():
            return f"Scale(scalar={node.scalar}, {arguments}, zero={node.zero!r})"
        case Reduce():
            multiply = None if node.multiply is None else _action(node.multiply)
            return (
                f"Reduce(operator={_action(node.operator)}, {arguments}, empty={node.empty!r}, "
                f"multiply={multiply}, extents={node.extents})"
            )
        case Constant():
            return f"Constant(value={node.value!r}, dtype={_dtype(node.dtype)}, {arguments})"
        case Parameter():
            return f"Parameter(word={node.word}, dtype={_dtype(node.dtype)}, {arguments})"
        case Position():
            return f"Position(steps={node.steps}, dtype={_dtype(node.dtype)}, {arguments})"
    assert_never(node)


def _action(action: Operator | Function | Conversion | Literal | Captured | Recipe) -> str:
    match action:
        case Operator():
            return _member(_GROUP_OF_OPERATOR.get(action, "Operator"), action.value)
        case Function():
            return action.name
        case Conversion():
            return f"Conversion(dtype={_dtype(action.dtype)}, is_promotion={action.is_promotion})"
        case Literal():
            return f"Literal(bits={action.bits!r}, dtype={_dtype(action.dtype)})"
        case Captured():
            return f"Captured(spelling={action.spelling!r})"
        case Recipe():
            entries = [
                f"Entry(action={_action(entry.action)}, arguments={entry.arguments}, is_python={entry.is_python})"
                for entry in action.entries
            ]
            return f"Recipe(arity={action.arity}, entries={_tuple(entries)}, result={action.result})"
    assert_never(action)


def _size(size: Workspace | Share | int | None) -> str:
    if isinstance(size, Workspace):
        return _member("Workspace", size.value)
    return f"Share(fraction={size.fraction!r})" if isinstance(size, Share) else str(size)


def _dtype(dtype: DType | None) -> str:
    if dtype is None or dtype.names or dtype.byteorder not in "=|":
        return repr(dtype)
    return _plain_dtype(dtype)


@cache
def _plain_dtype(dtype: DType) -> str:
    return "dtype(bfloat16)" if dtype == BFLOAT16 else f"dtype('{dtype.name}')"


def _member(group: str, value: str) -> str:
    return f"<{group}.{value.upper()}: '{value}'>"


def _tuple(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
