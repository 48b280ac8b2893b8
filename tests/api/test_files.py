"""Memory maps, HDF5 datasets and Zarr arrays as operands and results, against the same calls in memory."""

import asyncio
import itertools
import tracemalloc

import h5py
import numpy as np
import pytest
import zarr

import tensorops as to
from tensorops.api import streaming
from tensorops.runtime import datasets
from tests.support.random_programs import RandomProgram

LIMIT = 2**14
KINDS = ["memmap", "strided memmap", "hdf5", "chunked hdf5", "zarr"]
each_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Gives a copy of an array in a file. Operations that take no `memory_limit` get `LIMIT`."""
    default = streaming.memory_limit_for
    monkeypatch.setattr(streaming, "memory_limit_for", lambda given, *rest: default(given or LIMIT, *rest))
    monkeypatch.setattr("tensorops.runtime.arrays._SMALL_MAP_BYTES", 0)
    monkeypatch.setattr("tensorops.compiler.tiles.loop._LEAST_BYTES_AHEAD", 2**10)
    numbers = itertools.count()

    def store(array, kind="hdf5"):
        name, chunks = str(next(numbers)), tuple(max(1, min(n, 9)) for n in array.shape)
        swapped = array.dtype.newbyteorder()
        if kind == "zarr":
            copy = zarr.create_array({}, shape=array.shape, dtype=array.dtype, chunks=chunks, compressors=None)
        elif kind == "chunked hdf5" and array.ndim and array.size:
            copy = file.create_dataset(name, array.shape, swapped, chunks=chunks, compression="lzf")
        elif "hdf5" in kind:
            copy = file.create_dataset(name, array.shape, array.dtype)
        elif kind == "memmap" or not array.ndim:
            copy = np.memmap(tmp_path / name, array.dtype, "w+", shape=array.shape)
        else:
            shape = (2 * len(array), *array.shape[1:])
            copy = np.memmap(tmp_path / name, swapped, "w+", offset=24, shape=shape, order="F")[::-2]
        copy[...] = array
        return copy

    with h5py.File(tmp_path / "arrays.h5", "w") as file:
        yield store


@pytest.fixture
def reads(monkeypatch):
    """The dataset and the slices of every read."""
    found, read = [], datasets.read_into
    monkeypatch.setattr(datasets, "read_into", lambda *call: (found.append(call[1:]), read(*call)))
    return found


def numbers(*shape, dtype=float, seed=0):
    """Small integers, so that every order of summation gives the same bits."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


def assert_same(found, expected):
    np.testing.assert_array_equal(np.asarray(found[...], expected.dtype), expected, strict=True)
    assert found.dtype.newbyteorder("=") == expected.dtype


@pytest.mark.parametrize("seed", range(40))
def test_random_contractions(stored, seed):
    random = np.random.default_rng(seed)
    extents = dict(zip("abcd", random.permutation([1, 7, 23, 40]).tolist(), strict=True))
    terms = ["".join(random.choice(list("abcd"), random.integers(0 if n else 2, 4))) for n in range(seed % 4 + 1)]
    kept = "".join(random.permutation([label for label in sorted({*"".join(terms)}) if random.random() < 0.5]))
    expression, dtype = f"{','.join(terms)}->{kept}", random.choice(["f8", "i8", "c16"])
    arrays = [numbers(*map(extents.get, term), dtype=dtype, seed=n) for n, term in enumerate(terms)]
    c = numbers(*map(extents.get, kept), dtype=dtype, seed=9)
    *operands, addend, out = (stored(array, random.choice(KINDS[:4])) for array in (*arrays, c, c))
    assert to.contract(expression, *operands, alpha=2, beta=3, c=addend if seed % 3 else None, out=out) is out
    assert_same(out, np.asarray(2 * np.einsum(expression, *arrays, optimize=True) + 3 * c))


