"""Under each of JAX's transformations, a call gives what JAX's own operations do, by either way of running it."""

import json
import math
import os
import re
from functools import partial

import numpy as np
import pytest

import tensorops as to
from tensorops.scalar.operators import BinaryOperator, UnaryOperator, UnnamedBinary, UnnamedUnary
from tensorops.scalar.tracing import applied
from tensorops.transforms.invocations import source_for
from tensorops.transforms.recipes import Recipe
from tensorops.transforms.sources import ArrayType
from tests.support.random_programs import RandomProgram
from tests.support.transformed_calls import CALLS

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes three quarters of the GPU.
jax = pytest.importorskip("jax")
jax_callback = pytest.importorskip("tensorops.interop.jax_callback")
jnp = jax.numpy


@pytest.fixture(autouse=True)
def with_64_bits():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    with jax.default_device(found := jax.devices(request.param)[0]):
        yield found


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def our_engines(monkeypatch):
    monkeypatch.setattr(jax_callback, "_gains", lambda *_: True)
    jax.clear_caches()
    yield
    jax.clear_caches()


def assert_close(ours, theirs, **tolerances):
    jax.tree.map(partial(np.testing.assert_allclose, strict=True, **{"atol": 1e-10} | tolerances), ours, theirs)


def inputs_of(name, is_complex=False):
    return tuple(map(jnp.asarray, CALLS[name].inputs(is_complex)))


def loss_of(function):
    return lambda *inputs: abs(jnp.sin(function(*inputs))).sum()


def gradient(function, *inputs):
    return jax.grad(loss_of(function), tuple(range(len(inputs))))(*inputs)


def all_transforms(function, *inputs):
    batch = jax.vmap(jax.grad(loss_of(function)), -1)(*[jnp.stack([x, 2 * x], -1) for x in inputs])
    return gradient(function, *inputs), jax.jvp(function, inputs, tuple(map(jnp.cos, inputs))), batch


def check(transform, name, is_complex=False):
    ours, theirs = partial(transform, CALLS[name].ours), partial(transform, partial(CALLS[name].theirs, jnp))
    assert_close(*jax.jit(lambda *inputs: (ours(*inputs), theirs(*inputs)))(*inputs_of(name, is_complex)))


@pytest.mark.parametrize("name", CALLS)
def test_each_call_as_xlas_operations(on_the_cpu, name):
    check(all_transforms, name, CALLS[name].takes_complex)


@pytest.mark.parametrize("name", ["einsum", "scalars", "map", "min_plus", "program"])
def test_each_call_on_our_engines(device, our_engines, name):
    check(all_transforms, name, name == "scalars")
    assert "callback" in jax.jit(CALLS[name].ours).lower(*inputs_of(name)).as_text()


@pytest.mark.parametrize("name", ["scalars", "log", "program"])
def test_without_jit(device, name):
    expected = jax.jit(partial(all_transforms, partial(CALLS[name].theirs, jnp)))(*inputs_of(name))
    assert_close(all_transforms(CALLS[name].ours, *inputs_of(name)), expected)


def scanned(function, first, *others):
    def step(x, scale):
        return x * jnp.cos(scale * jax.checkpoint(function)(x, *others).sum()), None

    return gradient(lambda x: jax.lax.scan(step, x, jnp.arange(1.0, 4))[0], first)


def transposed(function, first, *others):
    linear = jax.vmap(lambda t: jax.jvp(lambda x: function(x, *others), (first,), (t,))[1])
    return jax.linear_transpose(linear, first[None])(function(first, *others)[None])


