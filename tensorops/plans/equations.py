"""A factored program as equations in the user's own names and labels."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

from tensorops.base.dtypes import DType
from tensorops.base.forking import import_module
from tensorops.base.sizes import format_size
from tensorops.compiler.memory import offsets_of
from tensorops.compiler.pipeline import Plan
from tensorops.compiler.programs.networks import network_of
from tensorops.compiler.programs.nodes import count_readers, modes_of
from tensorops.compiler.programs.pipeline import Equations
from tensorops.compiler.schedule import Step, Storage
from tensorops.ir.builder import ORDINARY, conjugations, function_of
from tensorops.ir.computation import BlockProduct, Cut, Einsum, Node, Operand, Padding, Reshape, Sum, Value, Window
from tensorops.ir.modes import ModeTable
from tensorops.paths import exhaustive
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.optimize import ask
from tensorops.paths.tree import Network, Tree
from tensorops.plans.explanation import Subject
from tensorops.plans.program_spec import Naming, ProgramSpec
from tensorops.problem.blocks import BlockProblem, BlockTable
from tensorops.scalar.formula import Reduce
from tensorops.scalar.function import Conversion, Function, Literal

_MOST_LINES, _WIDTH, _LONGEST_EXPRESSION = 400, 110, 300
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "mod": "%"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_BY_FLOPS = PathCostModel(1, 0.0, 1.0, 0.0, 0.0, True)

Labels = dict[int, str]


def program_subject(spec: ProgramSpec, equations: Equations, plan: Plan, dtype: DType) -> Subject:
    schedule, speller = plan.schedule, _Speller(equations, spec.naming)
    before = sum(count * flops_of(node, spec.table) for node, count in spec.as_written)
    peak = plan.executable.workspace_bytes + offsets_of(x.nbytes for x in schedule.buffers_in(Storage.FOLDED))[-1]
    lines = [
        f"  flops: {before:.3g} as written, with each product on its best path, and {schedule.flops:.3g} as planned",
        f"  peak memory, besides arguments, constants and results: {format_size(peak)}",
        *(
            f"  a loop of {loop.slices:,} slices, each of {len(loop.steps):,} steps at most"
            for loop in schedule.inner_loops
        ),
        "  equations, in which a label that only the right side has is summed:",
    ]
    written = list(itertools.islice(speller.lines(), _MOST_LINES + 1))
    lines += [*written[:_MOST_LINES], *["    and so on"] * (len(written) > _MOST_LINES), "  steps:"]
    return Subject(lines, speller.step, dtype, Network((), frozenset(), ()), ())


def flops_of(node: Node, table: ModeTable) -> int:
    weight = 4 if node.result.dtype.kind == "c" else 1
    if isinstance(node, BlockProduct):
        return node.table.flops(node.result.dtype)
    if isinstance(node, Einsum) and node.product:
        network = network_of(node, table)
        if len(node.operands) <= exhaustive.MOST_OPERANDS:
            tree = Tree(network, exhaustive.quickest_path(network, _BY_FLOPS) or ((0,),))
        else:
            tree = Tree(network, ask(import_module("opt_einsum").paths.greedy, network))
        steps = [(len(tree.children[n]) - (tree.spanned(n) == tree.modes[n]), tree.spanned(n)) for n in tree.steps]
        return weight * sum(operators * table.volume(modes) for operators, modes in steps)
    if isinstance(node, Sum):
        operators = len(node.terms) - 1 + sum(abs(term.coefficient) != 1 for term in node.terms)
    else:
        function = function_of(node)
        operators = sum(bool(step.arguments) for step in function.steps) if function else 0
    return weight * operators * table.volume(modes_of(node))


class _Speller:
    def __init__(self, equations: Equations, naming: Naming) -> None:
        self._computation, self._extents = equations.computation, equations.table.extents
        self._writers, self._readers = {x.result: x for x in self._computation.nodes}, count_readers(self._computation)
        short = {value: re.sub(r".*(?:\['(\w+)'\]|\.(\w+))$", r"\1\2", name) for value, name in naming.values.items()}
        taken = list(short.values())
        self._names = {x: name if taken.count(name) == 1 else naming.values[x] for x, name in short.items()}
        self._letters: dict[int, list[str]] = {}
        counted = [
            (count, extent, label) for extent, labels in naming.labels.items() for label, count in labels.items()
        ]
        for _, extent, label in sorted(counted, reverse=True):
            if not any(label in letters for letters in self._letters.values()):
                self._letters.setdefault(extent, []).append(label)
        for letters in self._letters.values():
            letters.sort()
        known = {label for _, _, label in counted}
        spare = itertools.chain(
            string.ascii_lowercase[8:], string.ascii_lowercase[:8], map("m{}".format, itertools.count())
        )
        self._spare = (letter for letter in spare if letter not in known)
        self._intermediates = map("X{}".format, itertools.count(1))

    def lines(self) -> Iterator[str]:
        within = {x.value for node in self._computation.nodes for x in node.operands if self._is_within(x.value, node)}
        for node in self._computation.nodes:
            if node.result not in within:
                labels = self._labelled(node.result.dimensions, {})
                terms = self._terms(node, labels)
                if node.result not in self._names:
                    self._names[node.result] = next(self._intermediates)
                line = f"    {self._tensor(node.result.operand, labels)} = {terms[0].removeprefix('+ ')}"
                for term in terms[1:]:
                    if len(line) + len(term) > _WIDTH:
                        yield line
                        line = " " * 7
                    line += f" {term}"
                yield line

    def step(self, step: Step) -> str:
        if isinstance(step.problem, BlockProblem):
            return _block_expression(step.problem.table)
        extents = {
            m: n for view in (*step.inputs, step.output) for m, n in zip(view.modes, view.layout.shape, strict=True)
        }
        modes = dict.fromkeys([*step.output.modes, *extents])
        labels = self._labelled([mode for mode in modes if mode < len(self._extents)], {})
        *inputs, output = (
            "".join(labels.get(mode, "_") for mode in view.modes) for view in (*step.inputs, step.output)
        )
        return f"{','.join(inputs)}->{output}"

    def _labelled(self, modes: Iterable[int], labels: Labels) -> Labels:
        """Add a label for each mode that has none: the first one of its extent that is not in use."""
        labels = dict(labels)
        for mode in modes:
            if mode not in labels:
                letters = self._letters.setdefault(self._extents[mode], [])
                if not (free := [letter for letter in letters if letter not in labels.values()]):
                    letters += (free := [next(self._spare)])
                labels[mode] = free[0]
        return labels

    def _is_within(self, value: Value, reader: Node) -> bool:
        """Whether a value is spelled out in its one reader's equation."""
        node = self._writers.get(value)
        if node is None or self._readers[value.number] > 1 or not isinstance(reader, Sum):
            return False
        is_copy = reader.result in self._computation.output_set
        return is_copy or (isinstance(node, Einsum) and node.product is not None)

    def _tensor(self, operand: Operand, labels: Labels) -> str:
        return self._names[operand.value] + (
            f"[{','.join(labels[mode] for mode in operand.modes)}]" if operand.modes else ""
        )

    def _terms(self, node: Node, labels: Labels) -> list[str]:
        """The right side of an equation. Each term starts with its sign."""
        if not isinstance(node, Sum):
            return [f"+ {self._work(node, labels)}"]
        terms = []
        for term in node.terms:
            value, modes = term.operand
            if self._is_within(value, node):
                inner = {own: labels[mode] for own, mode in zip(value.dimensions, modes, strict=True)}
                in_use = {-1 - number: label for number, label in enumerate(labels.values())}  # No mode is negative.
                texts = self._terms(self._writers[value], inner | in_use)
            else:
                texts = [f"+ {self._tensor(term.operand, labels)}"]
            number = term.coefficient
            sign, size = ("-", -number) if number.real < 0 and not number.imag else ("+", number)
            terms += texts if number == 1 else [f"{sign} {'' if size == 1 else f'{size:g} '}{texts[0][2:]}"]
        return terms

    def _work(self, node: Node, labels: Labels) -> str:
        match node:
            case Window((whole,), cuts):
                return self._part(self._names[whole.value], whole.modes, cuts, labels)
            case Padding((part,), _):
                return f"padded({self._names[part.value]})"
            case BlockProduct(operands, table):
                names = [self._names[operand.value] for operand in operands]
                return _block_step(table, names, node.result.dtype)
            case Reshape((operand,), order):
                own = self._labelled(order, {})
                return f"reshape({self._tensor(operand, own)} in the order {','.join(own[mode] for mode in order)})"
        assert isinstance(node, Einsum)
        labels = self._labelled(node.reduced_modes, labels)
        tensors = [self._tensor(operand, labels) for operand in node.operands]
        if function := function_of(node):
            return _expression(function, tensors)
        if node.product is None:
            return f"{node.body.operator}({tensors[0]})" if isinstance(node.body, Reduce) else "its own position"
        factors = [
            f"conj({x})" if conjugated else x for x, conjugated in zip(tensors, conjugations(node.product), strict=True)
        ]
        if node.product._replace(factors=()) == ORDINARY:
            return " ".join(factors)
        term = f"{node.product.multiply}({', '.join(factors)})" if factors[1:] else factors[0]
        return f"{node.product.reduction} over {','.join(labels[mode] for mode in node.reduced_modes)} of {term}"

    def _part(self, name: str, modes: Sequence[int], cuts: Sequence[Cut], labels: Labels) -> str:
        indices = {}
        for whole, start, step, part in cuts:
            moving = "" if part is None else f"{'' if step == 1 else step}{labels[part]}"
            indices[whole] = f"{moving}+{start}" if moving and start else moving or str(start)
        return f"{name}[{','.join(indices[mode] for mode in modes)}]"


