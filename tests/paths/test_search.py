"""The automatic search: its starts, its annealing, its budget, and what it says of a hopeless network."""

import json
import logging
import math

import numpy as np
import opt_einsum
import pytest

import tensorops as to
from bench import generated_networks
from tensorops.paths.absorbing import Rest, absorbed
from tensorops.paths.annealing import AnnealedTree
from tensorops.paths.budget import Budget
from tensorops.paths.cost_model import PathCostModel
from tensorops.paths.mode_bits import ModeBits
from tensorops.paths.optimize import Finder, checked_path, input_order
from tensorops.paths.ranking import Ranking
from tensorops.paths.search import find_path
from tensorops.paths.slicing import Slicing, SlicingEstimate
from tensorops.paths.starts import Sweeps, by_elimination
from tensorops.paths.tree import Network, Tree, slices_of
from tensorops.plans import path_choice
from tests.support.networks import exact, grid, interleaved, tangle

COSTS = PathCostModel(8, 1e-9, 1e-10, 2e-5, 0.0, True)


def network_of(terms, extent=2, output=()):
    shuffled = [frozenset(terms[n]) for n in np.random.default_rng(0).permutation(len(terms))]
    return Network(tuple(shuffled), frozenset(output), (extent,) * (1 + max(max(term, default=0) for term in terms)))


def estimate(network, path):
    return SlicingEstimate(Tree(network, path), Slicing(network), COSTS)


def specs_of(terms, extent):
    return interleaved([to.TensorSpec((extent,) * len(term), "float64") for term in terms], terms, [])


def test_a_sweep_finds_the_long_side_of_a_shuffled_lattice():
    network = network_of(generated_networks.lattice(40, 8))
    assert estimate(network, Sweeps(network, np.random.default_rng(0)).path()).largest < 2**12


def test_elimination_keeps_a_ring_of_shared_modes_narrow():
    network = network_of([[n % 60, (n + 1) % 60] for n in range(180)])
    assert estimate(network, by_elimination(network, np.random.default_rng(0))).largest <= 2**3


@pytest.mark.parametrize("seed", range(30))
def test_the_annealed_costs_follow_the_moves(seed):
    rng = np.random.default_rng([11, seed])
    _, terms, output = tangle(rng, int(rng.integers(3, 30)))
    network = network_of(terms, int(rng.integers(2, 6)), output)
    rest = absorbed(network, 10 * (seed % 3))
    starts = Sweeps(rest.network, rng).path(), by_elimination(rest.network, rng)
    tree = AnnealedTree(rest, bits := ModeBits(rest.network), starts[seed % 2], COSTS, rng)
    tree.cut(20, 1)
    tree.rotate(20, 2)
    path = tree.path_of(*tree.snapshot())
    again = AnnealedTree(rest, bits, path, COSTS, rng)
    again.update(again.slicing, 20)
    assert (again.cost, again.peak()) == pytest.approx((tree.cost, tree.peak()))
    assert len(checked_path([*rest.first_steps, *path], len(terms))) == len(terms) - 1


def test_the_annealed_peak_is_that_of_the_estimate():
    network = network_of(generated_networks.lattice(6, 6), 4)
    rng, rest = np.random.default_rng(0), Rest.whole(network)
    tree = AnnealedTree(rest, ModeBits(network), Sweeps(network, rng).path(), COSTS, rng)
    tree.cut(2000, 0)
    sliced = estimate(network, tree.path_of(*tree.snapshot())).under(tree.slicing)
    assert tree.slicing.lengths
    assert tree.peak() * 8 == pytest.approx(sliced.peak, rel=0.1)


@pytest.mark.parametrize(
    "terms",
    [
        generated_networks.lattice(22, 22),
        generated_networks.surface_code(20),
        generated_networks.planar_circuit(4, 5, 40),
    ],
    ids=["lattice", "surface code", "deep circuit"],
)
def test_the_search_of_shuffled_operands_beats_the_textbook_order(terms):
    """That goes row by row, or gate by gate."""
    path = find_path(network := network_of(terms), Finder.AUTO, COSTS, math.inf, Budget(0.5, 10**9, True), None)
    in_order = Network(tuple(map(frozenset, sorted(terms, key=max))), frozenset(), network.extents)
    assert estimate(network, path).seconds < estimate(in_order, input_order(len(terms))).seconds


def test_searching_with_the_slices_beats_slicing_afterwards():
    network, budget, limit = network_of(generated_networks.planar_circuit(4, 5, 20)), Budget(1, 10**9, True), 2**17
    afterwards, together = (find_path(network, Finder.AUTO, COSTS, m, budget, None) for m in (math.inf, 1.5 * limit))
    fitted = estimate(network, together).within(limit, hint=slices_of(together))
    assert fitted.peak <= limit
    assert fitted.seconds < estimate(network, afterwards).within(limit).seconds / 2


def test_the_search_goes_on_only_while_the_run_dwarfs_it():
    budget = Budget(4, 1000, False, extended_seconds=60)
    assert [budget.allowed(seconds) for seconds in (0.001, 1, 30, 200, 1e9)] == [1, 4, 4, 20, 60]