CALLS = {
    "einsum": lambda a, **k: to.einsum("ij,kj->ik", a, a, **k),
    "tensordot": lambda a, **k: to.tensordot(a, numbers(70), 1, **k),
    "trace": lambda a, **k: to.einsum("ii", a, **k),
    "zero alpha": lambda a, **k: to.contract("ij,j->", a, np.full(70, np.nan), alpha=0, **k),
    "half": lambda a, **k: to.contract("ij,ij->", a, a, dtype="float16", **k),
    "max_plus": lambda a, **k: to.contract("ij,jk,k->i", a, a, numbers(70), semiring="max_plus", **k),
    "permute": lambda a, **k: to.permute("ij->ji", a, alpha=2, op_a="abs", **k),
    "max": lambda a, **k: to.reduce("ij->", a, op="max", alpha=2, beta=1, c=np.ones(()), **k),
    "argmax": lambda a, **k: to.reduce("ij->", a, op="argmax", op_a=lambda x: -x, **k),
    "argmin": lambda a, **k: to.reduce("ij->j", a, op="argmin", **k),
    "count": lambda a, **k: to.reduce("ij->", a, op="count_nonzero", alpha=3, **k),
    "first": lambda a, **k: to.reduce("ij->", a, op="first_nonzero", op_a=lambda x: x > 3, **k),
    "all": lambda a, **k: to.reduce("ij->", a, op="all", **k),
    "binary": lambda a, **k: to.elementwise_binary("ij,j->ij", a, numbers(70), op_ac="max", gamma=2, **k),
    "trinary": lambda a, **k: to.elementwise_trinary("ij,ji,->ij", a, a, 2, **k),
    "map": lambda a, **k: to.map("ij,j,->i", lambda x, j, s: x * j + s, a, to.Coordinate(70), 0.5, reduce="add", **k),
    "diagonal": to.fill.copy_diagonal_out,
    "bits": lambda a, **k: to.compare.bit_equal(a, numbers(70, 70), **k),
    "close": lambda a, **k: to.compare.relatively_equal(a, numbers(70, 70), 1e-3, 0, **k),
}


@pytest.mark.parametrize(("name", "kind"), list(zip(CALLS, itertools.cycle(KINDS[1:4]))))
def test_every_function_reads_and_writes_files(stored, name, kind):
    call, a = CALLS[name], numbers(70, 70)
    expected = np.asarray(call(a))
    assert_same(np.asarray(call(stored(a, kind))), expected)
    assert_same(call(stored(a), out=stored(np.ones_like(expected), kind)), expected)


@pytest.mark.parametrize("semiring", ["min_plus", "xor_popcount", "saturating", "boolean"])
def test_sums_of_integers_are_cut_exactly(stored, semiring):
    a, b = (numbers(2, 9000, dtype="int32", seed=n) * 2**28 for n in range(2))
    expected = to.contract("ik,jk->ij", a, b, semiring=semiring)
    assert_same(to.contract("ik,jk->ij", stored(a), stored(b), semiring=semiring), expected)


def test_long_sums_keep_their_precision(stored):
    a = np.random.default_rng(0).random(2**18, np.float32)
    assert to.reduce("i->", stored(a)) == pytest.approx(a.sum(dtype=float), rel=2e-7)
    assert to.reduce("i->", stored(1e4 * a), op="logaddexp") == pytest.approx(np.logaddexp.reduce(1e4 * a, dtype=float))


@pytest.mark.parametrize("extent", [5, 70])
@pytest.mark.parametrize(
    "fill", [lambda x: to.fill.uniform(x, seed=1), to.fill.identity, lambda x: to.fill.diagonal_only(x, 9)]
)
def test_fills(stored, fill, extent):
    assert_same(fill(stored(numbers(extent, extent))), fill(numbers(extent, extent)))


def views(x, y, s):
    z = x.reshape(35, 140)[::-2, 5:] * s
    return {"centred": x - x.mean(axis=0), "row": x[3, ::-3] @ y[:24], "reshaped": z.T.reshape(-1)}


def chain(x, y, s):
    t = np.abs(x @ y + s)
    return t, (t @ t.T - x).sum(axis=1), t[1:, :-1].max(), x, x[:0]


@each_kind
@pytest.mark.parametrize("function", [views, chain])
def test_programs(stored, function, kind):
    x, y = numbers(70, 70), numbers(70, 70, seed=1)
    expected = function(x, y, 2.0)
    found = to.compile(function, memory_limit=4 * LIMIT)(stored(x, kind), stored(y), 2.0)
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize("seed", [7, 43, 104, 153, 163, 187, 215, 299])
def test_random_programs(stored, seed):
    program = RandomProgram(seed, extents=(1, 5, 12, 16, 23), most_elements=20_000, length=9)
    kinds = itertools.cycle(KINDS[:4])
    files = [stored(x, next(kinds)) if isinstance(x, np.ndarray) and x.size else x for x in program.arguments]
    program.check(to.compile(program, memory_limit=LIMIT)(*files))


