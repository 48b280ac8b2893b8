"""Runs that are stopped, and that go on from their checkpoints."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

import tensorops as to
from tensorops.api import checkpoint
from tensorops.distributed import checkpoint_file, parts
from tensorops.distributed.workers import RemoteSpec
from tensorops.plans import path_choice
from tests.support.networks import exact, grid, interleaved, sliced_tree

ROOT = Path(__file__).parents[2]
GRID = grid(np.random.default_rng(0), 4, 7, "float32", open_legs=2)
EXPRESSION, TREE = "ij,jk,kl->il", sliced_tree("ij,jk,kl", "kij")
ARRAYS = [np.random.default_rng(n).random(shape) for n, shape in enumerate([(3, 4), (4, 5), (5, 2)])]
"""They make 60 slices, and 20 add up to each row of the result."""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.checkpoint"


@contextmanager
def counted(stop_after=None, error=KeyboardInterrupt):
    """Gives the ranges that are added, and interrupts the call after some."""
    added, add = [], parts.Collector.add

    def counting(collector, numbers, part):
        add(collector, numbers, part)
        added.append(numbers)
        if len(added) == stop_after:
            raise error

    with mock.patch.object(parts.Collector, "add", counting):
        yield added


def small(file, *arrays, **keywords):
    return to.contract(EXPRESSION, *(arrays or ARRAYS), checkpoint=file, **{"optimize": TREE} | keywords)


def stop(call, *arguments, after=27, **keywords):
    with counted(after), pytest.raises(KeyboardInterrupt):
        call(*arguments, **keywords)


def fields_of(file):
    return checkpoint_file.read(file)[0]


KILLED = """
import os, signal, sys
import tensorops as to
from tensorops.api import checkpoint
from tests.support.networks import grid, interleaved, np

def fsync(descriptor, saves=[]):  # The save's temporary file is complete, but has not been renamed.
    saves.append(descriptor)
    if len(saves) == 2:
        os.link(sys.argv[1], sys.argv[2])
    if len(saves) == 12:
        os.kill(os.getpid(), signal.SIGKILL)

