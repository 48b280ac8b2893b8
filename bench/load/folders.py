"""A cache folder whose writers are killed, and one that cannot be written."""

import json
import logging
import multiprocessing
import os
import resource
import signal
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import tensorops as to
from bench.load.rig import Rig, limited, require, whole_numbers
from tensorops.runtime.files import CacheFolder

PROCESSES = 8
_BYTES_BEFORE_DEATH = 20
_PATIENCE_SECONDS = 120


def check_killed_writers(rig: Rig) -> str:
    """All tune the same problems at once. Each is killed at another one, while the rest go on."""
    spawn = multiprocessing.get_context("spawn")
    with _empty_cache_folder():
        start = spawn.Barrier(PROCESSES)
        writers = [spawn.Process(target=_write_and_die, args=(rig.device, n, start)) for n in range(PROCESSES)]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join(_PATIENCE_SECONDS)
        codes = [writer.exitcode for writer in writers]
        for writer in writers:
            writer.kill()
        require(codes == [-signal.SIGKILL] * PROCESSES, f"the writers ended with {codes}")
        files = CacheFolder.PLANS.files()
        torn = [path for path in files if files[path].st_size == _BYTES_BEFORE_DEATH]
        require([path.suffix for path in torn] == [".tmp"] * PROCESSES, f"the half-written files are {torn}")
        entries = [json.loads(path.read_bytes()) for path in files if path not in torn]
        for problem in range(PROCESSES):
            require("the plan store" in _tune(rig, problem), f"problem {problem} was not in the store")
        CacheFolder.PLANS.trim(0)
        require(not any(CacheFolder.PLANS.folder.iterdir()), "clearing left files behind")
    return f"{PROCESSES} processes were killed in mid-write; all {len(entries)} entries are whole, and are followed"


def _write_and_die(device: str, number: int, start: Any) -> None:
    rig = Rig(device)
    rig.put([np.zeros(1)])  # Starting CUDA takes seconds.
    start.wait(_PATIENCE_SECONDS)
    for problem in range(number + 1):
        _tune(rig, problem)
    # The kernel cuts the next write short and signals, which is the one way to die surely in the middle of it.
    signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with limited(resource.RLIMIT_FSIZE, _BYTES_BEFORE_DEATH):
        _tune(rig, PROCESSES + number)


def check_unwritable(rig: Rig) -> str:
    tried = []
    for number, fault in enumerate(["full", "read-only", "not a folder"]):
        with _empty_cache_folder() as folder:
            spoiled = _spoil(folder, fault)
            if fault == "read-only" and os.access(folder, os.W_OK):
                continue  # Permissions do not bind the superuser.
            with _warnings() as warnings, spoiled:
                _tune(rig, 0)
                _tune(rig, 1)
                _multiply(rig, number, "int16")  # On a GPU, this compiles a kernel.
            messages = [warning.getMessage() for warning in warnings]
            require(len(messages) == 1 and str(folder) in messages[0], f"{fault}: the warnings are {messages}")
            require(not any(shelf.files() for shelf in CacheFolder), f"{fault}: files were left behind")
            tried.append(fault)
    return f"one warning and exact results with a cache folder that is {', '.join(tried)}"


def _spoil(folder: Path, fault: str) -> AbstractContextManager[None]:
    if fault == "full":
        return limited(resource.RLIMIT_FSIZE, 0)  # As on a full disk, files can be made and not filled.
    if fault == "read-only":
        folder.mkdir(0o555)
    else:
        folder.touch()
    return nullcontext()


def _tune(rig: Rig, problem: int) -> str:
    engine = "cutensor" if rig.on_gpu else "cpu"  # It has candidates to race, and compiles none of them.
    return _multiply(rig, problem, "float64", autotune="measure", tune_seconds=0.05, engine=engine)


def _multiply(rig: Rig, problem: int, dtype: str, **options: Any) -> str:
    """Returns the explanation."""
    rng = np.random.default_rng(problem)
    a, b = whole_numbers(rng, (40, 8, 8 + problem), dtype), whole_numbers(rng, (40, 8 + problem, 8), dtype)
    operands = rig.put([a, b])
    with to.Contraction("bij,bjk->bik", *operands, **options) as operation:
        rig.compare(operation.execute(*operands), a @ b, f"problem {problem}")
        return str(operation.explain())


@contextmanager
def _empty_cache_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "cache")
        with mock.patch.dict(os.environ, TENSOROPS_CACHE_DIR=str(folder)):
            yield folder


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    handler, logger = BufferingHandler(capacity=1000), logging.getLogger("tensorops")
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