def test_a_program_with_constants_writes_to_files_that_are_its_arguments(stored):
    x, y, w = (numbers(70, 70, seed=n) for n in range(3))
    files = stored(x), stored(y, "memmap")
    with to.Program(lambda x, y, w: (y.T, x @ w), *files, stored(w), constants=2) as program:
        program.execute(*files, out=files)
        assert_same(files[0], y.T)
        assert_same(files[1], x @ w)
        outs = stored(x), stored(x, "strided memmap")
        program.execute(x, y, out=outs)
        assert_same(outs[1], x @ w)


@each_kind
@pytest.mark.parametrize("extent", [5, 50])
def test_out_may_be_an_operand(stored, kind, extent):
    a = numbers(extent, extent)
    file = stored(a, kind)
    to.contract("ij,jk->ki", file, a, beta=1, out=file)
    assert_same(file, (a @ a).T + a)


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "zarr"])
@pytest.mark.parametrize("extent", [8, 60])
def test_out_may_be_an_operand_that_was_opened_again(tmp_path, stored, kind, extent):
    a, path = numbers(extent, extent), tmp_path / "twice"
    one, other = (
        np.memmap(path, float, "r+" if again else "w+", shape=a.shape)
        if kind == "memmap"
        else h5py.File(path, "a").require_dataset("a", a.shape, float)
        if kind == "hdf5"
        else zarr.open_array(path, mode="a", shape=a.shape, dtype=float, chunks=(20, 20))
        for again in range(2)
    )
    one[...] = a
    assert_same(to.permute("ij->ji", one, out=other), a.T)


def test_a_network_with_large_intermediates_is_sliced_in_each_tile(stored):
    a, b, c = numbers(60, 50), numbers(40), numbers(40, 60)
    found = to.contract("ij,k,ki->j", stored(a), b, c, optimize=[(0, 1), (0, 1)], alpha=2, memory_limit=2 * LIMIT)
    assert_same(found, 2 * b @ c @ a)


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_empty_and_0d_datasets(stored, kind):
    a, empty, one = numbers(70, 70), stored(numbers(0, 70), kind), stored(np.array(2.0), kind)
    assert_same(to.einsum("ij,jk->ik", empty, stored(a)), np.empty((0, 70)))
    assert_same(to.einsum("ij,ik->jk", empty, empty, out=stored(a)), 0 * a)
    assert_same(to.einsum("ij,", stored(a), one), 2 * a)
    assert to.einsum(",", one, one, out=one)[()] == 4


def test_the_largest_operand_is_read_once_along_its_chunks(stored, reads):
    a, b = stored(numbers(180, 200), "chunked hdf5"), stored(numbers(200, 60))
    to.contract("ij,jk->ik", a, b, out=stored(numbers(180, 60)), memory_limit="100KiB")
    counts = np.zeros(a.shape, int)
    for dataset, slices in reads:
        assert np.empty(dataset.shape)[slices].nbytes < 50 * 2**10
        if dataset == a:
            counts[slices] += 1
            assert all(one.start % 9 == 0 for one in slices)
    assert (counts == 1).all()


def test_an_operand_that_is_given_twice_is_read_once(stored, reads):
    file = stored(a := numbers(70, 70))
    assert to.einsum("ij,ij->", file, file) == (a * a).sum()
    assert sum(a[slices].size for _, slices in reads) == a.size


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_memory_stays_within_the_limit(stored, kind):
    a, b, limit = stored(np.ones((1024, 1024)), kind), np.ones((1024, 64)), 2**20
    out = stored(np.ones((64, 1024)), kind)
    with to.Contraction("ij,jk->ki", a, b, out=out, memory_limit=limit) as operation:
        operation.execute(a, b, out=out)
        tracemalloc.start()
        operation.execute(a, b, out=out)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak <= limit
    assert (out[...] == 1024).all()