os.fsync, checkpoint.SAVING_SECONDS, checkpoint._WORK_PER_SAVE = fsync, 0, 0
network = interleaved(*grid(np.random.default_rng(0), 4, 7, "float32", open_legs=2))
to.contract(*network, memory_limit="24KiB", tune_seconds=0.1, checkpoint=sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGKILL")
def test_a_killed_process_is_resumed_with_its_plan_and_without_a_search(file, monkeypatch):
    start = file.with_name("start")
    killed = subprocess.run([sys.executable, "-c", KILLED, file, start], cwd=ROOT, check=False)
    assert killed.returncode == -signal.SIGKILL
    assert len(list(file.parent.glob(".*.tmp"))) == 1
    monkeypatch.setattr(path_choice, "find_path", search := mock.Mock(wraps=path_choice.find_path))
    done = fields_of(file)["done"]
    with counted() as resumed:
        found = to.contract(*interleaved(*GRID), checkpoint=file)  # This limit alone would give one slice.
    with counted() as unbroken:
        expected = to.contract(*interleaved(*GRID), checkpoint=start)
    assert (unbroken[0].start, resumed[0].start, resumed) == (0, done, unbroken[10:])
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_allclose(found, exact(*GRID), rtol=1e-5)
    assert all(len(call.args[0].terms) == 1 for call in search.call_args_list)
    assert not list(file.parent.glob(".*.tmp"))


@pytest.mark.parametrize("method", ["execute", "execute_scaled"])
@pytest.mark.parametrize("dtype", ["float16", "float32", "complex128", "longdouble"])
def test_the_bits_are_those_of_an_unbroken_run_wherever_it_goes_on(backend, file, monkeypatch, method, dtype):
    if dtype == "longdouble" and backend.device != "cpu":
        pytest.skip("a GPU has no long double")
    monkeypatch.setattr(parts, "_RANGES", 8)
    first, *others = (backend.put(array.astype(dtype)) for array in ARRAYS)

    def run(**keywords):
        options = {"optimize": TREE, "constants": 0, "device": backend.device}
        with to.Contraction(EXPRESSION, first, *others, **options) as operation:
            found = getattr(operation, method)(*others, **keywords)
        return (backend.get(found[0]), found[1]) if method == "execute_scaled" else (backend.get(found), 0)

    expected = run(alpha=3, checkpoint=file.with_name("unbroken"))
    with ThreadPoolExecutor(2) as threads:
        for after, executor, done in (1, None, 7), (2, threads, 20), (2, None, 34):
            stop(run, checkpoint=file, executor=executor, after=after)
            assert fields_of(file)["done"] == done
        np.testing.assert_equal(run(alpha=3, checkpoint=file, executor=threads), expected)
    np.testing.assert_allclose(expected[0] * 10.0 ** expected[1], 3 * np.linalg.multi_dot(ARRAYS), rtol=2e-3)


@pytest.mark.parametrize(("dtype", "semiring"), [(int, None), (bool, None), (float, "max_plus"), (float, "log")])
def test_other_types_and_semirings(file, dtype, semiring):
    arrays = [(2 * array).astype(dtype) for array in ARRAYS]
    stop(small, file, *arrays, semiring=semiring)
    expected = to.contract(EXPRESSION, *arrays, semiring=semiring)
    np.testing.assert_allclose(small(file, *arrays, semiring=semiring), expected, strict=True)


def test_a_finished_checkpoint_is_only_read_and_takes_any_alpha_and_beta(file, monkeypatch):
    result = to.ncon(ARRAYS, [[-1, 1], [1, 2], [2, -2]], optimize=TREE, checkpoint=str(file))
    monkeypatch.setattr(checkpoint_file, "write", None)
    monkeypatch.setattr(RemoteSpec, "plan", None)
    out = np.ones_like(result)
    assert small(file, alpha=2, beta=4, out=out) is out
    np.testing.assert_array_equal(out, 2 * result + 4)


def test_saves_come_every_ten_seconds_however_many_slices_there_are(file, monkeypatch):
    """There are 2^30 slices, so that 1/256 of them would take hours. Each range is made to look like 4 s."""
    saved, write, a = [], checkpoint_file.write, np.ones((2**10, 2**10), np.float32)
    monkeypatch.setattr(parts.PartRunner, "sum", lambda _, numbers: parts.Part(np.array(float(len(numbers)))))
    monkeypatch.setattr(checkpoint_file, "write", lambda *call: (saved.append(call[1]["done"]), write(*call)))
    with counted(8) as added, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        monkeypatch.setattr(checkpoint, "time", mock.Mock(monotonic=lambda: 4 * len(added)))
        to.contract("ij,jk,ki->", a, a, a, optimize=sliced_tree("ij,jk,ki", "ijk"), checkpoint=file)
    length = len(added[0])
    assert length < 10**5
    assert saved == [0, 3 * length, 6 * length, 8 * length]
    assert checkpoint_file.read(file)[1]["unfinished"] == 8 * length


def test_the_bar_goes_on_with_the_time_left(file, capsys):
    stop(small, file)
    small(file, progress=True)
    first, *_, last = capsys.readouterr().err.strip().split("\r")
    assert "27/60 [00:00<00:" in first
    assert "60/60" in last


def test_a_workers_error_keeps_what_was_finished(file):
    with ThreadPoolExecutor(2) as executor, counted(5, ZeroDivisionError), pytest.raises(ZeroDivisionError):
        small(file, executor=executor, device="cpu")
    assert fields_of(file)["done"] == 5


def test_the_order_of_the_cuts_and_the_decisions_are_followed(file, caplog):
    spying = partial(mock.patch.object, RemoteSpec, "plan", autospec=True, side_effect=RemoteSpec.plan)
    with spying() as started:
        stop(small, file, memory_limit="1MiB")
    fields, arrays = checkpoint_file.read(file)
    with spying() as planning:
        small(file, optimize=sliced_tree("ij,jk,kl", "ijk"))
    remote = planning.call_args.args[0]
    assert list(map(list, remote.slicing.lengths.items())) == fields["slicing"]["lengths"]
    assert remote.slicing == started.call_args.args[0].slicing
    assert list(map(tuple, remote.decisions)) == [tuple(step.values()) for step in fields["plan"]["steps"]] != []
    assert not caplog.text
    fields["plan"]["environment"]["device"] = "another card"
    checkpoint_file.write(file, fields, arrays)
    np.testing.assert_allclose(small(file, memory_limit="512KiB"), np.linalg.multi_dot(ARRAYS))
    assert "keeps its slices, and so its memory limit of 1" in caplog.text
    assert "was made for device another card" in caplog.text


def test_operands_are_known_by_their_values(file, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorops.api.operand_hashes._PIECE_BYTES", 24)
    a, b, c = ARRAYS
    stop(small, file)
    mapped = np.memmap(tmp_path / "b", ">f8", "w+", shape=b.shape, order="F")
    mapped[...] = b
    with h5py.File(tmp_path / "c.h5", "w") as stored:
        dataset, out = stored.create_dataset("c", data=c), stored.create_dataset("out", (3, 2), float)
        small(file, a[::-1].copy()[::-1], mapped, dataset, out=out)
        np.testing.assert_allclose(out, a @ b @ c)
    for index in np.ndindex(b.shape):
        changed = b.copy()
        changed[index] = np.nextafter(b[index], 2)
        with pytest.raises(ValueError, match="operand 1 has other values"):
            small(file, a, changed, c)


def with_a_constant(file, constant):
    return to.Contraction(EXPRESSION, constant, *ARRAYS[1:], constants=0).execute(*ARRAYS[1:], checkpoint=file)


OTHER_CALLS = {
    "operand 0 has other values": lambda file: with_a_constant(file, ARRAYS[0] + 1),
    "its output_modes is": lambda file: to.contract("ij,jk,kl->li", *ARRAYS, checkpoint=file),
    "its shapes is": lambda file: small(file, ARRAYS[0][:0], *ARRAYS[1:]),
    "its dtypes is": lambda file: small(file, ARRAYS[0].astype("f4"), *ARRAYS[1:]),
    "its conj is": lambda file: small(file, conj=1),
    "its semiring is": lambda file: small(file, semiring="log"),
    "its precision is full, not strict": lambda file: small(file, precision="strict"),
    "its method is execute, not": lambda file: to.Contraction(EXPRESSION, *ARRAYS).execute_scaled(
        *ARRAYS, checkpoint=file
    ),
}


@pytest.mark.parametrize("cause", OTHER_CALLS)
def test_another_call_is_refused(file, cause):
    stop(small, file)
    before = file.read_bytes()
    with pytest.raises(ValueError, match=rf"the checkpoint .*run\.checkpoint is for .*{cause}"):
        OTHER_CALLS[cause](file)
    assert file.read_bytes() == before


def test_a_damaged_file_is_refused(file):
    stop(small, file)
    sound, (fields, arrays), out = file.read_bytes(), checkpoint_file.read(file), np.zeros((3, 2))
    flipped = (sound[:n] + bytes([sound[n] ^ 64]) + sound[n + 1 :] for n in range(0, len(sound), 37))
    for content in itertools.chain(flipped, [b"", sound[:30], sound[:-1], sound + b"\n"]):
        file.write_bytes(content)
        with pytest.raises(ValueError, match=r"run\.checkpoint is damaged: it"):
            small(file, out=out)
        assert file.read_bytes() == content
    for change in {"done": 61}, {"range_length": 0}, {"slicing": {}}, {"slicing": {"lengths": [[1, 0]]}}, {"plan": 1}:
        checkpoint_file.write(file, fields | change, arrays)
        with pytest.raises(ValueError, match=r"run\.checkpoint is damaged"):
            small(file, out=out)
    file.write_bytes(sound.replace(b"checkpoint 1", b"checkpoint 2"))
    with pytest.raises(ValueError, match="has format 2, and this release of tensorops reads format 1"):
        small(file, out=out)
    assert not out.any()


def test_a_place_that_cannot_hold_a_checkpoint_is_refused_before_any_slice(file, monkeypatch):
    monkeypatch.setattr(parts.PartRunner, "sum", None)
    file.touch()
    with pytest.raises(OSError, match=r"the checkpoint .*inside cannot be written") as caught:
        small(file / "inside")
    assert isinstance(caught.value, to.TensorOpsError)
    for folder in file.parent, f"{file}.d{os.sep}":
        with pytest.raises(ValueError, match="must be a file"):
            small(folder)
    with pytest.raises(TypeError, match="the path of a file, not bool"):
        small(False)


def test_a_disk_that_fills_up_does_not_end_the_run(file, monkeypatch, caplog):
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=[None, OSError(errno.ENOSPC, "No space left")]))
    np.testing.assert_allclose(small(file), np.linalg.multi_dot(ARRAYS))
    assert "cannot be written, and stays at 0 slices: No space left" in caplog.text
    assert (list(file.parent.iterdir()), fields_of(file)["done"]) == ([file], 0)


