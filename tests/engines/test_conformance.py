"""Random problems through every engine and every candidate, against the oracle."""

import contextlib

import numpy as np
import pytest

import tensorops as to
from tensorops.engines import cpu
from tests.support import cases
from tests.support.candidates import each_candidate
from tests.support.cases import pick
from tests.support.effort import treat_small_problems_as_large
from tests.support.oracle import (
    BINARY,
    INEXACT,
    UNARY,
    aligned,
    assert_close,
    check_contraction,
    is_exact,
    promoted,
    widened,
)


@pytest.fixture(autouse=True)
def small_problems_count_as_large(backend, seed, monkeypatch):
    """They then meet all the tiling, packing and threads, and any kernel that the searches can find."""
    if backend.device != "cpu":
        from tensorops.engines import gemm, kernels

        monkeypatch.setattr(gemm, "SMALLEST_POINTS", 0)
        monkeypatch.setattr(kernels, "SMALLEST_TILED_POINTS", 0)
        monkeypatch.setattr(kernels, "NEAR_LOWER_BOUND", 0)
        monkeypatch.setattr(kernels, "PRUNING_RATIO", np.inf)
        treat_small_problems_as_large(backend, monkeypatch, seed)
    monkeypatch.setattr(cpu, "FOOTPRINTS", (2**28, 2**13, 2**11))
    monkeypatch.setattr(cpu, "SMALL_PROBLEM_POINTS", 0)


@contextlib.contextmanager
def explained(operation):
    with operation:
        try:
            yield operation
        except AssertionError as error:
            error.add_note(str(operation.explain()))
            raise


def poisoned(rng, shape, dtype):
    """An `out` of any layout that shows if an element is left unwritten, or is read."""
    out = cases.view(rng, shape, dtype, writable=True)
    if not is_exact(dtype):
        out[...] = np.nan
    return out


def check_random_contraction(backend, rng, expr, operands):
    dtype = promoted(operands)
    shape = np.einsum(expr, *(np.broadcast_to(False, operand.shape) for operand in operands)).shape
    conj = [position for position in range(len(operands)) if rng.random() < 0.2]
    alpha, beta = cases.scalar(rng, dtype), cases.scalar(rng, dtype) * (rng.random() < 0.4)
    c = cases.view(rng, shape, dtype, writable=True)
    role = pick(rng, ["c is out", "c apart", "no out"])
    out = c if role == "c is out" and beta else poisoned(rng, shape, dtype)
    placed = [backend.put(operand) for operand in operands]
    for _ in each_candidate():
        target = None if role == "no out" else backend.put(copied(out))
        addend = None if role == "c is out" else backend.put(c)
        with explained(to.Contraction(expr, *placed, conj=conj, out=target)) as operation:
            result = operation.execute(*placed, alpha=alpha, beta=beta, c=addend, out=target)
            assert target is None or result is target
            check_contraction(backend.get(result), expr, operands, dtype, alpha, beta, c, conj, ulps=8 * len(operands))


def copied(array):
    """A copy with the same strides and alignment."""
    owner = array if array.base is None else array.base
    offset = array.ctypes.data - owner.ctypes.data
    return np.ndarray(array.shape, array.dtype, owner.copy("K").ravel("K").view(np.uint8), offset, array.strides)