@pytest.mark.parametrize(("tune_seconds", "is_extended"), [(3, True), (2, False)])
def test_a_longer_search_is_logged(tune_seconds, is_extended, monkeypatch, caplog):
    monkeypatch.setattr(path_choice, "_SEARCH_PER_TUNE_SECOND", 0.05)
    monkeypatch.setattr(path_choice, "_EXTENDED_SECONDS", 0.8)
    terms = generated_networks.regular_graph(120, 5, np.random.default_rng(0))
    with caplog.at_level(logging.WARNING, "tensorops"):
        to.Contraction(*specs_of(terms, 2), tune_seconds=tune_seconds, deterministic=True).explain()
    assert len([record for record in caplog.records if "search goes on" in record.message]) == is_extended


@pytest.mark.parametrize(("extent", "error"), [(8, ValueError), (3, MemoryError), (10**4, ValueError)])
def test_a_plan_that_is_too_slow_to_run_is_still_explained(extent, error):
    terms = generated_networks.lattice(20, 20)
    operation = to.Contraction(*specs_of(terms, extent), memory_limit="1MiB", tune_seconds=0.1)
    explanation = operation.explain()
    assert (explanation.engine, len(explanation.path)) == ("none", 399)
    assert explanation.flops > extent**20
    assert (explanation.slices > 1) == (explanation.workspace_bytes <= 2**20)
    assert "too slow to run" in str(explanation)
    with pytest.raises(error, match=r"1.0 MiB that takes at least \S+ slices, and about \S+ years .* tune_seconds"):
        operation.plan()


def test_the_cost_of_a_given_path_can_be_read():
    terms = generated_networks.lattice(20, 20)
    explanation = to.Contraction(*specs_of(terms, 6), optimize="input-order", memory_limit=2**62).explain()
    assert explanation.path == list(input_order(400))
    arrays = interleaved([np.empty((6,) * len(term)) for term in terms], terms, [])
    _, info = opt_einsum.contract_path(*arrays, optimize=explanation.path)
    assert "too slow to run" in str(explanation)
    assert explanation.flops == pytest.approx(int(info.opt_cost))
    assert explanation.largest_intermediate == pytest.approx(int(info.largest_intermediate))


def test_a_plan_file_keeps_the_slices_of_the_search(tmp_path):
    network, file = grid(np.random.default_rng(0), 5, 6), tmp_path / "plan.json"
    options = {"memory_limit": "40KiB", "deterministic": True}
    saved, loaded = (to.Contraction(*interleaved(*network), tune_seconds=n, **options) for n in (0.5, 0))
    saved.save_plan(file)
    fields = json.loads(file.read_text())
    loaded.load_plan(file)
    assert fields["slices"]
    assert loaded.explain() == saved.explain()
    for slices in ([[-1, 1], [10**6, 2], [0, 99]], []):  # What does not apply is left out.
        file.write_text(json.dumps(fields | {"slices": slices}))
        loaded.load_plan(file)
        assert loaded.execute(*network[0]) == pytest.approx(exact(*network))
    for slices in ([[0, 0]], [[0]], {"0": 1}, [[0, 1.5]], None):
        file.write_text(json.dumps(fields | {"slices": slices}))
        with pytest.raises(ValueError, match=r"plan\.json is damaged.*slices must list"):
            loaded.load_plan(file)


def test_the_plan_has_the_slices_that_were_ranked(monkeypatch):
    rankings, best_path = [], Ranking.best_path
    monkeypatch.setattr(Ranking, "best_path", lambda ranking: (rankings.append(ranking), best_path(ranking))[1])
    terms = [[*term, 100 + n] for n, term in enumerate(generated_networks.lattice(4, 5))]  # Each has a mode of its own.
    for limit in (8000, 10_000, 13_000):
        operation = to.Contraction(*specs_of(terms, 4), memory_limit=limit, tune_seconds=0.2, deterministic=True)
        assert operation.explain().slices == rankings[-1].best.slicing.count > 1


@pytest.mark.parametrize(
    ("extent", "length"), [(2**31 - 1, 2**30), (3 * (2**31 - 1), 3 * 2**30 - 1), (35, 18), (12, 6)]
)
def test_any_extent_is_halved_at_once(extent, length):
    assert Slicing(Network((frozenset([0]),), frozenset(), (extent,))).halved(0).lengths == {0: length}


def test_a_limit_that_no_slices_meet_is_not_called_slow():
    with pytest.raises(MemoryError, match="memory limit of 100 bytes"):
        to.Contraction(*specs_of(generated_networks.lattice(5, 5), 6), memory_limit=100, tune_seconds=0.1).explain()


def test_a_program_that_cannot_make_the_cuts_of_the_search_takes_a_leaner_path():
    arrays, terms, output = grid(np.random.default_rng(0), 6, 4, open_legs=1)
    options = {"memory_limit": "128KiB", "deterministic": True, "tune_seconds": 0.6}
    doubled = to.compile(lambda *x: 2 * to.einsum(*interleaved(x, terms, output)), **options)
    np.testing.assert_allclose(doubled(*arrays), 2 * exact(arrays, terms, output))
