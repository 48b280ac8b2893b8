"""The text by which a plan file knows its program. It is a file format, as `scalar.stored_text` explains."""

from collections.abc import Iterable, Sequence

from tensorops.ir.computation import BlockProduct, Computation, Einsum, Node, Padding, Reshape, Sum, Value, Window
from tensorops.scalar.stored_text import digest, dtype_text, formula_text


def computation_digest(computation: Computation, extents: Sequence[int]) -> str:
    """The same for two traces that differ only in their labels, their names or their dead work."""
    places = {
        value.number: place for place, value in enumerate((*computation.inputs, *(x.result for x in computation.nodes)))
    }

    def value_text(value: Value) -> str:
        return f"{dtype_text(value.dtype)}{[extents[mode] for mode in value.dimensions]}"

    lines = [f"{value_text(value)} constant={value.number in computation.constants}" for value in computation.inputs]
    for node in computation.nodes:
        names: dict[int, int] = {}
        operands = [(places[value.number], _numbered(modes, names)) for value, modes in node.operands]
        lines.append(
            f"{value_text(node.result)}{_numbered(node.result.dimensions, names)} {operands} {_work(node, names)}"
        )
    lines += [f"{value_text(value)} {places.get(value.number)}" for value in computation.outputs]
    return digest("\n".join(lines))[:32]


def _numbered(modes: Iterable[int], names: dict[int, int]) -> list[int]:
    return [names.setdefault(mode, len(names)) for mode in modes]


def _work(node: Node, names: dict[int, int]) -> str:
    match node:
        case Einsum():
            return f"einsum {dtype_text(node.dtype)} {formula_text(node.formula)}"
        case BlockProduct(_, table):
            return table.text
        case Sum():
            return f"sum {[complex(term.coefficient) for term in node.terms]}"
        case Window(_, cuts) | Padding(_, cuts):
            parts = [
                (names[cut.whole], cut.start, cut.step, None if cut.part is None else names[cut.part]) for cut in cuts
            ]
            return f"{'window' if isinstance(node, Window) else 'padding'} {parts}"
    assert isinstance(node, Reshape)
    return f"reshape {_numbered(node.order, names)}"
