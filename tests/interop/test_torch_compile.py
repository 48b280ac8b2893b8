"""The custom operator under torch.compile. Inductor is left to the GPU, as on a CPU it needs a C++ compiler."""

import gc
import subprocess
import sys
import weakref
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest

import tensorops as to
from tensorops.transforms import fixed_shapes

torch = pytest.importorskip("torch")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return request.param


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_compiled_agrees(compiled, function, inputs):
    ours, eager = compiled(*inputs), function(*inputs)
    torch.testing.assert_close(ours, eager)
    weights = torch.randn_like(eager)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs, weights), torch.autograd.grad(eager, inputs, weights))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_every_form_is_traced_into_one_graph(device, dtype):
    a, b = inputs = leaves(device, (3, 3), (3, 4), dtype=dtype)
    operation = to.Contraction("ij,jk,kl->il", a.detach(), a, b, constants=0)

    def function(a, b):
        x = to.einsum("ii,ij,ik->jk", a, b, b.conj(), optimize=[(0, 1), (0, 1)]).sin()
        x = x + to.einsum("...j,...k->jk", b, b)
        x = to.contract(b, ["row", 7], x, [7, "col"], ["row", "col"], conj=(0,), alpha=0.5, beta=2, c=b, dtype=dtype)
        x = to.transpose(to.tensordot(x, a, ([0], [1]), precision=to.Precision.STRICT))
        return to.einsum(operation.execute(a, x), [5, 1], a, [5, 0])

    assert_compiled_agrees(torch.compile(function, fullgraph=True, backend="aot_eager"), function, inputs)


