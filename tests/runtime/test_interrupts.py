"""After an interrupt at any point, the call stops, no freed memory is touched, and the operation works and closes."""

import gc
import itertools
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from threadpoolctl import threadpool_info

import tensorops as to
from tensorops.engines.cpu import threads, tiled
from tensorops.runtime.device import get_device
from tests.support.backends import Gpu

rng = np.random.default_rng(0)
LARGE = np.broadcast_to(rng.random(4000), (3000, 4000))


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(get_device("cpu"), "threads", 3)


@contextmanager
def interrupted_at(number):
    """Raise KeyboardInterrupt at the nth point of our code where Python looks for signals: around each call."""
    points = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("tensorops")
        is_generator = frame.f_code.co_flags & 0x20  # Python ignores what these raise while they are being dropped.
        if ours and event in ("call", "c_return") and not is_generator and next(points) == number:
            raise KeyboardInterrupt

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def is_interrupted(number, function, *arguments):
    try:
        with interrupted_at(number):
            function(*arguments)
    except KeyboardInterrupt:
        return True
    return False


def close_from_another_thread(operation):
    closing = threading.Thread(target=operation.close, daemon=True)
    closing.start()
    closing.join(30)
    assert not closing.is_alive()


@pytest.mark.parametrize(
    ("expr", "shapes"), [("ij,jk,kl", [(4, 5), (5, 6), (6, 3)]), ("abc,acd->abd", [(24, 90, 90), (24, 90, 90)])]
)
def test_an_operation_works_and_closes_after_an_interrupt_at_any_point_of_a_call(expr, shapes):
    operands, blas = [rng.random(shape) for shape in shapes], threadpool_info()
    expected = np.einsum(expr, *operands, optimize=True)
    for number in itertools.count():
        operation = to.Contraction(expr, *operands)
        operation.execute(*operands)
        interrupted = is_interrupted(number, operation.execute, *operands)
        assert np.allclose(operation.execute(*operands), expected)
        close_from_another_thread(operation)
        if not interrupted:
            break
    assert number > 50
    assert threadpool_info() == blas


def test_an_operation_works_and_closes_after_an_interrupt_while_it_plans():
    operands = rng.random((3, 4, 4))
    for number in itertools.count(step=37):
        operation = to.Contraction("ij,jk,kl", *operands)
        interrupted = is_interrupted(number, operation.execute, *operands)
        assert np.allclose(operation.execute(*operands), np.linalg.multi_dot(operands))
        close_from_another_thread(operation)
        if not interrupted:
            break
    assert number > 1000


class Tiles:
    """Interrupts the main thread's first tile while both helpers are inside one, and holds them there."""

    def __init__(self, monkeypatch):
        self.started, self.ended, self.may_end = [], [], threading.Event()
        inside, play = threading.Barrier(3), tiled.Tiled._tile

        def tile(*arguments):
            self.started.append(threading.get_ident())
            if len(self.started) <= 3:
                inside.wait(30)
            if threading.current_thread() is threading.main_thread():
                raise KeyboardInterrupt
            assert self.may_end.wait(30)
            play(*arguments)
            self.ended.append(threading.get_ident())

        monkeypatch.setattr(tiled.Tiled, "_tile", tile)


@pytest.mark.parametrize("expr", ["ij->", "ij->i", "ij->j"])
def test_helpers_stop_within_a_tile_and_further_interrupts_do_not_end_the_wait_for_them(expr, monkeypatch):
    operation, tiles, wait, waits = to.Reduction(expr, LARGE, op_a="sin"), Tiles(monkeypatch), threads._Team.wait, []

    def interrupted_twice_more(team):
        waits.append(team)
        if len(waits) <= 2:
            raise KeyboardInterrupt
        tiles.may_end.set()
        wait(team)

    monkeypatch.setattr(threads._Team, "wait", interrupted_twice_more)
    with pytest.raises(KeyboardInterrupt):
        operation.execute(LARGE)
    assert (len(tiles.started), len(tiles.ended)) == (3, 2)


def test_helpers_keep_the_memory_alive_if_the_caller_escapes_without_waiting(monkeypatch):
    a = np.array(LARGE)
    watcher, tiles = weakref.ref(a), Tiles(monkeypatch)
    monkeypatch.setattr(threads, "despite_interrupts", lambda _: None)
    with pytest.raises(KeyboardInterrupt):
        to.Reduction("ij->", a, op_a="sin").execute(a)
    del a
    gc.collect()
    try:
        assert watcher() is not None
    finally:
        tiles.may_end.set()


def test_a_threaded_call_lets_go_of_its_arrays_as_it_returns():
    a = np.array(LARGE)
    watcher = weakref.ref(a)
    to.reduce("ij->", a, op_a="abs")
    del a
    assert watcher() is None


def test_an_error_on_a_helper_reaches_the_caller():
    both_inside = threading.Barrier(2)

    def work(_item, thread):
        both_inside.wait(30)
        yield 1 / (1 - thread)

    with pytest.raises(ZeroDivisionError):
        threads.share_out(iter(range(2)), work, 2)


def test_short_gemms_run_with_one_blas_thread_and_the_limit_is_lifted(monkeypatch):
    def blas_threads():
        return {pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]}

    def noting(*arguments):
        seen.update(blas_threads())
        play(*arguments)

    a, b, seen, before, play = rng.random((100, 100, 100)), rng.random((100, 100)), set(), blas_threads(), tiled._play
    monkeypatch.setattr(tiled, "_play", noting)
    assert np.allclose(to.einsum("abc,bd->adc", a, b, autotune="none"), b.T @ a)
    assert seen <= {1}
    seen.clear()
    to.einsum("ij,jk", a[:2].reshape(-1, 100), b, autotune="none")
    assert seen == before
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: to.einsum("abc,bd->adc", a, b, deterministic=n % 2 == 0), range(8)))
    assert blas_threads() == before


@pytest.mark.gpu
def test_an_interrupt_after_the_launch_waits_for_the_work_that_reads_the_arrays(monkeypatch):
    backend = Gpu()
    a, stream = backend.xp.ones((6000, 6000)), backend.xp.cuda.Stream(non_blocking=True)

    def interrupt(*_):
        raise KeyboardInterrupt

    with to.Contraction("ij,jk", a, a) as operation:
        operation.plan()
        monkeypatch.setattr(get_device(backend.device), "_track", interrupt)
        with pytest.raises(KeyboardInterrupt):
            operation.execute(a, a, stream=stream)
        assert stream.done
