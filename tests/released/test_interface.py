"""Everything in `interface.toml` is still there. Keywords are really passed, as many arrive through **options."""

import asyncio
import importlib
import inspect
import json
import re
import subprocess
import sys
import tomllib
from functools import partial, reduce
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import opt_einsum
import pytest
import scipy.special

import tensorops as to
from tests.released.write_fixtures import CASES

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
_TABLES = tomllib.loads(Path(__file__).with_name("interface.toml").read_text())
RELEASED = {
    section: {key: words.replace("OPTIONS", _TABLES["lists"]["options"]).split() for key, words in table.items()}
    for section, table in _TABLES.items()
}

M = np.array([[2.0, 1.0], [1.0, 3.0]])
INDEX, MASK = np.array([1, 0]), np.array([True, True])

VALUES = {
    **dict.fromkeys(("out", "c", "stream", "executor", "on_zero", "bits", "cutoff", "strides")),
    **dict.fromkeys(("alpha", "beta", "gamma", "value", "other", "start", "step", "high", "stddev", "seed"), 1),
    **dict.fromkeys(("low", "mean"), 0),
    **dict.fromkeys(("jit", "progress"), False),
    **dict.fromkeys(("deterministic", "blocking"), True),
    **dict.fromkeys(("op", "op_ab", "op_ac", "op_abc", "reduce"), "max"),
    **dict.fromkeys(("op_a", "op_b", "op_c"), "abs"),
    **dict.fromkeys(("engine", "device"), "cpu"),
    "algorithm": "default",
    "autotune": "patient",
    "axes": None,
    "casting": "same_kind",
    "conj": [0],
    "constants": [0],
    "dtype": "float64",
    "max_extent": 1,
    "memory_limit": "1GiB",
    "nest": "right",
    "optimize": "greedy",
    "order": "F",
    "part": "upper",
    "precision": "strict",
    "semiring": "max_plus",
    "tune_seconds": 0.1,
    "workspace": "min",
}
"""For a keyword that the call does not pass already."""

OPERATIONS = {
    "Contraction": (("ij,jk->ik", M, M), (M, M), {}),
    "Permutation": (("ij->ji", M), (), {"a": M}),
    "Reduction": (("ij->i", M), (), {"a": M}),
    "ElementwiseBinary": (("ij,ij->ij", M, M), (), {"a": M, "c": M}),
    "ElementwiseTrinary": (("ij,ij,ij->ij", M, M, M), (), {"a": M, "b": M, "c": M}),
    "Map": (("ij->ij", np.sin, M), (M,), {}),
}
"""The constructor's arguments, and those of a call by position and by name."""


def functions():
    """For each, the arguments by position and by name."""
    product, out = ("ij,jk->ik", M, M), {"out": M.copy()}
    return {
        **{name: (arguments, {}) for name, (arguments, _, _) in OPERATIONS.items()},
        **dict.fromkeys(("contract", "contract_async", "einsum", "einsum_async"), (product, {})),
        **dict.fromkeys(("transpose", "array", "fill.copy_diagonal_out", "indexing.argwhere"), ((), {"a": M})),
        **dict.fromkeys(("fill.identity", "fill.sequential"), ((), out)),
        **dict.fromkeys(("fill.uniform", "fill.gaussian"), ((), out | {"seed": 1})),
        **dict.fromkeys(
            ("fill.constant", "fill.diagonal", "fill.diagonal_only", "fill.off_diagonal_only"), ((), out | {"value": 1})
        ),
        **dict.fromkeys(("linalg.svd", "linalg.qr"), (("ij->ix,xj", M), {})),
        "TensorSpec": ((), {"shape": (2, 2), "dtype": "float64"}),
        "TensorSpec.at": ((to.TensorSpec((2, 2), "float64"),), {"pointer": M.ctypes.data}),
        "compare.bit_equal": ((), {"a": M, "b": M}),
        "compare.relatively_equal": ((), {"a": M, "b": M, "epsilon": 1e-9, "floor": 0}),
        "defaults": ((), {}),
        "elementwise_binary": (OPERATIONS["ElementwiseBinary"][0], {}),
        "elementwise_trinary": (OPERATIONS["ElementwiseTrinary"][0], {}),
        "fill.copy_diagonal_in": ((), out | {"values": M[0]}),
        "fill.linear": ((), out | {"steps": (1, 2)}),
        "indexing.find": (("ij->i", M, 1.0), {}),
        "indexing.gather": (("ij,n->nj", M, INDEX), {}),
        "indexing.scatter": (("nj,n->ij", M, INDEX), out),
        "indexing.masked_get": (("ij,i->nj", M, MASK), {}),
        "indexing.masked_set": (("nj,i->ij", M, MASK), out),
        "linalg.eigh": (("ij->x,ix", M), {}),
        "linalg.inv": (("ij->ji", M), {}),
        "map": (OPERATIONS["Map"][0], {}),
        "permute": (OPERATIONS["Permutation"][0], {}),
        "reduce": (OPERATIONS["Reduction"][0], {}),
        "tensordot": ((), {"a": M, "b": M, "axes": 1}),
    }


