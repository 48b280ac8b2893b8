import asyncio
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import tensorops as to

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes three quarters of the GPU.
jax = pytest.importorskip("jax")
jnp = jax.numpy

A = np.arange(9, dtype=np.float32).reshape(3, 3)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def a(request):
    return jax.device_put(A, jax.devices(request.param)[0])


def assert_is(result, expected, like):
    assert isinstance(result, jax.Array)
    assert result.devices() == like.devices()
    np.testing.assert_allclose(np.asarray(result, complex), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", ["int32", "bfloat16", "float32", "complex64"])
def test_arrays_in_and_arrays_out(a, dtype):
    result = to.einsum("ij,jk->ki", a.astype(dtype), a.astype(dtype))
    assert result.dtype == dtype
    assert_is(result + 1, (A @ A).T + 1, a)


def test_each_result_has_its_own_memory(a):
    with to.Contraction("ij,ij", a, a) as operation:
        results = [operation.execute(a, a, alpha=n) for n in range(4)]
    assert [float(result) for result in results] == [0, 204, 408, 612]
    assert jnp.zeros(()) == 0


def test_the_other_operations(a):
    assert_is(asyncio.run(to.einsum_async("ij,jk,kl", a, a, a)), A @ A @ A, a)
    assert_is(to.einsum("...i,...j->ij", a, a), A.T @ A, a)
    assert_is(to.einsum("ij,j", a, [True] * 3), A.sum(1), a)
    assert_is(to.contract("ij,jk", a[:, :0], a[:0], beta=2, c=a), 2 * A, a)
    assert_is(to.map("ij->ji", lambda x: x * x, a), A.T**2, a)
    assert_is(to.transpose(to.tensordot(a, a, 1)), (A @ A).T, a)
    assert_is(to.indexing.gather("ij,n->jn", a.astype("bfloat16"), [2, 0]), A[[2, 0]].T, a)
    assert_is(to.linalg.svd("ij->ix,xj", a)[1], np.linalg.svd(A)[1], a)
    mantissa, exponent = to.Contraction("ij,jk", a, a).execute_scaled(a, a)
    assert_is(mantissa * 10**exponent, A @ A, a)


def test_an_operand_that_jax_is_still_computing(a):
    large = jax.device_put(np.ones((300, 300), np.float32), a.device)
    power = jax.jit(lambda x: jax.lax.fori_loop(0, 20, lambda _, y: jnp.minimum(y @ x, y + 1), x))
    for _ in range(2):
        assert_is(to.einsum("ij->i", power(large)), np.full(300, 21 * 300), a)


def test_an_array_is_never_written(a):
    with pytest.raises(ValueError, match="read-only, as all JAX arrays are"):
        to.einsum("ij->ji", a, out=a)
    with pytest.raises(TypeError, match=r"bound call.*JAX"):
        to.Permutation("ij->ji", a).bind(a)
    np.testing.assert_array_equal(a, A)


def test_what_jax_cannot_hold(a):
    with pytest.raises(TypeError, match=r"float64.*jax_enable_x64"):
        to.einsum("ij", a, dtype=float)
    with pytest.raises(ValueError, match="C order"):
        to.einsum("ij", a, order="F")
    (gone := a + 1).delete()
    with pytest.raises(ValueError, match="deleted"):
        to.einsum("ij", gone)


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_jaxs_keywords_and_promotion(a, wrap):
    counts, half = a.astype("int32"), a.astype("bfloat16")

    def check(function, reference, *arrays):
        expected, result = reference(*arrays), wrap(function)(*arrays)
        assert result.dtype == expected.dtype
        assert_is(result, np.asarray(expected, complex), a)

    for keywords in [
        {"precision": jax.lax.Precision.HIGHEST, "preferred_element_type": jnp.float32},
        {"precision": ("high", "float32")},
        {"precision": None, "preferred_element_type": "bfloat16"},
    ]:
        for x in (a, half):
            check(partial(to.einsum, "ij,kj", **keywords), partial(jnp.einsum, "ij,kj", **keywords), x, x)
    check(lambda x: to.einsum("ij,jk", A.astype(float), x), lambda x: A @ x, a)
    check(lambda x: to.einsum(",ij", 0.5, x), lambda x: 0.5 * x, half)
    check(partial(to.einsum, "ij,ij"), partial(jnp.einsum, "ij,ij"), counts, a)
    check(partial(to.reduce, "ij->i", op="argmax"), partial(jnp.argmax, axis=1), a)
    check(partial(to.elementwise_binary, "ij,ij", op_ac="div"), jnp.divide, counts, counts + 1)
    check(lambda x, s: to.map("ij,->ij", np.multiply, x, s), jnp.multiply, half, 0.5)
    check(lambda x, s: to.map("ij->ij", np.divide, x, s), jnp.divide, a.astype("uint8"), 256)
    check(lambda x, s: to.elementwise_binary("ij,", x, s, op_ac="div"), jnp.divide, a.astype("uint8"), 256)
    check(to.Map("ij->ij", np.multiply, half, 1.0).execute, jnp.multiply, half, 0.5)
    check(lambda x: to.compile(np.matmul)(x, A.astype(float)), lambda x: x @ A, a)
    check(lambda x: to.linalg.inv("ij->ji", x[:2, :2]), lambda x: jnp.linalg.inv(x[:2, :2]), counts)
    check(to.compile(lambda x, s: x * s), jnp.multiply, half, 0.5)
    check(to.compile(lambda x, n: x + n.sum(0)), lambda x, n: x + n.sum(0), a, counts)


def test_what_jax_cannot_follow_is_refused(a):
    for function in (
        lambda x: to.einsum("ij", x, out=A.copy()),
        lambda x: to.einsum("ij", x, stream=0),
        lambda x: to.einsum("ij", x, order="F"),
        lambda x: to.einsum("ij", x, dtype="float64"),
        lambda x: to.compare.bit_equal(x, x),
        lambda x: to.linalg.svd("ij->ix,xj", x, cutoff=0.1),
        lambda x: to.indexing.masked_get("ij,i->nj", x, x[0] > 0),
        lambda x: to.Contraction("ij,ij", x, x).execute_scaled(x, x),
        lambda x: jax.linear_transpose(lambda y: to.einsum("ij,kj", y, y), x)(x),
        jax.grad(lambda x: to.reduce("ij->", x, op=np.hypot)),
    ):
        with pytest.raises(to.TensorOpsError):
            jax.jit(function)(a)


def test_a_maximum_finds_its_terms_however_xla_fuses(a):
    x, y = jax.device_put(np.random.default_rng(0).standard_normal((2, 64, 64), np.float32), a.device)
    for function in (
        partial(to.contract, "ij,jk", semiring="max_plus"),
        partial(to.map, "ij,jk->ik", lambda p, q: p * q + q * 1.1 - q * 1.1 + p, reduce="max"),
    ):
        gradient = jax.grad(lambda p, function=function: function(p * 1.1, y * 1.1).sum())
        assert_is(jax.jit(gradient)(x), np.asarray(gradient(x)), a)


def test_an_export_with_symbolic_extents_in_32_bits():
    export = pytest.importorskip("jax.export")
    function = jax.vmap(jax.grad(to.compile(lambda row: np.maximum(row[1:], 0).sum())))
    exported = export.export(
        jax.jit(lambda x: function(to.indexing.gather("ij,n->in", x, list(range(102))))), platforms=["cpu"]
    )(jax.ShapeDtypeStruct(export.symbolic_shape("n, 200"), "float32"))
    assert exported.call(jax.device_put(np.ones((3, 200), "float32"), jax.devices("cpu")[0])).sum() == 303


def test_several_devices():
    code = """
import jax, jax.numpy as jnp, numpy as np, tensorops as to
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
mesh, x, w = Mesh(jax.devices(), "d"), jnp.arange(1.0, 5), jnp.ones(1)
product = jax.shard_map(lambda x, w: to.einsum("i,j->i", x, w), mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))
gradient = jax.grad(lambda x, w: product(x, w).sum(), (0, 1))
spread = jax.device_put(x, NamedSharding(mesh, P("d")))
print(gradient(x, w)[1], jax.jit(gradient)(x, w)[1], to.einsum("i,i", spread, x))
print(to.einsum("i,i", y := jax.device_put(x, jax.devices()[1]), y).device.id)
"""
    flags = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True, env=os.environ | flags)
        == "[10.] [10.] 30.0\n1\n"
    )


def test_with_jit_disabled(a):
    with jax.disable_jit():
        assert_is(to.einsum("ij,kl,m", a, a, a[0]), np.einsum("ij,kl,m", A, A, A[0]), a)