def test_symbolic_extents_need_one_compilation(device):
    def function(a, b):
        b = to.map("jk,k->jk", np.hypot, b, to.reduce("jk->k", b, op="max"))
        b = to.reduce("jk->jk", b, beta=b.shape[1], c=b)
        return to.contract("...ij,jk,lk->...il", a, b, b, alpha=1 / b.shape[0])

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_compiled_agrees(compiled, function, leaves(device, (2, 3, 4), (4, 5)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_compiled_agrees(compiled, function, leaves(device, (6, 7, 8), (8, 9)))


def test_labels_and_options_that_change_between_calls(device):
    def function(a, b, label, conj):
        return to.contract(a, [0, 1], b, [label, 2], b, [2, 3], [0, 3], conj=conj, optimize=[(conj, 2), (0, 1)])

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = leaves(device, (3, 3), (3, 3), dtype=torch.complex128)
    for label, conj in [(1, 0), (0, 1), (2, 1)]:
        torch.testing.assert_close(compiled(*inputs, label, conj), function(*inputs, label, conj))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_an_unbounded_extent(device, strict):
    class Gram(torch.nn.Module):
        def forward(self, x):
            x = to.map(
                "bi,->bi", np.divide, to.indexing.gather("bi,n->bn", x, [0, 1, 2]) * len(x.T), 3 + 0 * x.shape[0]
            )
            return to.einsum("bi,ij->bj", x, to.contract("bi,bj->ij", x, x, alpha=1 / x.shape[0]))

    example, x = torch.randn(4, 3, device=device), torch.randn(7, 3, device=device)
    exported = torch.export.export(Gram(), (example,), dynamic_shapes=({0: torch.export.Dim("b")},), strict=strict)
    torch.testing.assert_close(exported.module()(x), x @ (x.T @ x) / 7)


def test_an_extent_that_depends_on_the_data(device):
    def function(x, w):
        return to.einsum("bi,ij->bj", x[x[:, 0] > 0], w)

    x, w = torch.randn(9, 3, device=device), torch.randn(3, 2, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(torch.compile(function, fullgraph=True, backend="aot_eager")(x, w), function(x, w))


def test_the_backward_pass_has_the_defaults_of_the_forward_pass(device, monkeypatch):
    from tensorops.interop import torch_autograd

    seen, backward_of = [], torch_autograd.backward_of
    monkeypatch.setattr(torch_autograd, "backward_of", lambda op: seen.append(op._spec.options) or backward_of(op))
    compiled = torch.compile(lambda a: to.einsum("ij,ji", a, a), fullgraph=True, backend="aot_eager")
    with to.defaults(deterministic=True, workspace="10%"):
        result = compiled(*leaves(device, (3, 3)))
    result.backward()
    assert [options.deterministic for options in seen] == [True]


@pytest.fixture
def programs(monkeypatch):
    """Those that were made for calls with fixed shapes."""
    made, make = [], fixed_shapes._program
    monkeypatch.setattr(fixed_shapes, "_program", lambda *call: made.append(make(*call)) or made[-1])
    monkeypatch.setattr(fixed_shapes, "_tunings", fixed_shapes.RateLimit(2, 1e3))
    return made


@pytest.mark.parametrize(("dynamic", "count"), [(False, 4), (True, 0)])
def test_only_fixed_shapes_get_programs_of_their_own(device, programs, dynamic, count):
    def function(a, b):
        return to.einsum("ij,jk->ik", a, b) * to.einsum("ij,jk->ik", a, b.T) + to.einsum("ij,jk->ik", a.sin(), b)

    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for _ in range(2):
        assert_compiled_agrees(compiled, function, leaves(device, (5, 4), (4, 4)))
    assert [program._spec.options.autotune for program in programs] == ["incremental"] * count


@pytest.mark.parametrize("keywords", [{"deterministic": True}, {"optimize": [(0, 1)]}, {"memory_limit": "1MiB"}])
def test_a_call_that_states_how_to_plan_stays_a_contraction(device, programs, keywords):
    function = partial(to.einsum, "ij,jk->ik", **keywords)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_compiled_agrees(compiled, function, leaves(device, (5, 4), (4, 4)))
    assert programs == [None, None]


@pytest.mark.gpu
def test_a_few_long_calls_are_tuned_at_once_unless_told_otherwise(programs):
    def function(a):
        once = to.einsum("ij,ij->i", a, a, autotune="none", tune_seconds=0.1)
        return once + to.einsum("ij,ij->j", a, a, tune_seconds=0.1) + to.einsum("ij,ji->j", a, a)

    a = torch.randn(1024, 1024, dtype=torch.float64, device="cuda")
    result = torch.compile(function, fullgraph=True, backend="aot_eager")(a)
    torch.testing.assert_close(result, (a * a).sum(1) + (a * a).sum(0) + (a * a.T).sum(0))
    assert [program._spec.options.autotune for program in programs] == ["none", "measure", "incremental"]


def test_a_compiled_function_is_repeated_on_new_tensors_and_numbers(device):
    def function(a, b, alpha):
        return to.contract("ij,jk,lk->il", a[1:], b, b, alpha=alpha)

    compiled = torch.compile(function, fullgraph=True, dynamic=False, backend="aot_eager")
    for alpha in (0.5, 0.5, 0.5, 0, 0, 1, 1):
        inputs = leaves(device, (4, 3), (3, 5))
        assert_compiled_agrees(partial(compiled, alpha=alpha), partial(function, alpha=alpha), inputs)


def test_a_schedule_of_scalars_may_start_from_zero(device):
    function = lambda a, alpha: to.contract("ij,jk->ik", a, a, alpha=alpha)  # noqa: E731
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for alpha in (0.0, 0.1, 0.2):
        assert_compiled_agrees(partial(compiled, alpha=alpha), partial(function, alpha=alpha), leaves(device, (3, 3)))


def test_a_changing_integer_gets_no_program_for_each_value(programs):
    torch.compiler.reset()
    compiled = torch.compile(lambda a, n: to.contract("i,i->", a, a, alpha=n), fullgraph=True, backend="aot_eager")
    assert [compiled(torch.ones(3), n).item() for n in range(2, 7)] == [6, 9, 12, 15, 18]
    assert len(programs) == 1


def test_a_repeated_call_refuses_a_view_whose_storage_was_freed():
    whole, compiled = torch.ones(10), torch.compile(lambda a: to.einsum("i,i->", a, a), backend="aot_eager")
    view = whole[8:]
    assert [compiled(view).item() for _ in range(2)] == [2, 2]
    whole.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="storage was freed"):
        compiled(view)


@pytest.mark.gpu
def test_a_capture_may_bring_another_alignment():
    flat, graph = torch.randn(4100, dtype=torch.float64, device="cuda"), torch.cuda.CUDAGraph()
    compiled = torch.compile(lambda a: to.einsum("ij,jk->ik", a, a), fullgraph=True, backend="aot_eager")
    compiled(flat[:4096].view(64, 64))
    a = flat[2:4098].view(64, 64)
    with torch.cuda.graph(graph):
        result = compiled(a)
    graph.replay()
    torch.testing.assert_close(result, a @ a)


def test_autocast_is_traced(device):
    def function(a, b):
        with torch.autocast(a.device.type, torch.bfloat16):
            return to.einsum("ij,jk", a, b)

    inputs = leaves(device, (2, 3), (3, 4), dtype=torch.float32)
    assert_compiled_agrees(torch.compile(function, fullgraph=True, backend="aot_eager"), function, inputs)


def test_what_the_operator_cannot_express_breaks_the_graph(device):
    def function(a, out):
        return to.einsum("ij,jk", a + 1, a, out=out) * 2

    a, out = torch.randn(3, 3, device=device), torch.empty(3, 3, device=device)
    with pytest.raises(Exception, match="without out="):
        torch.compile(function, fullgraph=True, backend="eager")(a, out)
    torch.testing.assert_close(torch.compile(function, backend="eager")(a, out), 2 * (a + 1) @ a)


SCALE = 2.0


def test_a_call_in_parts_breaks_the_graph(device, tmp_path):
    a = torch.ones(3, 3, device=device)
    operation = to.Contraction("ij->", a)

    def function(x):
        return to.contract("ij->", 2 * x, checkpoint=tmp_path / "run") + operation.execute_scaled(x, progress=True)[0]

    assert torch.compile(function, backend="eager")(a) == 27
    assert (tmp_path / "run").exists()


def scaled(x):
    return SCALE * x


def test_a_number_that_a_function_captures_is_never_stale(monkeypatch):
    def closure(k):
        return lambda x: scaled(np.sin(x)) + k

    def function(a, k, outer):
        return to.map("i", lambda x: x * k + SCALE, to.permute("i", a, op_a=outer))

    a, compiled = torch.ones(2, dtype=torch.float64), torch.compile(function, fullgraph=True, backend="eager")
    for scale, k, shift in [(2.0, 1, 1.0), (3.0, 1, 1.0), (3.0, 1, 5.0), (4.0, 1, 6.0)]:
        monkeypatch.setitem(globals(), "SCALE", scale)
        torch.testing.assert_close(compiled(a, k, closure(shift)), (scale * a.sin() + shift) * k + scale)


class Activated(torch.nn.Module):
    def __init__(self, activation, scale):
        super().__init__()
        self.function, self.scale = lambda x: 2 * activation(x), scale

    def forward(self, a, k):
        return to.map("i", lambda x: x * self.scale, to.map("i", lambda x: x + k, to.map("i", self.function, a)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_other_functions_modules_and_changing_numbers_are_never_stale():
    a = torch.ones(2)
    for k, activation in enumerate([np.sin, np.cos, scaled]):
        module = Activated(activation, k + 2.0)
        torch.testing.assert_close(torch.compile(module, backend="eager")(a, k / 2), module(a, k / 2))
        whole = torch.compile(lambda a, f=module.function: to.map("i", f, a), fullgraph=True, backend="eager")
        torch.testing.assert_close(whole(a), torch.full_like(a, 2 * activation(1.0)))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_pytorchs_own_functions_cannot_do_breaks_the_graph():
    a, compile = torch.diag(torch.tensor([1.0, 0.01])), partial(torch.compile, backend="aot_eager")
    assert compile(lambda a: to.linalg.svd("ij->ix,xj", a, cutoff=0.1))(a)[1].tolist() == [1]
    assert compile(lambda a: to.indexing.gather("ij,n->nj", a, [0], out=torch.empty(1, 2)))(a).tolist() == [[1, 0]]
    assert type(compile(lambda a: to.linalg.inv("ij->ji", a))(np.eye(2))) is np.ndarray


def test_closing_frees_the_constants_of_a_compiled_operation():
    (a,) = leaves("cpu", (2, 2))
    with to.Contraction("ij,jk", a, a.detach(), constants=1) as operation:
        constants, compiled = (
            weakref.ref(operation._plans.constants),
            torch.compile(lambda a: operation.execute(a) + 1, backend="aot_eager"),
        )
        compiled(a).sum().backward()
    gc.collect()
    assert constants() is None
    with pytest.raises(RuntimeError, match="closed"):
        compiled(a)


def test_a_function_that_reads_an_object_breaks_the_graph():
    settings, a = SimpleNamespace(), torch.ones(2)

    def shifted(x):
        return x + settings.shift

    compiled = torch.compile(lambda a: to.map("i", shifted, a + 1), backend="eager")
    for settings.shift in (1, 2):
        torch.testing.assert_close(compiled(a), a + 1 + settings.shift)


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclass
class State:
    x: Any
    steps: int


@to.compile
def advanced(state, pair, *, rate):
    return State(state.x + rate * state.steps * pair.first @ pair.second, state.steps + 1), Pair(state.x.sum(), "sum")


def test_a_program_keeps_its_structures_and_takes_any_float(device):
    def function(a, rate):
        state, pair = advanced(State(a, 2), Pair(a, a.T), rate=rate)
        state, _ = advanced(State(state.x[:2, :2], state.steps), Pair(a[:2], a[:2].T), rate=rate)
        return state.x * state.steps + pair.first * len(pair.second)

    compiled, (a,) = torch.compile(function, fullgraph=True, backend="aot_eager"), leaves(device, (3, 3))
    for rate in (0.5, 0.25, 0.125):
        assert_compiled_agrees(partial(compiled, rate=rate), partial(function, rate=rate), [a])


def test_a_saved_export_of_every_kind_of_call_runs_in_another_process(tmp_path):
    x = torch.arange(9.0).reshape(3, 3) / 9

    class Layers(torch.nn.Module):
        reduction = to.Reduction("ij->j", x, op="logaddexp")

        def forward(self, a):
            b = to.map("ij->ji", lambda v: np.where(v > 0.5, v, np.float32(0.1) * v), a)
            b = to.contract("ij,jk", b, a, alpha=0.5, beta=2, c=a)
            return self.reduction.execute(advanced(State(b, 1), Pair(a, b), rate=0.5)[0].x)

    torch.testing.assert_close(torch.export.export(Layers(), (x,), strict=True).module()(x), Layers()(x))
    torch.export.save(torch.export.export(Layers(), (x,)), tmp_path / "layers.pt2")
    code = f"""
import torch, tensorops.interop.torch_operator
print(*torch.export.load({str(tmp_path / "layers.pt2")!r}).module()(torch.eye(3)).tolist())
"""
    found = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert list(map(float, found)) == pytest.approx(Layers()(torch.eye(3)).tolist())


def test_the_operator_passes_torchs_own_checks(device):
    import tensorops.interop.torch_operator  # noqa: F401

    arguments = leaves(device, (2, 2, 3), (3, 4), (1, 4)), '["contract", "iij,jk->ik", {}]', [2.0, 3.0]
    assert set(torch.library.opcheck(torch.ops.tensorops.contract.default, arguments).values()) == {"SUCCESS"}


def test_no_framework_is_loaded_early_and_the_first_call_may_be_compiled():
    code = """
import sys, tensorops as to
assert not {"torch", "jax", "cupy"} & set(sys.modules)
import torch
square = torch.compile(lambda a: to.einsum("i,i", a, a), fullgraph=True, backend="eager")
print(square(torch.ones(3)).item())
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3.0\n"


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor(mode):
    def function(a, b):
        b = to.map("jk->jk", lambda x: x * np.sin(x), b)
        return to.einsum("ji,jk,lk->il", a.T.exp(), b, b).tanh()

    compiled = torch.compile(function, fullgraph=True, mode=mode)
    for _ in range(4):  # A graph is captured at the second call.
        torch.compiler.cudagraph_mark_step_begin()
        assert_compiled_agrees(compiled, function, leaves("cuda", (3, 4), (4, 5)))


@pytest.mark.gpu
@pytest.mark.parametrize("is_side_stream", [False, True])
def test_inductors_code_repeats_its_calls_without_the_dispatcher(monkeypatch, is_side_stream):
    def function(a, b):
        return to.einsum("ij,jk,lk->il", a.exp(), b, b).tanh() @ to.einsum("ij,jk->ik", a, b)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True)
    with torch.cuda.stream(torch.cuda.Stream() if is_side_stream else None):
        a, b = inputs = leaves("cuda", (6, 6), (6, 5))
        for turn in range(40):  # The last of them replay graphs.
            a.data.normal_(), b.data.normal_()
            assert_compiled_agrees(compiled, function, inputs)
            if turn == 1:
                monkeypatch.setattr("tensorops.interop.torch_fixed_calls.run", None)


def test_a_call_site_follows_the_defaults_and_outlives_its_plan(programs):
    from tensorops.interop.torch_fixed_calls import _CallSite

    torch.compile(lambda a: to.einsum("i->", a), backend="eager")(torch.ones(1))  # This registers the operator.
    site, text = _CallSite(), '["einsum", "ij,kj->ki", {"fixed shapes": true, "order": "C"}]'

    def check(count):
        for _ in range(3):
            a, b = torch.randn(3, 4), torch.randn(5, 4)
            torch.testing.assert_close(site([a, b], text, [1]), b @ a.T)
        assert len(programs) == 1 + count

    check(1)
    with to.defaults(precision="strict"):
        check(2)
    assert programs[-1]._spec.options.precision == "strict"
    check(2)
    to.clear_cache()
    check(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check(3)
    assert "tensorops::contract" in [event.name for event in profile.events()]


@pytest.mark.gpu
def test_a_captured_call_keeps_its_plan():
    a, graph, stream = (
        torch.randn(4, 4, dtype=torch.float64, device="cuda"),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    power = partial(to.einsum, "ab,bc,cd,de,ef,fg", *[a] * 6, autotune="none")
    with torch.cuda.stream(stream):
        power()
    with torch.cuda.graph(graph, stream=stream):
        result = power()
    torch.cuda.synchronize()
    to.clear_cache()
    gc.collect()
    to.einsum("ba,bc,dc,de,fe,fg", *[a] * 6, autotune="none")  # Its table would take the freed one's place.
    graph.replay()
    torch.testing.assert_close(result, torch.linalg.matrix_power(a, 6))


FORMS = {
    "transpose": (lambda a, b: to.transpose(a, (1, 0)) * b, lambda a, b: a.T * b),
    "transpose of a result": (lambda a, b: to.transpose(a @ b), lambda a, b: (a @ b).T),
    "array": (lambda a, b: to.array(a) @ b, torch.matmul),
    "tensordot with a count": (lambda a, b: to.tensordot(a, b, 1), torch.matmul),
    "tensordot with a pair": (lambda a, b: to.tensordot(a, b, axes=(-1, 0)), torch.matmul),
    "interleaved": (lambda a, b: to.einsum(a, [0, 1], b, [1, 2], [0, 2]), torch.matmul),
    "interleaved and implicit": (lambda a, b: to.contract(a, (..., 1), b, range(1, 3)), torch.matmul),
    "ncon": (lambda a, b: to.ncon([a, b], [[-3, 1], (1, -1)], alpha=2), lambda a, b: 2 * (a @ b).T),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_each_function_alone_keeps_its_gradient(device, name, dynamic):
    function, reference = FORMS[name]
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_compiled_agrees(compiled, reference, leaves(device, (3, 4), (4, 3)))


def test_the_warning_about_negative_labels_does_not_break_the_graph(device):
    compiled = torch.compile(lambda a, b: to.einsum(a, [-1, 1], b, [1, -2]), fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="ncon"):
        assert_compiled_agrees(compiled, lambda a, b: (a @ b).T, leaves(device, (2, 3), (3, 4)))


OPTION_DEFAULTS = {
    "autotune": "incremental",
    "tune_seconds": 3.0,
    "workspace": "default",
    "algorithm": "default",
    "jit": False,
    "engine": None,
    "precision": "full",
    "deterministic": False,
    "blocking": False,
    "device": None,
    "out": None,
    "stream": None,
    "dtype": None,
    "memory_limit": None,
}
EINSUM_DEFAULTS = OPTION_DEFAULTS | {"order": "K", "casting": "safe", "optimize": False}
CONTRACT_DEFAULTS = OPTION_DEFAULTS | {
    "alpha": 1,
    "beta": 0,
    "c": None,
    "conj": (),
    "semiring": None,
    "optimize": "auto",
    "constants": (),
    "executor": None,
    "progress": False,
    "checkpoint": None,
}
WITH_DEFAULTS = {
    "einsum": lambda a, b: to.einsum("ij,jk", a, b, **EINSUM_DEFAULTS),
    "contract": lambda a, b: to.contract("ij,jk", a, b, **CONTRACT_DEFAULTS),
    "tensordot": lambda a, b: to.tensordot(a, b, 1, **CONTRACT_DEFAULTS),
    "ncon": lambda a, b: to.ncon([a, b], [[-1, 1], [1, -2]], **CONTRACT_DEFAULTS),
}


@pytest.mark.parametrize("name", WITH_DEFAULTS)
def test_passing_the_defaults_changes_nothing(device, name):
    function = WITH_DEFAULTS[name]
    for run in (function, torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")):
        assert_compiled_agrees(run, torch.matmul, leaves(device, (2, 3), (3, 4)))
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        assert function(*leaves(device, (2, 3), (3, 4), dtype=torch.float32)).dtype is torch.bfloat16


@pytest.mark.parametrize("path", ["planned", "create_graph", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128], ids=str)
def test_a_zero_scalar_gives_zero_gradients_whatever_the_values(device, path, dtype):
    def function(a, b, c):
        return to.contract("ij,jk,kl->il", a, b, b, alpha=0, beta=0, c=c)

    a, b, c, weights = (
        torch.full(shape, torch.nan, dtype=dtype, device=device, requires_grad=True)
        for shape in [(2, 3), (3, 3), (1, 3), (2, 3)]
    )
    run = torch.compile(function, fullgraph=True, backend="aot_eager") if path == "compiled" else function
    zeros = [torch.zeros_like(x) for x in (a, b, c)]
    found = torch.autograd.grad(run(a, b, c), (a, b, c), weights, create_graph=path == "create_graph")
    torch.testing.assert_close(found, zeros, rtol=0, atol=0)
    if path == "create_graph":
        second = torch.autograd.grad(found, (a, b, weights), (a, b, c))
        torch.testing.assert_close(second, [torch.zeros_like(x) for x in (a, b, weights)], rtol=0, atol=0)


def test_one_zero_scalar_leaves_the_other_terms_gradient(device):
    a, c = inputs = leaves(device, (3,), (3,))
    found = torch.autograd.grad(to.contract("i,i->i", a, a, alpha=0, beta=2, c=c).sum(), inputs)
    torch.testing.assert_close(found, (torch.zeros_like(a), torch.full_like(c, 2)))
    found = torch.autograd.grad(to.contract("i,i->i", a, a, beta=0, c=c).sum(), inputs)
    torch.testing.assert_close(found, (2 * a, torch.zeros_like(c)))