def operation(name="Contraction"):
    return getattr(to, name)(*OPERATIONS[name][0])


def resolved(name):
    return reduce(getattr, name.split("."), to)


def valid_call(name, folder):
    """A `partial` that needs no further arguments."""
    owner, _, method = name.partition(".")
    if name == "explain().plot":
        return partial(operation().explain().plot, file=folder / "plan.svg")
    if method in ("save_plan", "load_plan"):
        operation(owner).save_plan(folder / "plan.json")
        return partial(getattr(operation(owner), method), path=folder / "plan.json")
    if method and owner in OPERATIONS:
        return partial(getattr(operation(owner), method), *OPERATIONS[owner][1], **OPERATIONS[owner][2])
    arguments, keywords = functions()[name]
    return partial(resolved(name), *arguments, **keywords)


def finished(result):
    if isinstance(result, to.defaults):
        with result:  # Or its options would hold for the rest of the process.
            return None
    return asyncio.run(result) if inspect.iscoroutine(result) else result


@pytest.mark.parametrize("owner", RELEASED["names"])
def test_names(owner):
    instances = {
        "tensorops": lambda: to,
        "explain()": lambda: operation().explain(),
        "bind()": lambda: operation().bind(M, M),
        "Coordinate": lambda: to.Coordinate(2),
        "TensorSpec": lambda: to.TensorSpec(2, "float64"),
    }
    subject = instances[owner]() if owner in instances else resolved(owner)
    assert [name for name in RELEASED["names"][owner] if not hasattr(subject, name)] == []


def test_a_star_import_gives_every_name():
    assert set(RELEASED["names"]["tensorops"]) - set(to.__all__) <= {"array"}


@pytest.mark.parametrize("name", RELEASED["enums"])
def test_enum_members(name):
    assert [resolved(name)[value.upper()].value for value in RELEASED["enums"][name]] == RELEASED["enums"][name]


@pytest.mark.parametrize("name", RELEASED["keywords"])
def test_keywords(name, tmp_path):
    call = valid_call(name, tmp_path)
    for keyword in [word for word in RELEASED["keywords"][name] if word not in call.keywords] or [None]:
        value = {} if keyword is None else {keyword: VALUES[keyword]}
        if keyword == "beta" and "gamma" not in RELEASED["keywords"][name]:
            value["c"] = call()() if name.endswith("bind") else finished(call())
        finished(call(**value))
    # Otherwise a keyword that is swallowed would pass for one that is known.
    with pytest.raises(TypeError, match="never_released"):
        finished(call(never_released=1))


@pytest.mark.parametrize("optimize", RELEASED["values"]["optimize"])
def test_path_finders(optimize):
    if optimize == "cutensornet":
        np.testing.assert_array_equal(to.einsum("ij,jk", M, M, optimize=optimize), M @ M)  # Two need no search.
    else:
        np.testing.assert_array_equal(to.einsum("ij,jk,kl", M, M, M, optimize=optimize), M @ M @ M)


def test_other_values():
    values = RELEASED["values"]
    ufuncs = {"mul": "multiply", "max": "maximum", "min": "minimum"} | {x: f"logical_{x}" for x in ("or", "and", "xor")}
    for op in values["op"]:
        np.testing.assert_allclose(to.reduce("ij->j", M, op=op), getattr(np, ufuncs.get(op, op)).reduce(M))
    for order in values["einsum order"]:
        assert to.einsum("ij,jk", M, M, order=order).flags.f_contiguous == (order == "F")
    for casting in values["einsum casting"]:
        np.testing.assert_array_equal(to.einsum("ij,jk", M, M, casting=casting), M @ M)
    assert [to.TensorSpec((2, 3), "f4", order=order).strides for order in values["TensorSpec order"]] == [
        (3, 1),
        (1, 2),
    ]
    for part in values["eigh part"]:
        np.testing.assert_allclose(to.linalg.eigh("ij->x,ix", M, part=part)[0], np.linalg.eigvalsh(M))
    devices = [to.TensorSpec(2, "f4", device=device.replace("N", "3")).device for device in values["device"]]
    assert devices == ["cpu", "cuda:0", "cuda:3"]
    for backend in values["backend"]:
        np.testing.assert_array_equal(opt_einsum.contract("ij,jk,kl->li", M, M, M, backend=backend), (M @ M @ M).T)


