"""The pass that splits a contraction into the steps of its tree, and settles each intermediate's axes and dtype."""

from collections.abc import Sequence
from dataclasses import replace

from tensorops.base import dtypes
from tensorops.base.dtypes import DType
from tensorops.base.layout import Layout, slowest_first
from tensorops.base.options import Engine, Options, Precision, Workspace
from tensorops.compiler.layout_costs import Order
from tensorops.compiler.layouts import choose_orders
from tensorops.compiler.target import Target
from tensorops.ir.computation import Computation, Einsum, Node, Operand, Sum, Value
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Tree, volume
from tensorops.scalar.formula import Factor, Product
from tensorops.scalar.operators import UnaryOperator

_HEAVY_POINTS, _HEAVY_REUSE = 2**27, 16
"""A step gains from tensor cores if it has this many multiply-adds, and this many for each element it reads."""


def order(computation: Computation, target: Target, tree: Tree, slicing: Slicing, folded: Sequence[int]) -> Computation:
    """`folded` lists the steps that constants settle. They are no longer among the tree's steps, and come first."""
    contraction, scaling = computation.nodes
    assert isinstance(contraction, Einsum)
    assert isinstance(scaling, Sum)
    is_backward, is_strict = bool(target.signature.wanted), target.options.precision is Precision.STRICT
    if len(tree.children) == 1 and not target.needs_loop(slicing) and not is_backward:
        dtype = dtypes.arithmetic(contraction.dtype) if is_strict else contraction.dtype
        return replace(computation, nodes=(replace(contraction, dtype=dtype), scaling))
    product, layouts = contraction.product, target.layouts_of(computation)
    assert product is not None
    factors = {n: (operand, product.factors[n].operator) for n, operand in enumerate(contraction.operands)}
    empty = [factor for factor in factors.values() if 0 in layouts[factor[0].value.number].shape]
    if empty and not is_backward:  # The result is the sum of nothing, whatever the other operands hold.
        return replace(
            computation, nodes=(product_node(product, empty[:1], contraction.result, contraction.dtype), scaling)
        )

    steps = [*folded, *tree.steps]
    if target.is_generic:
        orders = {step: tuple(sorted(tree.modes[step])) for step in steps}
    else:
        fixed = {n: _order_of(one, layouts[one.value.number]) for n, one in enumerate(contraction.operands)}
        fixed[tree.root] = _order_of(scaling.result.operand, target.signature.result)
        orders = choose_orders(tree.with_steps(steps), slicing.extents, fixed, target.cost_model)
    if is_backward and len(tree.children) == 1 and not is_strict:
        in_halves = {tree.root}  # As in the forward pass, a single step reads half-precision operands as they are.
    else:
        in_halves = {step for step in steps if _runs_in_halves(contraction, target, tree, step, slicing.extents)}
    stored_in_halves = in_halves.union(*(tree.children[step] for step in in_halves)) - {tree.root}
    rounds_products = False
    if contraction.dtype == dtypes.FLOAT16 and _keeps_float16_wide(target.options):
        # An intermediate could overflow where the result would not, so it stays wide, and TF32 gives the same digits.
        on_operands = {step for step in in_halves if factors.keys() >= set(tree.children[step])}
        rounds_products = len(tree.children) > 1 and bool(in_halves if is_backward else in_halves - on_operands)
        in_halves, stored_in_halves = on_operands, set()

    nodes, numbers, wide = list[Node](), computation.unused_numbers(), dtypes.arithmetic(contraction.dtype)
    for step in steps:
        result = Value(next(numbers), contraction.dtype if step in stored_in_halves else wide, orders[step])
        dtype = contraction.dtype if step in in_halves else wide
        nodes.append(product_node(product, [factors[child] for child in tree.children[step]], result, dtype))
        factors[step] = result.operand, UnaryOperator.IDENTITY
    terms = (scaling.terms[0]._replace(operand=factors[tree.root][0]), *scaling.terms[1:])
    constants = computation.constants.union(node.result.number for node in nodes[: len(folded)])
    nodes.append(replace(scaling, terms=terms))
    return replace(computation, nodes=tuple(nodes), constants=constants, rounds_products=rounds_products)


def product_node(
    like: Product, factors: Sequence[tuple[Operand, UnaryOperator]], result: Value, dtype: DType
) -> Einsum:
    """A sum of products in the same semiring as `like`. Each factor is an operand and the operator applied to it."""
    product = like._replace(factors=tuple(Factor(position, operator) for position, (_, operator) in enumerate(factors)))
    return Einsum(tuple(operand for operand, _ in factors), product.body, result, dtype)


def _order_of(operand: Operand, layout: Layout) -> Order:
    return tuple(
        dict.fromkeys(operand.modes[axis] for axis in slowest_first(layout.strides) if layout.shape[axis] != 1)
    )


def _keeps_float16_wide(options: Options) -> bool:
    """The libraries multiply a float16 operand by a float32 one only through copies, which take workspace."""
    is_cramped = options.required_engine in (Engine.CUTENSOR, Engine.GEMM) and options.workspace not in (
        Workspace.DEFAULT,
        Workspace.MAX,
    )
    return options.precision is not Precision.FP16 and not is_cramped


def _runs_in_halves(contraction: Einsum, target: Target, tree: Tree, step: int, extents: Sequence[int]) -> bool:
    """Whether a step of a half-precision network gains so much from tensor cores that its factors are rounded."""
    is_scaled = target.signature.form.is_scaled
    if not dtypes.is_half(contraction.dtype) or is_scaled or (contraction.product and contraction.product.multiply):
        return False
    if target.options.precision is not Precision.FULL:
        return target.options.reduced_precision
    largest = max(volume(tree.modes[tensor], extents) for tensor in (step, *tree.children[step]))
    is_heavy = volume(tree.spanned(step), extents) >= max(_HEAVY_POINTS, _HEAVY_REUSE * largest)
    return is_heavy and not target.cost_model.on_host