@pytest.mark.parametrize("seed", range(300))
def test_any_contraction(backend, seed):
    rng = np.random.default_rng([1, seed])
    expr, shapes = cases.equation(rng, pick(rng, [1, 2, 2, 2, 2, 3, 4]))
    dtypes = cases.operand_dtypes(rng, len(shapes))
    operands = [cases.view(rng, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    check_random_contraction(backend, rng, expr, operands)


@pytest.mark.parametrize("seed", range(140))
def test_matrix_like_contraction(backend, seed):
    rng = np.random.default_rng([2, seed])
    labels = iter("abcdefgh")
    batch, rows, columns, inner = ([next(labels) for _ in range(rng.integers(low, 3))] for low in (0, 0, 1, 1))
    count = len(batch + rows + columns + inner)
    extents = {label: int(rng.integers(2, 2 + 200_000 ** (1 / max(count, 3)))) for label in "abcdefgh"}
    if seed % 2:  # Extents that allow wide accesses.
        extents = {label: max(2, extent // 4 * 4) for label, extent in extents.items()}
    a, b, d = (
        "".join(rng.permutation(modes))
        for modes in (batch + rows + inner, batch + columns + inner, batch + rows + columns)
    )
    dtype, kind = pick(rng, INEXACT), pick(rng, ["packed", "packed", None])
    operands = [cases.view(rng, [extents[label] for label in term], dtype, kind) for term in (a, b)]
    check_random_contraction(backend, rng, f"{a},{b}->{d}", operands)


def total_operator(rng, dtype):
    """An operator that is defined and well conditioned on all of the test data."""
    names = {"b": ["abs"], "c": ["conj", "neg"], "i": ["neg", "abs", "relu"], "u": ["neg", "floor"]}
    return pick(rng, ["identity", pick(rng, names.get(dtype.kind, ["tanh", "abs", "relu", "soft_sign", "ceil"]))])


def scaled(scalar, operator, array, dtype):
    value = UNARY[operator](widened(array, dtype))
    return np.asarray(value * (np.array(scalar).astype(dtype) if is_exact(dtype) else scalar))


@pytest.mark.parametrize("seed", range(120))
def test_any_elementwise_operation(backend, seed):
    rng, count = np.random.default_rng([3, seed]), 1 + seed % 3
    expr, shapes = cases.equation(rng, count, keep_all=True)
    dtypes = cases.operand_dtypes(rng, count)
    if seed % 2:  # The last operand shaped like the result, as cuTENSOR wants it.
        inputs, output = expr.split("->")
        whole = np.einsum(expr, *(np.broadcast_to(False, shape) for shape in shapes)).shape
        if count > 1:
            expr, shapes = f"{inputs.rpartition(',')[0]},{output}->{output}", [*shapes[:-1], whole]
    kind = "packed" if seed % 2 else None
    operands = [cases.view(rng, shape, dtype, kind) for shape, dtype in zip(shapes, dtypes, strict=True)]
    dtype = promoted(operands)
    unary = [total_operator(rng, dtype) for _ in operands]
    scalars = [cases.scalar(rng, dtype) for _ in operands]
    inner, outer = (pick(rng, ["add", "mul"] if dtype.kind == "c" else list(BINARY)) for _ in range(2))
    nest, labels = pick(rng, ["left", "right"]), expr.replace("->", ",").split(",")
    with np.errstate(all="ignore"):
        terms = [scaled(scalars[n], unary[n], aligned(operands[n], labels[n], labels[-1]), dtype) for n in range(count)]

        def combined(terms, inner, outer):
            if count < 3:
                return terms[0] if count == 1 else BINARY[inner](*terms)
            a, b, c = terms if nest == "left" else (*terms[1:], terms[0])
            return BINARY[outer](BINARY[inner](a, b), c)

        expected = combined(terms, inner, outer)
        scale = combined(list(map(np.abs, terms)), *(name if name == "mul" else "add" for name in (inner, outer)))
    kind, names = [
        (to.Permutation, {"op_a": unary[0]}),
        (to.ElementwiseBinary, {"op_a": unary[0], "op_c": unary[-1], "op_ac": inner}),
        (
            to.ElementwiseTrinary,
            dict(zip(["op_a", "op_b", "op_c"], unary, strict=False), op_ab=inner, op_abc=outer, nest=nest),
        ),
    ][count - 1]
    placed = [backend.put(operand) for operand in operands]
    out = None if seed % 2 else poisoned(rng, np.shape(expected), dtype)
    for _ in each_candidate():
        target = None if out is None else backend.put(copied(out))
        with explained(kind(expr, *placed, **names, out=target)) as operation:
            assert_close(backend.get(operation.execute(*placed, *scalars, out=target)), expected, dtype, scale)


@pytest.mark.parametrize("seed", range(100))
def test_any_reduction(backend, seed):
    rng = np.random.default_rng([4, seed])
    (dtype,), name = cases.operand_dtypes(rng, 1), pick(rng, ["add", "add", "mul", "max", "min"])
    rank = rng.integers(1, 5)
    shape = [int(rng.integers(1, 3 + (30 if name == "mul" else 200_000) ** (1 / rank))) for _ in range(rank)]
    kept = [int(axis) for axis in rng.permutation(rank) if rng.random() < 0.5]
    a, op_a, op_c = cases.view(rng, shape, dtype), total_operator(rng, dtype), total_operator(rng, dtype)
    c = cases.view(rng, [shape[axis] for axis in kept], dtype, pick(rng, ["packed", None]))
    alpha, beta = cases.scalar(rng, dtype), cases.scalar(rng, dtype) * (seed % 2)

    def folded(values, ufunc):
        moved = np.moveaxis(values, kept, range(len(kept)))
        return np.asarray(ufunc.reduce(moved, axis=tuple(range(len(kept), rank)), dtype=moved.dtype))

    with np.errstate(all="ignore"):
        terms, addend = UNARY[op_a](widened(a)), scaled(beta, op_c, c, dtype)
        expected = scaled(alpha, "identity", folded(terms, BINARY[name]), terms.dtype) + addend
        scale = np.abs(alpha * folded(np.abs(terms) * 1.0, BINARY["max" if name == "min" else name])) + np.abs(addend)
    placed, placed_c = backend.put(a), backend.put(c)
    for _ in each_candidate():
        with explained(to.Reduction(placed, range(rank), kept, op=name, op_a=op_a, op_c=op_c)) as operation:
            result = operation.execute(placed, alpha, beta, placed_c)
            assert_close(backend.get(result), expected, dtype, scale, ulps=64 if name == "mul" else 8)


@pytest.mark.parametrize("seed", range(40))
def test_operands_that_disagree_on_the_fastest_mode(backend, seed):
    rng = np.random.default_rng([5, seed])
    expr = ["ij,ji->ij", "ijk,kji->ijk", "ij,ji->", "bij,jbi->b", "ijk,kij->jki", "ijk->kji", "ij,ji->j"][seed % 7]
    terms = expr.split("->")[0].split(",")
    extents = {label: int(rng.integers(3 if len(terms[0]) > 2 else 20, 90)) for label in "bijk"}
    extents["i"] *= 1 if len(terms[0]) > 2 else 9
    dtypes, kind = cases.operand_dtypes(rng, len(terms)), pick(rng, ["packed", "packed", None])
    operands = [
        cases.view(rng, [extents[label] for label in term], dtype, kind)
        for term, dtype in zip(terms, dtypes, strict=True)
    ]
    check_random_contraction(backend, rng, expr, operands)