@pytest.mark.parametrize("name", RELEASED["traceable"]["ufunc"])
def test_traceable_ufuncs(name):
    ufunc = getattr(np, name, None) or getattr(scipy.special, name)
    takes_floats = any(types.startswith("d") for types in ufunc.types)
    operands = [np.array([0.25, 0.5]) + (name == "arccosh") if takes_floats else np.array([5, 2])] * ufunc.nin
    traced = to.map(",".join("i" * ufunc.nin) + "->i", lambda *x: ufunc(*x), *operands)  # noqa: PLW0108
    np.testing.assert_allclose(traced, ufunc(*operands), rtol=1e-12)


@pytest.mark.parametrize(("owner", "name"), [(x, name) for x in ("numpy", "x") for name in RELEASED["traceable"][x]])
def test_traceable_functions_and_methods(owner, name):
    def function(x):
        arguments = {"where": (x, 7), "clip": (1, 2), "astype": (np.int32,)}.get(name, ())
        if owner == "numpy":
            return getattr(np, name)(x, *arguments)
        return getattr(x, name) if name in ("real", "imag") else getattr(x, name)(*arguments)

    np.testing.assert_allclose(to.map("ij->ij", function, M - 1), function(M - 1))


def command(*words):
    """The function behind the installed `tensorops` command."""
    module, _, function = PROJECT["scripts"]["tensorops"].partition(":")
    try:
        return getattr(importlib.import_module(module), function)(list(words))
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize("name", RELEASED["flags"])
def test_flags_are_offered(name, capsys):
    assert command(*name.split()[1:], "--help") == 0
    assert set(RELEASED["flags"][name]) <= set(re.findall(r"--[\w-]+", capsys.readouterr().out))


def test_commands_and_the_cache_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path / "named"))
    flags = (
        "--dtype float32 --device cpu --tune --tune-seconds 0.1 --optimize greedy --memory-limit 1GiB "
        "--workspace max --engine cpu --precision strict --save plan.json --plot plan.svg"
    )
    assert command("explain", "bij,bjk->bik", "b=40,i=8,j=8,k=8", *flags.split()) == 0
    assert {file.name for file in tmp_path.iterdir()} == {"named", "plan.json", "plan.svg"}
    for words in ("info", "cache", "cache list", "cache clear"):
        capsys.readouterr()
        assert command(*words.split()) == 0
        assert str(tmp_path / "named") in capsys.readouterr().out


def test_python_m():
    printed = subprocess.check_output([sys.executable, "-m", "tensorops", "--version"], text=True, cwd=ROOT)
    assert printed == f"tensorops {to.__version__}\n"


def test_nvtx_ranges_and_the_logger(monkeypatch, caplog):
    ranges = []
    monkeypatch.setitem(sys.modules, "cupy.cuda.nvtx", SimpleNamespace(RangePush=ranges.append, RangePop=lambda: None))
    monkeypatch.setenv("TENSOROPS_NVTX", "1")
    with caplog.at_level("INFO", "tensorops"):
        to.einsum("ij,jk", M, M)
    assert ranges == ["tensorops plan 'ij,jk'", "tensorops 'ij,jk'"]
    assert {record.name.partition(".")[0] for record in caplog.records} == {"tensorops"}


def test_extras_and_the_variables_of_the_tests():
    assert set(RELEASED["lists"]["extras"]) <= set(PROJECT["optional-dependencies"])
    assert "TENSOROPS_EXTRAS" in (ROOT / "tests" / "run").read_text()
    assert "TENSOROPS_REQUIRE_GPU" in (ROOT / "tests" / "conftest.py").read_text()


def test_torch_operators():
    torch = pytest.importorskip("torch")
    importlib.import_module("tensorops.interop.torch_operator")
    call, operators = "Tensor[] inputs, str recipe, Scalar[] scalars", torch.ops.tensorops
    assert str(operators.contract.default._schema) == f"tensorops::contract({call}) -> Tensor"
    assert str(operators.contract_backward.default._schema) == (
        f"tensorops::contract_backward({call}, Tensor gradient, bool[] wanted) -> Tensor[]"
    )
    x = torch.tensor(M)
    for name in ("contract", "einsum"):
        recipe = json.dumps([name, "ij,jk->ik", {"precision": "strict"}])
        torch.testing.assert_close(operators.contract([x, x], recipe, [1]), x @ x)
        torch.testing.assert_close(operators.contract_backward([x, x], recipe, [1], x, [True, False]), [x @ x.T])


def test_plan_fields(tmp_path):
    written = set()
    for case in CASES.values():
        case.build(case.operands).save_plan(tmp_path / "plan.json")
        fields = json.loads((tmp_path / "plan.json").read_text())
        written |= {*fields, *(f"steps[].{name}" for name in fields["steps"][0])}
        written |= {f"{part}.{name}" for part in ("problem", "environment") for name in fields[part]}
    assert set(RELEASED["lists"]["plan-fields"]) <= written


@pytest.mark.parametrize("module", RELEASED["imports"])
def test_documented_imports(module):
    assert [name for name in RELEASED["imports"][module] if not hasattr(importlib.import_module(module), name)] == []
