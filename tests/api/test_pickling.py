"""An operation comes back from a pickle with its function, its constants and its plan."""

import pickle
import pickletools
import subprocess
import sys

import cotengra
import numpy as np
import opt_einsum
import pytest

import tensorops as to
from tensorops.api.plain_data import from_plain
from tests.released.write_fixtures import CASES

A = np.arange(9.0).reshape(3, 3)


def again(value):
    return pickle.loads(pickle.dumps(value))


def plan_text(operation, folder):
    operation.save_plan(folder / "plan.json")
    return (folder / "plan.json").read_text()


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_operation(name, tmp_path):
    case = CASES[name]
    original = case.build(case.operands)
    assert plan_text(again(original), tmp_path) == plan_text(original, tmp_path)
    copy = again(original)
    assert (type(copy), repr(copy), copy._plans.first is None) == (type(original), repr(original), False)
    np.testing.assert_array_equal(copy.execute(*case.operands), original.execute(*case.operands))


def test_constants_labels_and_the_layout_of_the_result(backend):
    z, row = backend.put(A + 1j), backend.put(A[:1])
    with to.Contraction(z, ["a", 1], row, [1, 2], z, [2, "b"], ["b", "a"], constants=(0, 1), conj=0, out=z.T) as op:
        copy = again(op)
    assert repr(copy) == repr(op).replace(", closed", "")
    np.testing.assert_allclose(backend.get(result := copy.execute(z)), np.einsum("ai,ij,jb->ba", A - 1j, A[:1], A + 1j))
    assert result.flags.f_contiguous
    assert type(again(to.Contraction("ij->", z, constants=0)).execute()) is type(z)
    with pytest.raises(RuntimeError, match="closed"):
        pickle.dumps(op)


def test_an_optimizer_and_a_tree_keep_what_they_chose():
    tree = cotengra.array_contract_tree(["ij", "jk", "kl"], "il", dict.fromkeys("ijkl", 3), canonicalize=False)
    for optimize in (opt_einsum.RandomGreedy(), tree.remove_ind("j")):
        op = to.Contraction("ij,jk,kl", A, A, A, optimize=optimize)
        ours, theirs = again(op).explain(), op.explain()
        assert (ours.path, ours.slices) == (theirs.path, theirs.slices)


def test_the_options_are_its_own_and_not_the_defaults():
    stored = pickle.dumps(to.Map("i,i->i", lambda x, n, s: x * n + s, A[0], to.Coordinate(3), 2, deterministic=True))
    with to.defaults(deterministic=False, autotune="measure"):
        copy = pickle.loads(stored)
    assert (copy._spec.options.deterministic, copy._spec.options.autotune) == (True, "none")
    assert copy.execute(A[1], to.Coordinate(3), 5).tolist() == [5, 9, 15]


def test_a_program_needs_no_function(backend):
    a = backend.put(A)
    op = to.Program(lambda v, s, n, w: {"y": np.exp(s * v[0] @ w)[:, ::n], "n": n}, [a], 0.1, 2, a, constants=3)
    op.plan()
    copy = again(op)
    result = copy.execute([a], 0.01, 2)
    np.testing.assert_allclose(backend.get(result["y"]), np.exp(0.01 * A @ A)[:, ::2])
    assert result["n"] == 2
    assert str(copy.explain()).partition("steps:")[0] == str(op.explain()).partition("steps:")[0]
    assert copy._plans.first.plan.decisions == op._plans.first.plan.decisions


def square(a):
    return a @ a


@to.compile(deterministic=True)
def cube(a):
    return a @ a @ a


class Named(to.Reduction):
    def __init__(self, name):
        super().__init__("ij->", A)
        self.name = name


def test_compiled_functions_and_subclasses():
    assert again(cube) is cube
    np.testing.assert_array_equal(again(to.compile(square, memory_limit="1MiB"))(A), A @ A)
    copy = again(Named("total"))
    assert (type(copy), copy.name, copy.execute(A)) == (Named, "total", 36)


def test_a_pickle_names_only_the_function_that_restores_it():
    for op in (to.Reduction("ij->", A, op=lambda x, y: x + y + x * y), to.Program(square, A)):
        names = [
            x for _, x, _ in pickletools.genops(pickle.dumps(op)) if isinstance(x, str) and x.startswith("tensorops")
        ]
        assert names == ["tensorops.api.pickling"]


def test_text_cannot_get_into_a_kernel():
    with pytest.raises(ValueError, match="damaged"):
        from_plain({"trace": [1, [{"op": ["x; abort()", [0], False]}], 1]})


def test_a_module_survives_torch_save_and_a_scripts_function_cloudpickle(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("cloudpickle")
    code = """
import cloudpickle, pickle, sys, torch, tensorops as to
@to.compile
def double(x): return 2 * x
layer, x = torch.nn.Linear(2, 2), torch.ones(2, 2, requires_grad=True)
layer.op, layer.double = to.Contraction("ij,jk", 3 * x.detach(), x, constants=0), double
layer.op.execute(x).sum().backward()
torch.save(layer, sys.argv[1])
loaded, sent = torch.load(sys.argv[1], weights_only=False), cloudpickle.dumps(double)
del double
pickle.loads(sent)(loaded.double(loaded.op.execute(x))).sum().backward()
print(x.grad[0, 0].item())
"""
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path / "layer.pt"], text=True) == "30.0\n"
