"""Finding a path, and following the user's."""

import subprocess
import sys
from unittest.mock import Mock

import cotengra
import numpy as np
import opt_einsum
import pytest

import tensorops as to
from tensorops.paths import search
from tests.support.networks import exact, grid, interleaved

GRID = grid(np.random.default_rng(0), 5, 6)
LABELLED = [[opt_einsum.get_symbol(mode) for mode in term] for term in GRID[1]]
EXTENTS = {label: 6 for term in LABELLED for label in term}


def explained(**keywords):
    with to.Contraction(*interleaved(*GRID), **{"tune_seconds": 0.3} | keywords) as operation:
        assert operation.execute(*GRID[0]) == pytest.approx(exact(*GRID))
        return operation.explain()


def test_the_path_is_one_that_opt_einsum_follows():
    explanation = explained()
    _, info = opt_einsum.contract_path(*interleaved(*GRID), optimize=explanation.path)
    assert (explanation.flops, explanation.largest_intermediate) == (info.opt_cost, info.largest_intermediate)


def test_the_search_improves_on_its_starts():
    assert explained(deterministic=True, tune_seconds=1).flops < min(
        explained(optimize=o).flops for o in ("greedy", "input-order")
    )


def test_time_counts_and_not_flops():
    """Joining the two gates costs more flops, but spares a pass over the state."""
    specs = [to.TensorSpec(shape, "float64") for shape in [(10**7, 2, 3), (2, 2), (3, 3)]]
    assert to.Contraction("nab,ac,bd->ncd", *specs).explain().path[0] == (1, 2)
    assert to.Contraction("nab,ac,bd->ncd", *specs, optimize="dp").explain().path[0] != (1, 2)


@pytest.mark.parametrize(
    "optimize",
    ["cotengra", " Input Order", cotengra.GreedyOptimizer(), opt_einsum.RandomGreedy(max_repeats=4)],
    ids=lambda o: o if isinstance(o, str) else type(o).__name__,
)
def test_finders(optimize):
    assert explained(optimize=optimize).slices == 1


def test_a_cotengra_tree_gives_its_path_and_its_slices():
    tree = cotengra.array_contract_tree(LABELLED, (), EXTENTS, optimize="greedy", canonicalize=False).slice(
        target_slices=30
    )
    explanation = explained(optimize=tree)
    assert (explanation.path, explanation.slices) == ([tuple(sorted(step)) for step in tree.get_path()], tree.nslices)
    with pytest.raises(ValueError, match="tree is for 25 operands with 80 axes, but these are 3 with 3"):
        to.einsum("i,i,i", *np.ones((3, 2)), optimize=tree)


def test_cutensornet():
    pytest.importorskip("cuquantum.bindings.cutensornet")
    assert explained(optimize="cutensornet").flops <= explained(optimize="greedy").flops


def test_without_cutensornet_only_naming_it_is_an_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuquantum.bindings.cutensornet", None)
    assert explained(tune_seconds=0.7).slices == 1
    with pytest.raises(ValueError, match="pip install cuquantum-python"):
        explained(optimize="cutensornet")


def test_a_measured_operation_stores_its_path(monkeypatch):
    path = explained(autotune="measure").path
    monkeypatch.delattr(search, "_PathSearch")
    assert explained(autotune="incremental").path == path


def test_a_stored_path_serves_only_budgets_up_to_its_own(monkeypatch):
    monkeypatch.setattr(search, "_PathSearch", searches := Mock(wraps=search._PathSearch))
    counts = []
    for seconds in (0, 0, 0.2, 0.2, 0.1):
        explained(autotune="measure", tune_seconds=seconds)
        counts.append(searches.call_count)
    assert counts == [1, 1, 2, 2, 2]


def test_a_search_with_a_larger_budget_starts_from_the_stored_path(monkeypatch):
    good = explained(deterministic=True, tune_seconds=1).path
    with monkeypatch.context() as patch:
        patch.setattr(search._PathSearch, "with_all", lambda *_: tuple(good))
        explained(autotune="measure", tune_seconds=0)
    assert explained(autotune="measure", tune_seconds=1e-6).path == good != explained(tune_seconds=1e-6).path


@pytest.mark.parametrize("name", sorted(opt_einsum.paths._PATH_OPTIONS))
def test_every_name_of_opt_einsums_is_taken(name):
    a = np.arange(4.0).reshape(2, 2)
    np.testing.assert_array_equal(to.einsum("ij,jk", a, a, optimize=name.upper()), a @ a)


@pytest.mark.parametrize("name", ["eager", "opportunistic", "dynamic-programming", "branch-1", "random-greedy-128"])
def test_opt_einsums_finders_give_its_paths(name):
    operands = [np.ones(shape) for shape in [(30, 40), (40, 50), (50, 2)]]
    path, _ = opt_einsum.contract_path("ij,jk,kl", *operands, optimize=name)
    assert to.Contraction("ij,jk,kl", *operands, optimize=name).explain().path == [tuple(sorted(x)) for x in path]


@pytest.mark.parametrize("name", ["mine", "branch_2"])
def test_a_finder_that_is_registered_later(name, monkeypatch):
    monkeypatch.setattr(opt_einsum.paths, "_PATH_OPTIONS", dict(opt_einsum.paths._PATH_OPTIONS))
    opt_einsum.paths.register_path_fn(name, lambda inputs, output, sizes, memory_limit: [(0, 2), (0, 1)])
    for optimize in (name, name.upper(), (name, 2**20)):
        assert to.Contraction("ij,jk,kl", *np.ones((3, 4, 4)), optimize=optimize).explain().path == [(0, 2), (0, 1)]
    with pytest.raises(ValueError, match=r"optimize='yours' is not one of 'auto', .* registered with opt_einsum"):
        to.Contraction("ij,jk,kl", *np.ones((3, 4, 4)), optimize="yours")


def test_a_deterministic_path_is_the_same_in_another_process():
    program = (
        "import numpy as np, tensorops as to; from tests.support.networks import *;"
        "network = interleaved(*grid(np.random.default_rng(0), 5, 6));"
        "print(to.Contraction(*network, deterministic=True, tune_seconds=0.3).explain().path)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True) == f"{explained(deterministic=True).path}\n"
    )


def test_small_networks_do_not_load_cotengra():
    program = (
        "import sys, numpy as np, tensorops as to; to.einsum('ab,bc,cd,de', *np.ones((4, 99, 99)));"
        "assert 'cotengra' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_a_mode_that_thousands_share():
    rows = np.full((3000, 4), 1.0) + np.eye(3000, 4)
    assert to.einsum(*interleaved(rows, [[0]] * 3000, [])) == 8


def test_a_sliced_plan_is_saved_and_loaded(tmp_path):
    with to.Contraction(*interleaved(*GRID), memory_limit="100KiB", tune_seconds=0.3) as saved:
        saved.save_plan(tmp_path / "plan.json")
        with to.Contraction(*interleaved(*GRID), memory_limit="100KiB") as loaded:
            loaded.load_plan(tmp_path / "plan.json")
            assert loaded.explain() == saved.explain()
            assert "note" not in str(loaded.explain())
            assert loaded.execute(*GRID[0]) == saved.execute(*GRID[0])
