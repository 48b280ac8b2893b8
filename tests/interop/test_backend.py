"""tensorops as the back end of opt_einsum, cotengra, quimb and PySCF."""

import cotengra
import numpy as np
import opt_einsum
import pytest

import tensorops as to
from bench.__main__ import main as bench
from bench.programs import packages
from tensorops.api import function_cache
from tests.support import networks


@pytest.mark.parametrize("axes", [0, 1, np.int64(1), (0, 2), ([2, 0], [0, -1]), ((), ()), ([0, 1, 2], [2, 1, 0])])
def test_tensordot_follows_numpy(backend, axes):
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(24.0).reshape(4, 3, 2)
    result = to.tensordot(backend.put(a), backend.put(b), axes, alpha=2)
    np.testing.assert_array_equal(backend.get(result), 2 * np.tensordot(a, b, axes), strict=True)


@pytest.mark.parametrize("axes", [None, (1, -1, 0)])
def test_transpose_is_a_view(backend, axes):
    a = np.arange(24.0).reshape(2, 3, 4)
    there = backend.put(a)
    np.testing.assert_array_equal(backend.get(to.transpose(there, axes)), np.transpose(a, axes))
    assert backend.pointer(to.transpose(there, axes)) == backend.pointer(there)


def test_lists_and_scalars():
    assert to.tensordot([[1, 2]], [[3, 4]]) == 11
    assert to.tensordot(2, [1, 2], 0).tolist() == [2, 4]
    assert to.transpose([[1, 2]]).tolist() == [[1], [2]]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (3, "a has 2 axes and b has 2"),
        (-1, "out of range"),
        (1, "axis 1 of a has extent 1, but axis 0 of b has extent 3"),
        (([0, 1], [0]), "2 axes of a with 1 of b"),
        (([0, -2], [0, 1]), "not distinct axes of a"),
        (([0], [2]), "not distinct axes of b, which has 2"),
        (([0.5], [0]), "must be integers"),
        (None, "neither a count nor a pair"),
    ],
)
def test_bad_axes(axes, message):
    with pytest.raises(to.TensorOpsError, match=message):
        to.tensordot(np.ones((2, 1)), np.ones((3, 2)), axes)


def test_transpose_needs_every_axis():
    with pytest.raises(to.TensorOpsError, match="names 1 axes, but a has 2"):
        to.transpose(np.ones((2, 3)), [0])


def test_opt_einsum_and_cotengra(backend):
    arrays, terms, output = networks.grid(np.random.default_rng(0), 3, 3, open_legs=2)
    expected, arguments = networks.exact(arrays, terms, output), (list(map(backend.put, arrays)), terms, output)
    result = opt_einsum.contract(*networks.interleaved(*arguments), backend="tensorops")
    np.testing.assert_allclose(backend.get(result), expected)
    result = cotengra.array_contract(*arguments, optimize="greedy", backend="tensorops")
    np.testing.assert_allclose(backend.get(result), expected)


def test_cotengra_on_a_network_of_one_tensor(backend):
    a = backend.put(np.eye(2))
    np.testing.assert_array_equal(backend.get(cotengra.einsum("ij->ij", a, backend="tensorops")), np.eye(2))


def test_cotengra_with_sliced_output_and_a_stripped_exponent():
    arrays, terms, output = networks.grid(np.random.default_rng(0), 2, 3, open_legs=2)
    tree = cotengra.array_contract_tree(terms, output, shapes=[x.shape for x in arrays], optimize="greedy")
    tree.remove_ind_(tree.output[0])
    mantissa, exponent = tree.contract(arrays, implementation=(to.einsum, to.tensordot), strip_exponent=True)
    np.testing.assert_allclose(mantissa * 10**exponent, networks.exact(arrays, terms, output))


def test_gradients_pass_through_opt_einsum():
    torch = pytest.importorskip("torch")
    operands = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), (3, 3, 4), (4, 2)]]
    assert torch.autograd.gradcheck(
        lambda *x: opt_einsum.contract("ij,jjk,kl->li", *x, backend="tensorops"), operands, fast_mode=True
    )


def assert_agrees_on_our_engine(program):
    unchanged = program(False)
    assert len(function_cache._operations) == 0
    assert program(True) == pytest.approx(unchanged, rel=1e-11)
    assert len(function_cache._operations) > 0


def test_a_quimb_circuit_amplitude():
    pytest.importorskip("quimb")
    assert_agrees_on_our_engine(packages.circuit_amplitude(6, 4))


@pytest.mark.parametrize("fermionic", [False, True])
@pytest.mark.parametrize(("symmetry", "flat"), [("U1", False), ("Z2", False), ("Z2", True)])
def test_symmray_keeps_its_charges_and_signs_under_quimb(symmetry, flat, fermionic):
    symmray, qtn = pytest.importorskip("symmray"), pytest.importorskip("quimb.tensor")
    edges = [(0, 1), (1, 2), (2, 3), (3, 0), (0, 2)]
    state = symmray.TN_abelian_from_edges_rand(
        symmetry, edges, bond_dim=4, phys_dim=2, seed=1, fermionic=fermionic, flat=flat
    )
    first, outer = state[0], state.outer_inds()

    def results():
        tensors = [
            state.contract(output_inds=outer[::-1], optimize="greedy"),
            state.contract(output_inds=outer[::-1], optimize="greedy", prefer_einsum=True),
            first @ state[1],
            qtn.tensor_contract(first, output_inds=first.inds),
            qtn.tensor_contract(first, output_inds=first.inds[::-1]),
        ]
        assert {type(tensor.data) for tensor in tensors} == {type(first.data)}
        return [state.make_norm().contract(optimize="greedy"), *(tensor.data.to_dense() for tensor in tensors)]

    expected = results()
    with qtn.contract_backend("tensorops"):
        np.testing.assert_equal(results(), expected)
    assert all(map(np.any, expected))
    with pytest.raises(TypeError, match="symmray"):
        to.tensordot(first.data, first.data.conj(), (0, 0), alpha=2)


def test_pyscfs_ccsd_energy_of_water():
    pytest.importorskip("pyscf")
    assert_agrees_on_our_engine(packages.ccsd_energy("6-31g"))


def test_the_gradients_benchmark_checks_its_results(capsys, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr("bench.cpu.seconds", lambda call: 1.0)
    command = "gradients,backward --device cpu --shrink 10kB --autotune none --only gate2-far,dmrg_2site_chi64"
    assert bench(command.split()) == 0
    assert capsys.readouterr().out.count("speed over torch 1.00x over 1,") == 2
