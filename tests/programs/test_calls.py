"""A `Program` is called, bound, awaited, saved and closed like any other operation."""

import asyncio
import copy
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tensorops as to
from tests.support.background import finish_background_work

X, H, G = np.random.default_rng(0).standard_normal((3, 96, 96)) / 10


def step(x, operators, dt, name="euler"):
    change = operators["h"] @ x - operators["g"] @ x + x @ x.T
    return x - dt * change, {"norm": np.abs(change).max()}


def check(get, result, x=X, dt=0.1):
    new, others = step(x, {"h": H, "g": G}, dt)
    np.testing.assert_allclose(get(result[0]), new, atol=1e-13)
    np.testing.assert_allclose(get(result[1]["norm"]), others["norm"])


@pytest.fixture
def arguments(backend):
    return backend.put(X.copy()), {"h": backend.put(H.copy()), "g": backend.put(G.copy())}, 0.1, "euler"


@pytest.mark.parametrize("autotune", ["none", "incremental", "measure"])
def test_each_call_brings_its_own_arrays_and_scalars(backend, arguments, autotune):
    with to.Program(step, *arguments, autotune=autotune, tune_seconds=0.05) as op:
        cases = [(X * n, 0.25 * n) for n in range(7)] + [(X.T, 1), (X[::-1], np.float32(2))]
        results = [op.execute(backend.put(x), dict(reversed(arguments[1].items())), dt, "euler") for x, dt in cases]
    for result, (x, dt) in zip(results, cases, strict=True):
        check(backend.get, result, x, dt)


def test_constants_are_copied_and_left_out_of_calls(backend, arguments):
    with to.Program(step, *arguments, constants=(1, -1)) as op:
        arguments[1]["h"].fill(np.nan)
        check(backend.get, op.execute(arguments[0], 0.5), dt=0.5)
        check(backend.get, copy.copy(op).execute(arguments[0], 0.1))


def test_results_share_no_memory(backend):
    x, same = backend.put(X), to.compile(lambda x: (x, x, x.T, x[1:]))
    results = [*same(x), *same(x)]
    assert len({backend.pointer(one) for one in (x, *results)}) == 9
    for result, expected in zip(results, [X, X, X.T, X[1:]] * 2, strict=True):
        np.testing.assert_array_equal(backend.get(result), expected)


def test_out_may_overlap_the_arguments(backend, arguments):
    out = arguments[0], {"norm": backend.put(np.zeros(()))}
    result = to.Program(step, *arguments).execute(*arguments, out=out)
    assert result[0] is out[0]
    check(backend.get, out)
    a, b = backend.put(H.copy()), backend.put(G.copy())
    to.Program(lambda a, b: (b, a), a, b).execute(a, b, out=(a, b.T))
    np.testing.assert_array_equal([backend.get(a), backend.get(b)], [G, H.T])


