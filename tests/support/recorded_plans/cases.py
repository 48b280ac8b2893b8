"""The recorded cases. Networks have given paths, or are so small that no other library searches for one."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from opt_einsum import get_symbol

import tensorops as to
from bench import suites


@dataclass(frozen=True)
class Case:
    expression: str
    operands: list[tuple[tuple[int, ...], str]]
    """The shape and dtype of each."""
    result_shape: tuple[int, ...]
    options: dict
    """The constructor's keywords."""
    kind: type = to.Contraction
    function: Callable | None = None
    method: str = "execute"
    scalars: dict = field(default_factory=dict)
    keyword_arrays: tuple[str, ...] = ()
    """Which of `c` and `out` the call is given."""
    arrange: Callable | None = None
    """Turns fresh operands and keyword arrays into the views and aliases that the case needs."""
    on_gpu: bool = True
    from_host: bool = False
    on_executor: bool = False
    gradients: tuple[int, ...] = ()
    """The operands that require one."""

    def but(self, **changes):
        return replace(self, **changes)


def case(expression, extents, dtype="float32", kind=to.Contraction, **options):
    """`extents` is one number, or maps labels to numbers. `dtype` is one name, or a list with one for each operand."""
    *terms, output = expression.replace("->", ",").split(",")
    *shapes, result_shape = (
        tuple(extents if isinstance(extents, int) else extents[label] for label in term) for term in (*terms, output)
    )
    dtypes = [dtype] * len(terms) if isinstance(dtype, str) else dtype
    return Case(expression, list(zip(shapes, dtypes, strict=True)), result_shape, options, kind)


def benchmark(suite, name, dtype, **options):
    (found,) = suites.load(suite, [name])
    kind = {"transpose": to.Permutation, "reduce": to.Reduction}.get(suite, to.Contraction)
    return case(found.expr, found.sizes, dtype, kind, **options)


def in_turn(count):
    """The path that takes each operand into the result so far."""
    return [(0, 1), *((0, left - 1) for left in range(count - 1, 1, -1))]


def in_pairs(count):
    """The path that joins neighbours, level by level."""
    return [(0, 1)] * (count - 1)


def chain(count, extent, dtype="float32", path=in_pairs, **options):
    terms = (get_symbol(n) + get_symbol(n + 1) for n in range(count))
    return case(f"{','.join(terms)}->a{get_symbol(count)}", extent, dtype, optimize=path(count), **options)


def overlap_of_states(sites, bond, dtype, **options):
    """The inner product of two matrix product states, whose bonds grow from the ends to at most `bond`."""
    terms, extents = [], {}
    for site in range(sites):
        for side in 0, 1:
            left, physical, right = map(get_symbol, (3 * site + side, 3 * site + 2, 3 * site + 3 + side))
            extents |= {left: min(bond, 2**site, 2 ** (sites - site)), physical: 2, right: 1}
            terms.append(left + physical + right)
    return case(f"{','.join(terms)}->", extents, dtype, optimize=in_turn(2 * sites), **options)


def effective_hamiltonian(bond, dtype="float64", **options):
    extents = dict.fromkeys("abAB", bond) | dict.fromkeys("stST", 2) | dict.fromkeys("uvw", 5)
    return case("astb,auA,usSv,vtTw,bwB->ASTB", extents, dtype, optimize=in_turn(5), **options)


def ring(extents, dtype="float32", **options):
    """Its intermediates are far larger than its operands, so a memory limit slices it."""
    return case("abe,bcf,cdg,dah,efgh->", extents, dtype, optimize=in_turn(5), **options)


def matmul(i, j, k, dtype="float32", **options):
    return case("ij,jk->ik", {"i": i, "j": j, "k": k}, dtype, **options)


def mapping(expression, extents, function, dtype="float32", **options):
    return case(expression, extents, dtype, to.Map, **options).but(function=function)


def on_cpu(one, **changes):
    return one.but(on_gpu=False, options={"memory_limit": "1GiB"} | one.options, **changes)


def out_is_first(operands, keywords):
    return operands, keywords | {"out": operands[0]}


def viewed(*slices):
    return lambda operands, keywords: ([operands[0][slices], *operands[1:]], keywords)


def with_operands(*more):
    return lambda operands, keywords: ([*operands[: len(operands) - len(more)], *more], keywords)


ALL, REVERSED = slice(None), slice(None, None, -1)
ADDING = {"scalars": {"alpha": 2, "beta": 3}, "keyword_arrays": ("c",)}
SCATTERED = "aibj,jcia->cb", {"a": 24, "i": 20, "b": 300, "j": 28, "c": 260}
WIDE_MIDDLE = "ia,ja,ib,jb->ij", {"i": 250, "j": 190, "a": 40, "b": 36}

