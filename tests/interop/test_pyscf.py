"""The recipe of docs/pyscf.md, and its copy in the benchmark, against PySCF's own results."""

import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tensorops as to
from bench.programs import packages

pytest.importorskip("pyscf")

import h5py
from pyscf import cc, gto, lib, scf
from pyscf.cc import gccsd

rng = np.random.default_rng(0)


@pytest.fixture(scope="module", params=["docs", "bench"])
def switched(request):
    if request.param == "bench":
        return packages.pyscf_on_tensorops
    page, names = (Path(__file__).parents[2] / "docs" / "pyscf.md").read_text(encoding="utf-8"), {}
    exec(re.search(r"```python\n(.*?)^water =", page, re.DOTALL | re.MULTILINE)[1], names)
    return names["pyscf_on_tensorops"]


def on_tensorops(switched, work):
    with switched(), mock.patch.object(to, "contract", wraps=to.contract) as spy:
        result = work()
    assert spy.called
    return result


def water(method, **state):
    return method(gto.M(atom=packages.WATER, basis="sto-3g", verbose=0, **state)).run(conv_tol=1e-12)


@pytest.mark.parametrize(
    ("method", "state"), [(scf.RHF, {}), (scf.UHF, {"charge": 1, "spin": 1}), (scf.GHF, {})], ids=["R", "U", "G"]
)
def test_ccsd(switched, method, state):
    field = water(method, **state)
    energy = on_tensorops(switched, lambda: cc.CCSD(field).run().e_tot)
    assert energy == pytest.approx(cc.CCSD(field).run().e_tot, abs=1e-9)


@pytest.mark.parametrize("kind", ["ipccsd", "eaccsd", "eomee_ccsd_singlet"])
def test_eom(switched, kind):
    solve = getattr(cc.CCSD(water(scf.RHF)).run(conv_tol=1e-11), kind)
    np.testing.assert_allclose(on_tensorops(switched, lambda: solve(nroots=2)[0]), solve(nroots=2)[0], atol=1e-9)


def test_a_module_that_copied_the_name_is_switched_and_restored(switched):
    a = rng.random((3, 3))
    np.testing.assert_allclose(on_tensorops(switched, lambda: gccsd.einsum("ij,jk,kl->il", a, a, a)), a @ a @ a)
    with mock.patch.object(to, "contract", side_effect=AssertionError):
        np.testing.assert_allclose(gccsd.einsum("ij,jk->ik", a, a), a @ a)


@pytest.mark.parametrize("extent", [3, 30], ids=["by einsum", "by dot"])
@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "complex128"])
@pytest.mark.parametrize("alpha", [1, 1.0, -0.5, 2j, np.float64(2)], ids=repr)
@pytest.mark.parametrize("beta", [0, 1, 0.25])
def test_alpha_beta_and_out(switched, extent, dtype, alpha, beta):
    a, b, c = rng.integers(-3, 4, (3, extent, extent)).astype(dtype)

    def call(**out):
        return lib.einsum("ij, jk->ki", a, b, alpha=alpha, beta=beta, optimize=True, **out)

    np.testing.assert_array_equal(on_tensorops(switched, call), call(), strict=True)
    ours = c.astype(np.result_type(c, alpha, 0.25)) * (1 if beta else np.nan)
    theirs = call(out=ours.copy())
    assert on_tensorops(switched, lambda: call(out=ours)) is ours
    np.testing.assert_array_equal(ours, theirs)


def test_a_dataset_and_a_scalar_result(switched, tmp_path):
    with h5py.File(tmp_path / "integrals.h5", "w") as file:
        file["a"] = a = np.arange(6.0).reshape(2, 3)
        result = on_tensorops(switched, lambda: lib.einsum("ij,ij", file["a"], a))
    assert (result, type(result)) == (55, type(lib.einsum("ij,ij", a, a)))