def test_calls_that_cannot_be_saved_say_so(file):
    blocks = to.BlockTensor.from_dense(np.eye(2), [[1, 1], [1, 1]])
    with pytest.raises(TypeError, match="checkpoint serve neither BlockTensors"):
        to.contract("ij->", blocks, checkpoint=file)
    with pytest.raises(TypeError, match="checkpoint"):
        to.Contraction("ij->", blocks).execute(blocks, checkpoint=file)
    with pytest.raises(TypeError, match="nor calls in a compiled function"):
        to.compile(lambda x: to.contract("i->", x, checkpoint=file))(np.ones(2))
    with pytest.raises(ValueError, match="this semiring has none"):
        to.contract("i,i->", [1], [1], semiring="xor_popcount", checkpoint=file)
    assert not file.exists()


def test_a_file_of_format_1_is_resumed(file):
    """The file holds 27 slices of this call. Its sums are exact, so every machine gives the same."""
    arrays = [np.arange(array.size, dtype=float).reshape(array.shape) for array in ARRAYS]
    shutil.copy(ROOT / "tests/released/fixtures/format_1.checkpoint", file)
    with counted() as added:
        np.testing.assert_array_equal(small(file, *arrays, optimize="auto"), np.linalg.multi_dot(arrays))
    assert [numbers.start for numbers in added] == list(range(27, 60))