@pytest.mark.parametrize(
    "transform",
    [scanned, transposed, lambda f, *x: jax.jacrev(jax.hessian(loss_of(f)), 1)(*x)],
    ids=["scan", "transpose", "third"],
)
def test_transforms_compose(on_the_cpu, transform):
    check(transform, "einsum")
    check(transform, "map")


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int32", "bool"])
def test_our_engines_run_in_order_on_xlas_stream(device, our_engines, dtype):
    def function(einsum, x):
        def step(_, y):
            return (einsum("ij,jk->ki", y, x) > 1).astype(dtype) * x

        return jax.lax.fori_loop(0, 8, step, x)

    x = jnp.asarray(np.random.default_rng(0).random((300, 300)) < 0.2, dtype)
    assert_close(jax.jit(partial(function, to.einsum))(x).astype(int), function(jnp.einsum, x).astype(int))


def test_large_products_and_named_options_take_our_engines(on_the_cpu):
    def takes_callback(extent, **options):
        x = jax.ShapeDtypeStruct((extent, extent), "float32")
        return "callback" in jax.jit(partial(to.einsum, "ij,jk", **options)).lower(x, x).as_text()

    assert not takes_callback(8)
    assert all([takes_callback(1000), takes_callback(8, engine="cpu"), takes_callback(8, memory_limit=999)])


@pytest.mark.parametrize(
    ("expression", "dtype", "keywords", "gains"),
    [
        ("bij,bjk->bik", "float32", {}, True),
        ("bij,bjk->bik", "float32", {"optimize": True}, True),
        ("bij,bjk->bik", "float16", {}, False),
        ("bij,bjk->bik", "float32", {"precision": "tf32"}, False),
        ("bij,bjk->bik", "float32", {"optimize": "greedy"}, False),
        ("bij,bj->bi", "float32", {}, False),
        ("bij,bij->b", "float32", {}, False),
        ("ibj,ij->b", "float32", {}, False),
        ("ibjk,ij->bk", "float32", {}, True),
        ("ij,jk->ik", "float32", {}, False),
    ],
)
def test_a_gpu_leaves_xla_the_products_that_are_short_fused_or_not_in_full_single_precision(
    expression, dtype, keywords, gains
):
    terms = expression.split("->")[0].split(",")
    types = [ArrayType(tuple(10**6 if x == "b" else 8 for x in term), np.dtype(dtype)) for term in terms]
    recipe = Recipe(source_for(json.dumps(["einsum", expression, keywords])))
    assert jax_callback._gains(recipe, types, [1], "cuda") == gains