def _block_expression(table: BlockTable) -> str:
    modes = dict.fromkeys(mode for tensor in table.tensors for mode in tensor.modes)
    letters = dict(zip(modes, itertools.chain(string.ascii_letters, map(chr, itertools.count(192))), strict=False))
    *inputs, output = ("".join(map(letters.__getitem__, tensor.modes)) for tensor in table.tensors)
    return f"{','.join(inputs)}->{output}"


def _block_step(table: BlockTable, names: Sequence[str], dtype: DType) -> str:
    factors = [f"conj({name})" if conj else name for name, conj in zip(names, table.conjugated, strict=True)]
    *given, made = (f"{len(tensor.structure):,}" for tensor in table.tensors)
    return (
        f"{_block_expression(table)} of {' and '.join(factors)}: {' and '.join(given)} blocks give {made} in "
        f"{len(table.extents):,} products, with {table.flops(dtype):.3g} flops against "
        f"{Decimal(table.flops(dtype, table.dense_points)):.3g} if dense"
    )


def _expression(function: Function, arguments: Sequence[str]) -> str:
    texts = list(arguments)
    for action, places, _ in function.steps:
        own = [texts[place] for place in places]
        if isinstance(action, Literal):
            text = f"{action.array.item():g}"
        elif isinstance(action, Conversion):
            text = own[0] if action.is_promotion else f"{action.dtype}({own[0]})"
        else:
            text = f"({own[0]} {_INFIX[action]} {own[1]})" if action in _INFIX else f"{action}({', '.join(own)})"
        texts.append(text if len(text) <= _LONGEST_EXPRESSION else f"{text[:_LONGEST_EXPRESSION]}...")
    is_bracketed = bool(function.steps) and function.steps[-1].action in _INFIX and texts[function.result][-1] == ")"
    return texts[function.result][1:-1] if is_bracketed else texts[function.result]