@pytest.mark.parametrize(
    ("position", "wrong", "error", "message"),
    [
        (0, X[1:], ValueError, r"x has shape \(95, 96\), but the program is for \(96, 96\)"),
        (1, {"h": H, "g": G.astype("f4")}, TypeError, r"operators\['g'\] is float32"),
        (1, {"h": H}, TypeError, r"operators is a dict of \['h'\]"),
        (2, 1j, TypeError, "dt is a scalar of type complex"),
        (3, "midpoint", ValueError, "name is 'midpoint', but the program is for 'euler'"),
        (3, None, TypeError, "name is None"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(position, wrong, error, message):
    arguments, out = [X, {"h": H, "g": G}, 0.1, "euler"], (np.zeros_like(X), {"norm": np.zeros(())})
    op, arguments[position] = to.Program(step, *arguments), wrong
    with pytest.raises(error, match=message):
        op.execute(*arguments, out=out)
    assert not out[0].any()


def test_it_is_built_from_specs_and_refuses_calls_once_closed(backend, arguments):
    spec = to.TensorSpec(X.shape, X.dtype, device=backend.device)
    with to.Program(step, spec, {"h": spec, "g": spec}, 0.0, "euler") as op:
        check(backend.get, op.execute(*arguments))
    with pytest.raises(RuntimeError, match="closed"):
        op.execute(*arguments)


def test_a_bound_call_reads_the_present_contents(backend, arguments):
    with to.Program(step, *arguments) as op:
        iterate = op.bind(*arguments, out=(arguments[0], {"norm": backend.put(np.zeros(()))}))
        iterate()
        check(backend.get, iterate(), step(X, {"h": H, "g": G}, 0.1)[0])


def test_threads_and_tasks_share_one_program(backend, arguments):
    x, operators, _, name = arguments
    sizes = [0.125 * n for n in range(12)]

    async def gathered():
        return await asyncio.gather(*[op.execute_async(x, operators, dt, name) for dt in sizes])

    with to.Program(step, *arguments) as op, ThreadPoolExecutor(4) as pool:
        results = [*pool.map(lambda dt: op.execute(x, operators, dt, name), sizes), *asyncio.run(gathered())]
    for result, dt in zip(results, sizes * 2, strict=True):
        check(backend.get, result, dt=dt)


def test_a_hot_program_is_tuned_between_calls(backend, arguments):
    with to.Program(step, *arguments, autotune="incremental", tune_seconds=0.05) as op:
        op.execute(*arguments)
        op._plans.first.calls_until_tuning = -1
        check(backend.get, op.execute(*arguments))
        finish_background_work()
        op._plans.promotion.result()
        check(backend.get, op.execute(*arguments))


def test_deterministic_programs_repeat_their_bits(backend, arguments):
    first, second = (backend.get(to.compile(step, deterministic=True)(*arguments)[0]) for _ in range(2))
    assert first.tobytes() == second.tobytes()


def test_a_saved_plan_is_followed_without_a_search(backend, arguments, tmp_path, monkeypatch):
    saved = to.Program(step, *arguments)
    saved.save_plan(tmp_path / "plan.json")
    monkeypatch.delattr("tensorops.compiler.programs.factor.search")
    with to.Program(partial(step), *arguments) as op:
        op.load_plan(tmp_path / "plan.json")
        check(backend.get, op.execute(*arguments))
        assert op.explain().flops == saved.explain().flops
        assert "note:" not in str(op.explain())


@pytest.mark.parametrize("other", [lambda x, h: h @ x + 2 * x, lambda x, h: x @ h + x, lambda x, h: h @ x + abs(x)])
def test_the_plan_of_another_function_is_refused(other, tmp_path):
    to.Program(lambda x, h: h @ x + x, X, H).save_plan(tmp_path / "plan.json")
    with pytest.raises(ValueError, match=r"plan\.json.*function"):
        to.Program(other, X, H).load_plan(tmp_path / "plan.json")


def test_damaged_choices_are_refused_or_still_right(tmp_path):
    arguments, file, rng = (X, {"h": H, "g": G}, 0.1), tmp_path / "plan.json", np.random.default_rng(0)
    (op := to.Program(step, *arguments)).save_plan(file)
    fields, refusals = json.loads(file.read_text()), []
    for _ in range(40):
        path = copy.deepcopy(fields["path"])
        choice = path[rng.integers(len(path))]
        place = rng.integers(len(choice) + 1)
        choice[place : place + rng.integers(2)] = rng.integers(-2, 4, rng.integers(2)).tolist()
        file.write_text(json.dumps(fields | {"path": path}))
        try:
            op.load_plan(file)
        except ValueError as error:
            refusals.append(str(error))
        check(np.asarray, op.execute(*arguments))
    assert refusals
    assert all("factorisation does not fit" in message for message in refusals)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_results_are_arrays_of_the_arguments_library(backend, library):
    xp = pytest.importorskip(library)
    if library == "torch":
        arrays = [xp.tensor(x, dtype=xp.float32, device=backend.device) for x in (X, H)]
    else:
        device = pytest.importorskip("jax").devices("cpu" if backend.device == "cpu" else "gpu")[0]
        arrays = [xp.asarray(x, "float32", device=device) for x in (X, H)]
    results = to.compile(lambda x, h: (h @ x + 1, x.sum()))(*arrays)
    for result, expected in zip(results, (H @ X + 1, X.sum()), strict=True):
        assert (type(result), result.dtype, result.device) == (type(arrays[0]), arrays[0].dtype, arrays[0].device)
        np.testing.assert_allclose(result.tolist(), expected, rtol=1e-5)


@pytest.mark.gpu
def test_host_arrays_travel_to_a_named_device():
    result = to.compile(step, device="cuda:0")(X, {"h": H, "g": G}, 0.1)
    assert type(result[0]) is np.ndarray
    check(np.asarray, result)


@pytest.mark.gpu
def test_calls_keep_their_order_on_a_stream_and_in_a_captured_graph():
    import cupy

    x, operators = cupy.asarray(X), {"h": cupy.asarray(H), "g": cupy.asarray(G)}
    stream = cupy.cuda.Stream(non_blocking=True)
    out, expected = (x, {"norm": cupy.zeros(())}), X
    cupy.cuda.Device().synchronize()
    with to.Program(step, x, operators, 0.1) as op:
        for _ in range(3):
            op.execute(x, operators, 0.1, out=out, stream=stream)
        bound = op.bind(x, operators, 0.1, out=out, stream=stream)
        stream.begin_capture()
        bound()
        graph = stream.end_capture()
        graph.launch(stream)
        graph.launch(stream)
        stream.synchronize()
    for _ in range(4):
        expected, _ = step(expected, {"h": H, "g": G}, 0.1)
    check(cupy.asnumpy, out, expected)
