"""The text that is hashed into plan files, the keys of the plan store and the names of functions.

Users' files hold these hashes, so the text is a file format. It looks like the reprs of release 0.2.0 because it began
as those, but the names in it are only strings now: they stay when a class, a field or an enum is renamed. A new field
must add text only where it differs from its default.
"""

from collections.abc import Sequence
from functools import cache
from typing import assert_never

from tensorops.base.dtypes import DType, Number, is_bfloat16
from tensorops.base.forking import import_module
from tensorops.scalar.formula import Apply, Constant, Formula, Load, Parameter, Position, Reduce, Scale, Total
from tensorops.scalar.function import Conversion, Function, FunctionStep, Literal
from tensorops.scalar.operators import Operator
from tensorops.scalar.tracing import Captured, Trace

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


def function_name(
    parameters: Sequence[DType], steps: Sequence[FunctionStep], result: int, identity: Number | None
) -> str:
    """A C++ identifier that two functions share only if they compute the same."""
    step_texts = [
        f"Step(action={action_text(step.action)}, arguments={step.arguments}, dtype={dtype_text(step.dtype)})"
        for step in steps
    ]
    text = f"({tuple_text([*map(dtype_text, parameters)])}, {tuple_text(step_texts)}, {result}, {identity!r})"
    return f"function_{digest(text)[:24]}"


def formula_text(node: Formula) -> str:
    arguments = f"arguments={tuple_text([*map(formula_text, node.arguments)])}"
    match node:
        case Load():
            return f"Load(index={node.index}, dtype={dtype_text(node.dtype)}, {arguments})"
        case Apply():
            return f"Apply(operator={action_text(node.operator)}, {arguments})"
        case Scale():
            return f"Scale(scalar={node.scalar}, {arguments}, zero={node.zero!r})"
        case Reduce():
            multiply = None if node.multiply is None else action_text(node.multiply)
            return (
                f"Reduce(operator={action_text(node.operator)}, {arguments}, empty={node.empty!r}, "
                f"multiply={multiply}, extents={node.extents})"
            )
        case Constant():
            return f"Constant(value={node.value!r}, dtype={dtype_text(node.dtype)}, {arguments})"
        case Parameter():
            return f"Parameter(word={node.word}, dtype={dtype_text(node.dtype)}, {arguments})"
        case Position():
            return f"Position(steps={node.steps}, dtype={dtype_text(node.dtype)}, {arguments})"
        case Total():
            return "Total()"
    assert_never(node)


def action_text(action: Operator | Function | Conversion | Literal | Captured | Trace) -> str:
    match action:
        case Operator():
            return member_text(_GROUP_OF_OPERATOR.get(action, "Operator"), action.value)
        case Function():
            return action.name
        case Conversion():
            return f"Conversion(dtype={dtype_text(action.dtype)}, is_promotion={action.is_promotion})"
        case Literal():
            return f"Literal(bits={action.bits!r}, dtype={dtype_text(action.dtype)})"
        case Captured():
            return f"Captured(spelling={action.spelling!r})"
        case Trace():
            entries = [
                f"Entry(action={action_text(entry.action)}, arguments={entry.arguments}, is_python={entry.is_python})"
                for entry in action.ops
            ]
            return f"Recipe(arity={action.arity}, entries={tuple_text(entries)}, result={action.result})"
    assert_never(action)


def dtype_text(dtype: DType | None) -> str:
    if dtype is None or dtype.names or dtype.byteorder not in "=|":
        return repr(dtype)
    return _plain_dtype(dtype)


@cache
def _plain_dtype(dtype: DType) -> str:
    return "dtype(bfloat16)" if is_bfloat16(dtype) else f"dtype('{dtype.name}')"


def member_text(group: str, value: str) -> str:
    return f"<{group}.{value.upper()}: '{value}'>"


def tuple_text(items: Sequence[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def digest(text: str) -> str:
    return import_module("hashlib").sha256(text.encode()).hexdigest()