BENCHMARKS = {
    f"{suite}-{name}-{dtype}": benchmark(suite, name, dtype)
    for suite, name, dtype in [
        ("tccg", "intensli-1", "float32"),
        ("tccg", "intensli-4", "float64"),
        ("tccg", "intensli-6", "float16"),
        ("tccg", "ao2mo-1", "float32"),
        ("tccg", "ccsd-3", "complex64"),
        ("tccg", "ccsd-9", "float64"),
        ("tccg", "ccsd_t-1", "complex128"),
        ("irregular", "gate2-mid", "complex64"),
        ("irregular", "batched-3x3", "float32"),
        ("irregular", "row-dots", "float16"),
        ("irregular", "trace-product", "float64"),
        ("irregular", "gram-tall", "float32"),
        ("irregular", "khatri-rao", "complex128"),
        ("irregular", "hadamard-transposed", "float32"),
        ("irregular", "attention-scores", "bfloat16"),
        ("irregular", "ccsd-ladder-odd", "float64"),
        ("transpose", "hptt-1", "float32"),
        ("transpose", "hptt-8", "float16"),
        ("transpose", "hptt-30", "complex64"),
        ("reduce", "all", "float16"),
        ("reduce", "few-columns", "float64"),
        ("reduce", "transposing", "float32"),
    ]
}
ENGINES = {
    "gemm-direct": matmul(512, 384, 256, "float64", engine="gemm"),
    "gemm-packed": case(*SCATTERED, "complex128", engine="gemm", conj=(1,)).but(**ADDING),
    "gemm-padded": matmul(4099, 4101, 4103, "float16", engine="gemm").but(**ADDING),
    "gemm-widened": matmul(2000, 200_000, 2000, engine="gemm"),
    "gemm-split": matmul(4096, 4096, 4096, engine="gemm").but(**ADDING),
    "gemm-tf32": case("bij,bkj->bik", 256, engine="gemm", precision="tf32"),
    "cutensor-direct": case(*SCATTERED, engine="cutensor").but(**ADDING),
    "cutensor-packed": matmul(300, 200, 100, engine="cutensor").but(arrange=viewed(REVERSED, ALL)),
    "cutensor-mixed-types": matmul(300, 200, 100, ["int32", "float64"], engine="cutensor"),
    "cutensor-ranked": matmul(512, 512, 512, algorithm="ttgt"),
    "cutensor-zero-alpha": case("ij->ji", 256, kind=to.Permutation, engine="cutensor").but(scalars={"alpha": 0}),
    "kernels-tiled": case(*SCATTERED, "float16", engine="kernels"),
    "kernels-warpgroup": matmul(1000, 500, 30_000, "complex64", engine="kernels", conj=(0,)).but(**ADDING),
    "kernels-split-sum": matmul(64, 200_000, 64, "float64", engine="kernels").but(**ADDING),
    "kernels-strict": matmul(1024, 1024, 1024, engine="kernels", precision="strict"),
}
OPERATIONS = {
    "permutation-converting": case("abc->cab", 96, kind=to.Permutation).but(
        options={"op_a": "sqrt", "dtype": "float16"}, scalars={"alpha": 2}
    ),
    "reduction-max": case("abc->b", 200, kind=to.Reduction, op="max", op_a="abs").but(**ADDING),
    "reduction-argmax": case("ab->a", 1000, kind=to.Reduction, op="argmax"),
    "reduction-cutensor": case("abc->ca", 64, "float64", to.Reduction, engine="cutensor").but(**ADDING),
    "binary": case("ba,b->ab", 900, kind=to.ElementwiseBinary, op_ac="max", op_a="exp").but(scalars={"gamma": 2}),
    "binary-cutensor": case("ba,ab->ab", 512, kind=to.ElementwiseBinary, engine="cutensor"),
    "trinary": case("abc,cb,a->abc", 100, "float64", to.ElementwiseTrinary, op_ab="mul", nest="right"),
    "trinary-cutensor": case("ba,ab,ab->ab", 512, kind=to.ElementwiseTrinary, engine="cutensor").but(
        scalars={"alpha": 2, "beta": 3, "gamma": 4}
    ),
    "map-reducing": mapping("ij,j->i", 2000, lambda x, y: np.where(x > 0, np.exp(x), y), reduce="max"),
    "map-distances": mapping("ik,jk->ij", 512, lambda x, y: abs(x - y), reduce="add"),
    "map-coordinate-and-scalar": mapping("ij,j,->ij", 300, lambda x, j, s: np.where(j < 7, x, s)).but(
        arrange=with_operands(to.Coordinate(300), 0.5)
    ),
    "map-in-place": mapping("ij,j->ij", 500, lambda x, y: x * x - y).but(arrange=out_is_first),
    "semiring-max-plus": matmul(512, 512, 512, semiring="max_plus"),
    "semiring-boolean": matmul(200, 300, 100, "bool", semiring="boolean"),
    "semiring-log-network": chain(4, 48, "float64", semiring="log"),
    "integers": matmul(300, 400, 500, "int32").but(**ADDING),
    "integers-network": chain(4, 6, "int8"),
    "beta-into-out": matmul(256, 256, 256, "float64").but(scalars={"beta": 1}, keyword_arrays=("out",)),
    "out-is-an-input": matmul(256, 256, 256).but(arrange=out_is_first),
    "out-is-an-input-of-a-network": chain(3, 128).but(arrange=out_is_first),
    "strided-operand": matmul(600, 200, 100).but(arrange=viewed(slice(1, None, 2), ALL)),
    "empty-sum": matmul(30, 0, 20).but(**ADDING),
    "empty-result": matmul(0, 30, 20),
    "empty-network": case("ij,jk,kl->il", {"i": 5, "j": 0, "k": 6, "l": 7}, optimize=in_turn(3)),
    "host-operands": matmul(100, 80, 60).but(from_host=True),
}
NETWORKS = {
    "network-found-path": case("ij,jk,kl,lm->im", {"i": 900, "j": 20, "k": 700, "l": 30, "m": 500}),
    "network-batch": chain(16, 4, "complex64"),
    "network-batches-and-steps": overlap_of_states(18, 96, "complex128", conj=range(1, 36, 2)),
    "network-graph": chain(8, 1024, "float64").but(**ADDING),
    "network-fusion": case("ij,ij,ij,ij->i", 3000, optimize=in_turn(4)),
    "network-hamiltonian": effective_hamiltonian(256),
    "network-half": chain(4, 200, "float16"),
    "network-cutensor": chain(3, 256, "complex64", engine="cutensor", conj=(0, 2)),
    "network-diagonals": case("iij,jkk,kl->il", 60, optimize=in_turn(3)),
    "network-broadcast": case("bij,bjk,bkl->bil", 40, optimize=in_turn(3)).but(
        arrange=viewed(slice(1), ALL, ALL),
    ),
    "network-lone-mode": case("ijx,jk,kly->il", 70, ["float32", "float64", "float32"], optimize=in_turn(3)),
    "constants-one-of-two": matmul(256, 128, 64, constants=(1,)),
    "constants-some": chain(6, 128, constants=(0, 1, 4)),
    "constants-all": chain(4, 64, constants=(0, 1, 2, 3)),
    "constants-sliced": ring(16, constants=(0, 1), memory_limit="400KiB"),
    "sliced": ring(16, memory_limit="1MiB").but(**ADDING),
    "sliced-ragged": ring(19, "complex64", memory_limit="3MiB"),
    "sliced-output-modes": case(*WIDE_MIDDLE, optimize=in_turn(4), memory_limit="64KiB"),
    "sliced-many": ring(16, memory_limit="24KiB"),
    "sliced-half": ring(12, "float16", memory_limit="200KiB"),
    "scaled": chain(4, 32).but(method="execute_scaled"),
    "scaled-sliced": ring(12, memory_limit="200KiB").but(method="execute_scaled"),
    "executor": ring(12, memory_limit="200KiB").but(on_executor=True),
}
CPU = {
    "cpu-matmul": on_cpu(matmul(200, 300, 100), **ADDING),
    "cpu-scattered": on_cpu(case(*SCATTERED, "float32")),
    "cpu-integers": on_cpu(matmul(60, 70, 80, "int64")),
    "cpu-max-plus": on_cpu(matmul(60, 70, 80, semiring="max_plus")),
    "cpu-permutation": case("abc->cab", 60, kind=to.Permutation).but(on_gpu=False),
    "cpu-reduction": case("abc->b", 60, kind=to.Reduction, op="max").but(on_gpu=False),
    "cpu-map": mapping("ik,jk->ij", 64, lambda x, y: abs(x - y), reduce="add").but(on_gpu=False),
    "cpu-out-is-an-input": on_cpu(matmul(64, 64, 64), arrange=out_is_first),
    "cpu-network": on_cpu(effective_hamiltonian(32)),
    "cpu-constants": on_cpu(chain(6, 32, constants=(0, 1, 4))),
    "cpu-sliced": on_cpu(ring(13, memory_limit="400KiB")),
    "cpu-scaled": on_cpu(chain(4, 32), method="execute_scaled"),
    "backward-pair": on_cpu(matmul(60, 70, 80), gradients=(0, 1), scalars={"alpha": 2}),
    "backward-network": on_cpu(effective_hamiltonian(24), gradients=(0, 1, 2, 3, 4)),
    "backward-some-operands": on_cpu(chain(6, 40), gradients=(1, 4)),
    "backward-complex-conj": on_cpu(chain(4, 24, "complex64", conj=(0, 2)), gradients=(0, 1, 2, 3)),
    "backward-half": on_cpu(chain(4, 24, "float16"), gradients=(0, 1, 2, 3)),
    "backward-diagonal-and-lone-mode": on_cpu(case("iij,jkx,kl->il", 12, optimize=in_turn(3)), gradients=(0, 1, 2)),
    "backward-constants": on_cpu(chain(6, 32, constants=(0, 1, 4)), gradients=(2, 3, 5)),
    "backward-long-chain": on_cpu(chain(24, 64, path=in_turn), gradients=tuple(range(24))),
    "backward-checkpoints": on_cpu(chain(24, 64, path=in_turn, memory_limit="256KiB"), gradients=tuple(range(24))),
    "backward-sliced": on_cpu(ring(12, memory_limit="400KiB"), gradients=(0, 1, 2, 3, 4)),
}
CASES = BENCHMARKS | ENGINES | OPERATIONS | NETWORKS | CPU
