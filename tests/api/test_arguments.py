"""Options, specs, scalars and `out`: what is accepted, and what a refusal says."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorops as to
from tensorops.base.options import parse_options
from tensorops.base.sizes import Share

A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)


def test_a_call_on_the_cpu_loads_no_gpu_library_framework_or_plotting():
    code = "import sys, tensorops.cli; tensorops.einsum('i', [1]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "tensorops" in loaded
    assert not {"cuda", "cupy", "cuquantum", "nvmath", "torch", "jax", "matplotlib", "networkx"}.intersection(loaded)


@pytest.mark.parametrize(
    ("given", "parsed"),
    [
        (2**30, 2**30),
        (1e6, 10**6),
        ("1GiB", 2**30),
        (" 1.5 mb ", 1_500_000),
        ("50 %", Share(0.5)),
        (" MAX", "max"),
        (0, 0),
    ],
)
def test_ways_to_write_a_workspace(given, parsed):
    assert parse_options({"workspace": given}) == {"workspace": parsed}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"autotune": "fast"}, ValueError, "autotune='fast' is not one of 'none', 'patient', 'measure', 'incremental'"),
        ({"workspace": "lots"}, ValueError, "'default', 'min', 'max', nor a limit"),
        ({"workspace": -1}, ValueError, "workspace=-1"),
        ({"workspace": "150%"}, ValueError, "workspace='150%'"),
        ({"tune_seconds": float("nan")}, ValueError, "tune_seconds=nan"),
        ({"blocking": "no"}, ValueError, "blocking='no' is not True or False"),
        ({"device": "gpu"}, ValueError, "'cpu' or 'cuda:N'"),
        ({"engine": "cutensor"}, ValueError, "cutensor engine does not run on cpu"),
        ({"algorithm": "gett", "engine": "kernels"}, ValueError, "select cuTENSOR"),
        ({"autotun": "none"}, TypeError, "unknown argument 'autotun'; the options are autotune"),
        ({"conj": (2,)}, ValueError, "operand 2, but there are 2"),
        ({"conj": True}, TypeError, "positions of operands"),
        ({"dtype": "int32"}, TypeError, "float64, and storing it as int32"),
        ({"dtype": "quad"}, TypeError, "dtype is 'quad'"),
        ({"alpha": 1j}, TypeError, "alpha=1j is complex, but the result is float64"),
        ({"alpha": 10**400}, ValueError, "alpha is too large"),
        ({"workspace": 10**400}, ValueError, "nor a limit"),
        ({"alpha": "2"}, TypeError, "alpha must be a number"),
        ({"beta": 1}, ValueError, "pass c= or out="),
        ({"beta": 1, "c": A}, ValueError, r"c has shape \(2, 3\), but the result has shape \(2, 4\)"),
        ({"out": A.copy()}, ValueError, r"out has shape \(2, 3\), but the result has shape \(2, 4\)"),
        ({"out": [[0.0] * 4] * 2}, TypeError, "out must be an array"),
        ({"out": np.broadcast_to(0.0, (2, 4))}, ValueError, "read-only"),
        ({"out": np.ndarray((2, 4), float, np.zeros(9), 0, (16, 8))}, ValueError, "overlaps itself"),
        ({"stream": 0}, ValueError, "operands are on the CPU"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message) as caught:
        to.contract("ij,jk", A, B, **keywords)
    assert isinstance(caught.value, to.TensorOpsError)
    assert str(caught.value).startswith("'ij,jk': ")


def test_an_interleaved_out_does_not_overlap_itself():
    out = np.ndarray((2, 3), float, np.zeros(8), 0, (24, 16))
    np.testing.assert_array_equal(to.permute("ij", A, out=out), A)


def test_another_shape_or_dtype_is_refused_and_out_is_untouched(backend):
    a, b, out = backend.put(A), backend.put(B), backend.put(np.full((2, 4), 7.0))
    with to.Contraction("ij,jk", a, b) as operation:
        with pytest.raises(ValueError, match=r"operand 1 has shape \(3, 3\), but the operation is for \(3, 4\)"):
            operation.execute(a, b[:, :3], out=out)
        with pytest.raises(TypeError, match="operand 0 is float32, but the operation is for float64"):
            operation.execute(backend.put(A.astype("f")), b, out=out)
        with pytest.raises(ValueError, match=r"takes 2 operand\(s\), not 1"):
            operation.execute(a, out=out)
    assert (backend.get(out) == 7).all()


def test_elementwise_operations_sum_nothing_and_max_needs_an_element():
    with pytest.raises(ValueError, match="mode 'j' is missing from the result"):
        to.permute("ij->i", A)
    with pytest.raises(ValueError, match="mode 'j' has extent 0, and the max of nothing"):
        to.reduce("ij->i", A[:, :0], op="max")


def test_scalars_of_integer_operations_must_be_whole(backend):
    a = backend.put(np.array([1, 2, 200], np.uint8))
    np.testing.assert_array_equal(backend.get(to.permute("i", a, alpha=np.float32(-2))), [254, 252, 112])
    np.testing.assert_array_equal(backend.get(to.permute("i", a, alpha=0.5, dtype=float)), [0.5, 1, 100])
    with pytest.raises(TypeError, match=r"alpha=0\.5 does not fit uint8"):
        to.permute("i", a, alpha=0.5)


def test_a_function_promotes_c_too():
    result = to.contract("ij,jk", A, B, beta=1j, c=np.ones((2, 4), complex))
    np.testing.assert_array_equal(result, A @ B + 1j)


def test_specs_describe_operands_and_the_result(backend):
    a, b = (to.TensorSpec(x.shape, "Float64", order="f", device=backend.device.upper()) for x in (A, B))
    out = to.TensorSpec((2, 4), "float32", order="F", device=backend.device)
    assert a.strides == (1, 2)
    result = to.Contraction("ij,jk", a, b, out=out).execute(backend.put(A), backend.put(B))
    assert (result.dtype, result.flags.f_contiguous) == (np.float32, True)
    np.testing.assert_array_equal(backend.get(result), A @ B)


def test_raw_pointers(backend):
    a, b, out = backend.put(A), backend.put(B), backend.put(np.zeros((2, 4)))
    reversed_rows = to.TensorSpec((2, 3), float, strides=(-3, 1), device=backend.device)
    whole_b, whole_out = (to.TensorSpec(x.shape, float, device=backend.device) for x in (b, out))
    raw = reversed_rows.at(backend.pointer(a) + 24), whole_b.at(backend.pointer(b))
    with to.Contraction("ij,jk", reversed_rows, whole_b) as operation:
        operation.execute(*raw, out=whole_out.at(backend.pointer(out)))
        with pytest.raises(TypeError, match=r"raw pointers.*pass out="):
            operation.execute(*raw)
        with pytest.raises(TypeError, match="a TensorSpec holds no data"):
            operation.execute(reversed_rows, whole_b)
    np.testing.assert_array_equal(backend.get(out), A[::-1] @ B)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: to.TensorSpec((2, -1), float), "negative extent"),
        (lambda: to.TensorSpec((2.5,), float), "sequence of integers"),
        (lambda: to.TensorSpec((2, 3), float, strides=(1,)), "one stride for each axis"),
        (lambda: to.TensorSpec((2,), float).at(0), "not a usable address"),
    ],
    ids=range(4),
)
def test_bad_specs(make, message):
    with pytest.raises(to.TensorOpsError, match=message):
        make()


def test_a_result_that_cannot_fit_is_refused_with_its_size(backend):
    long = backend.put(np.ones(2**20))
    with pytest.raises(MemoryError, match=r"float64 of shape \(1048576, 1048576\), needs 8.0 TiB"):
        to.einsum("i,j", long, long)


def test_a_missing_gpu_library_gives_the_install_command():
    code = "import sys, tensorops as to; sys.modules['cupy'] = None; to.einsum('i', [1.0], device='cuda:0')"
    message = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False).stderr
    assert "DeviceError: 'i': the GPU needs cupy" in message
    assert "pip install '.[cu13]'" in message


def test_defaults_hold_for_a_block_on_this_thread_only():
    elsewhere = []
    with to.defaults(engine="cutensor"):
        with pytest.raises(ValueError, match="does not run on cpu"):
            to.einsum("ij,jk", A, B)
        to.einsum("ij,jk", A, B, engine=None)
        thread = threading.Thread(target=lambda: elsewhere.append(to.einsum("ij,jk", A, B)))
        thread.start()
        thread.join()
    np.testing.assert_array_equal([elsewhere[0], to.einsum("ij,jk", A, B)], [A @ B] * 2)


def test_defaults_hold_for_the_process_when_merely_called():
    to.einsum("ij,jk", A, B)
    to.defaults(engine="cutensor")
    try:
        with to.defaults(engine="cpu"):
            to.einsum("ij,jk", A, B)
        with pytest.raises(ValueError, match="does not run on cpu"):
            to.einsum("ij,jk", A, B)
    finally:
        to.defaults(engine=None)


def test_defaults_meant_for_a_block_are_never_seen_by_other_threads():
    about_to_be_entered = to.defaults(engine="cutensor")
    with ThreadPoolExecutor() as pool:
        np.testing.assert_array_equal(pool.submit(to.einsum, "ij,jk", A, B).result(), A @ B)
    with about_to_be_entered:
        pass


def test_wrong_arguments_to_bind_name_the_class():
    with pytest.raises(to.TensorOpsError, match="Permutation got an unexpected keyword argument 'gamma'"):
        to.Permutation("ij", A).bind(A, gamma=1)


@pytest.mark.parametrize("method", ["execute", "bind"])
def test_an_error_names_the_expression_once(method):
    integers = np.arange(3)
    with pytest.raises(TypeError) as raised:
        getattr(to.ElementwiseBinary("i,->i", integers, 2), method)(integers, 2.5)
    assert str(raised.value).count("'i,->i'") == 1