@pytest.mark.parametrize("kind", ["hdf5", "zarr"])
def test_calls_in_parts_do_not_hold_a_dataset_in_memory(stored, tmp_path, kind):
    a, limit = numbers(1500, 1000), 2**22
    file = stored(a) if kind == "hdf5" else zarr.create_array({}, data=a, chunks=(200, 300))
    with to.Contraction("ij->i", file, memory_limit=limit) as operation:
        operation.execute_scaled(a)
        tracemalloc.start()
        mantissa, exponent = operation.execute_scaled(file, checkpoint=tmp_path / "run")
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak <= limit
    np.testing.assert_allclose(mantissa * 10.0**exponent, a.sum(axis=1))


def test_each_shard_is_written_once(monkeypatch):
    a, written, write = numbers(400), [], datasets.write_from
    monkeypatch.setattr(datasets, "write_from", lambda *call: (written.append(call[2]), write(*call)))
    out = zarr.create_array({}, shape=(400, 400), dtype=float, chunks=(25, 25), shards=(100, 100), compressors=None)
    assert_same(to.contract("i,j->ij", a, a, out=out, memory_limit="600KiB"), np.outer(a, a))
    assert len(written) > 1
    assert all(one.start % 100 == 0 for slices in written for one in slices)


@pytest.mark.parametrize("extent", [5, 70])
def test_bound_and_awaited_calls_and_constants(stored, extent):
    a = numbers(extent, extent)
    file = stored(a)
    with to.Contraction("ij,jk->ik", file, file, constants=0) as operation:
        step = operation.bind(file)
        assert_same(step(), a @ a)
        file[...] = 2 * a
        assert_same(step(), 2 * a @ a)
        assert_same(asyncio.run(operation.execute_async(file)), 2 * a @ a)
        for _, dataset in file.parent.items():  # h5py holds its lock throughout this loop.
            assert_same(operation.execute(dataset), 2 * a @ a)
            assert_same(asyncio.run(operation.execute_async(dataset)), 2 * a @ a)
        mantissa, exponent = operation.execute_scaled(file, out=stored(a))
        np.testing.assert_allclose(mantissa[...] * 10.0**exponent, 2 * a @ a, atol=1e-10)


def test_progress_counts_the_tiles(stored, reads, capsys):
    to.contract("ij->i", stored(numbers(100, 100)), progress=True)
    assert len(reads) > 1
    assert f"{len(reads)}/{len(reads)}" in capsys.readouterr().err


def test_a_read_error_has_its_cause_and_frees_the_buffers(stored):
    file = stored(np.ones(()))
    damaged = file.parent.create_dataset("z", data=np.ones((1024, 1024)), chunks=(16, 1024), compression="gzip")
    damaged.id.write_direct_chunk((512, 0), b"not a chunk")
    operation = to.Contraction("ij->i", damaged, memory_limit="4MiB")
    operation.execute(stored(np.ones(damaged.shape)))
    tracemalloc.start()
    with pytest.raises(OSError, match=r"'ij->i': cannot read .*\"z\"") as caught:
        operation.execute(damaged)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert isinstance(caught.value, to.TensorOpsError)
    assert isinstance(caught.value.__cause__, OSError)
    assert held < peak / 4


def test_files_that_cannot_be_used_are_refused(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        closed = file.create_dataset("a", data=np.ones(3))
        with pytest.raises(ValueError, match="null dataspace"):
            to.einsum("", file.create_dataset("null", dtype=float))
        with pytest.raises(TypeError, match="cannot write"):
            to.indexing.scatter("n,n->i", [1.0], [0], out=closed)
    with pytest.raises(ValueError, match="file is closed"):
        to.einsum("i", closed)
    zarr.save_array(tmp_path / "a.zarr", np.ones(3))
    with h5py.File(tmp_path / "a.h5") as file:
        for out in file["a"], zarr.open_array(tmp_path / "a.zarr", mode="r"):
            with pytest.raises(ValueError, match="out is read-only"):
                to.einsum("i", np.ones(3), out=out)
    mapped = np.memmap(tmp_path / "a", float, "w+", shape=2000)
    (tmp_path / "a").write_bytes(b"")
    with pytest.raises(OSError, match="shorter than its memory map"):
        to.einsum("i->", mapped)