@pytest.mark.parametrize(
    "expression", ["abcdefghij,XYcd->abXYefghij", "abcdefghi,ghiab->fcde", "ababcdefgh,ghi->iabcdef", "abcdefghi->ihab"]
)
def test_xla_is_given_neighbouring_axes_as_one(on_the_cpu, expression):
    rng, terms = np.random.default_rng(0), expression.split("->")[0].split(",")
    inputs = [rng.normal(size=[2 + ord(label) % 3 // 2 for label in term]) for term in terms]
    ours, theirs = (jax.jit(jax.value_and_grad(loss_of(partial(one, expression)))) for one in (to.einsum, jnp.einsum))
    assert_close(ours(*inputs), theirs(*inputs))
    products = [line for line in ours.lower(*inputs).as_text().splitlines() if "dot_general" in line]
    assert not [line for line in products if re.search(r"tensor<(\d+x){9}", line)]


@pytest.mark.parametrize("keywords", [{}, {"engine": "cpu"}])
def test_a_zero_scalar_is_not_taken_for_a_later_one(on_the_cpu, keywords):
    for alpha in (0.0, 0.5, 0j, 2j):
        function = jax.jit(partial(to.contract, "i,i->", alpha=alpha, **keywords))
        assert function(*jnp.ones((2, 4), complex)) == 4 * alpha


def test_a_callback_is_repeated_on_new_arrays(device, our_engines):
    ours, theirs = (partial(one, "ij,jk,kl->il") for one in (to.einsum, jnp.einsum))
    ours, theirs = (jax.jit(jax.value_and_grad(loss_of(one), (2, 1))) for one in (ours, theirs))
    for seed in range(3):
        inputs = [np.random.default_rng(seed).normal(size=shape) for shape in [(2, 3), (3, 4), (4, 5)]]
        assert_close(ours(*inputs), theirs(*inputs))


@pytest.mark.parametrize("engines", [False, True])
def test_operations_with_constants_and_from_traced_arrays(device, request, engines):
    request.getfixturevalue("our_engines") if engines else None
    (a, w), zero = inputs_of("program"), jnp.zeros((0, 2))
    with (
        to.Contraction("ij,jk", a, w, constants=1) as held,
        to.Program(lambda x, y: x @ y, a, w, constants=1) as program,
    ):

        def function(x):
            with to.Reduction("ij->j", y := held.execute(x) * program.execute(x), op="max") as reduction:
                return reduction.execute(y) + to.einsum("ij,j->j", zero, y[0])

        assert_close(jax.jit(partial(all_transforms, function))(a), all_transforms(lambda x: ((x @ w) ** 2).max(0), a))


def test_an_export_holds_only_xlas_operations(on_the_cpu, our_engines):
    def function(x, w):
        return to.contract("bi,ii,ij->bj", to.map("bi->bi", np.tanh, x), w, w, semiring="log")

    pytest.importorskip("jax.export")
    shapes = jax.export.symbolic_args_specs((np.ones((2, 3)), np.ones((3, 3))), ("b, n", "n, n"))
    exported = jax.export.export(jax.jit(partial(gradient, function)))(*shapes)
    assert "custom_call @xla" not in exported.mlir_module()
    x, w = (jnp.asarray(np.random.default_rng(0).random(shape)) for shape in [(5, 4), (4, 4)])
    assert_close(exported.call(x, w), gradient(function, x, w))


@pytest.mark.parametrize("seed", range(8))
def test_a_random_program_as_xlas_operations(on_the_cpu, seed):
    program = RandomProgram(seed)
    *arrays, weak, typed = program.arguments
    program.check(jax.jit(lambda *given: to.compile(program)(*given, weak, typed))(*arrays), np.asarray)


@pytest.mark.parametrize("dtype", ["float64", "complex128", "int32", "uint8", "bool"])
def test_every_operator_as_xlas_operations(on_the_cpu, dtype):
    values = {"f": [0.3, -1.5, 2.5, 0.0, math.inf, math.nan], "c": [0.3 + 1j, -1.5 - 2j, 2.5 + 0.1j]}
    x = np.array(values.get(np.dtype(dtype).kind, [0, 1, -1, 3, -7, 2**31 - 1])).astype(dtype)
    functions = {}
    for operator in (*UnaryOperator, *UnnamedUnary, *BinaryOperator, *UnnamedBinary):
        count = 1 + isinstance(operator, BinaryOperator | UnnamedBinary)
        function = partial(
            lambda a, op, n: to.map("i,j->ij", lambda *e: applied(op, *e[:n]), a, a), op=operator, n=count
        )
        try:
            functions[str(operator)] = function, function(x)
        except TypeError:
            continue
    found = jax.jit(lambda a: {name: function(a) for name, (function, _) in functions.items()})(x)
    for name, (_, expected) in functions.items():
        np.testing.assert_allclose(found[name], expected, rtol=1e-3, atol=1e-12, strict=True, err_msg=name)


def test_every_reduction_and_semiring_as_xlas_operations(on_the_cpu):
    def function(x, n):
        reductions = [*to.Reducer, "add", "mul", "max", "min", "logaddexp", "and", "or", "xor", np.hypot]
        results = [to.reduce("ijk->j", x, op=op) for op in reductions]
        return results + [to.contract("ij,kj", n, n, semiring=semiring) for semiring in to.Semiring]

    rng = np.random.default_rng(0)
    x, n = rng.integers(-2, 3, (3, 4, 5)).astype(float), rng.integers(-(2**31), 2**31, (3, 5), dtype="int32")
    assert_close(jax.jit(function)(x, n), function(x, n))
