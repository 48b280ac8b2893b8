"""Running functions in a subprocess that has the fake installed, so that it never meets a real CuPy or another test."""

import atexit
import faulthandler
import gc
import importlib
import inspect
import logging
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from functools import wraps
from pathlib import Path
from types import ModuleType

from tests.support.fake_cuda import bindings, cublas, cublaslt, cupy, cutensor, machine

_ROOT = Path(__file__).parents[3]
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
_DEADLOCK_SECONDS = 300


class Subprocess:
    """Its BLAS has one thread and its cache folder starts empty, so that it plans alike on every machine."""

    def __init__(self, fake_cuda=True):
        self._cache = tempfile.TemporaryDirectory()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TENSOROPS_")}
        environment |= dict.fromkeys(_THREAD_LIMITS, "1") | {"TENSOROPS_CACHE_DIR": self._cache.name}
        command = [sys.executable, "-c", f"from {__name__} import serve; serve({fake_cuda})"]
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, cwd=_ROOT, env=environment)

    def call(self, function, /, *arguments, **keywords):
        """Call a module-level function there. Its failure, or any misuse of CUDA, is an AssertionError here."""
        pickle.dump((function.__module__, function.__name__, arguments, keywords), self._process.stdin)
        self._process.stdin.flush()
        result, failures = pickle.load(self._process.stdout)
        if failures:
            raise AssertionError("\n".join(failures))
        return result

    def close(self):
        self._process.communicate()
        self._cache.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


_by_module: dict[str, Subprocess] = {}


def on_fake_cuda(test):
    """Run a test in its module's subprocess. Its arguments must be picklable, so most fixtures cannot be used."""

    @wraps(test)
    def remote(**keywords):
        if test.__module__ not in _by_module:
            _by_module[test.__module__] = Subprocess()
            atexit.register(_by_module[test.__module__].close)
        try:
            _by_module[test.__module__].call(test, **keywords)
        except BaseException:
            # A failure may leave a capture open or an answer unread, so the next test gets a new process.
            _by_module.pop(test.__module__)
            raise

    return remote


def install():
    stand_ins = {
        "cupy": cupy,
        "cupy.cuda": cupy.cuda,
        "cupy.cuda.driver": cupy.driver,
        "cupy.cuda.runtime": cupy.runtime,
        "cuda": None,
        "cuda.bindings": None,
        "cuda.bindings.driver": bindings.driver,
        "cuda.bindings.nvrtc": bindings.nvrtc,
        "cuda.pathfinder": bindings.pathfinder,
        "nvmath": None,
        "nvmath.bindings": None,
        "nvmath.bindings.cublas": cublas,
        "nvmath.bindings.cublasLt": cublaslt,
        "nvmath.bindings.cutensor": cutensor,
    }
    for name, stand_in in stand_ins.items():
        sys.modules[name] = module = ModuleType(name)
        vars(module).update({key: value for key, value in vars(stand_in or module).items() if key[0] != "_"})
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    sys.modules["cuquantum"] = None  # A real one would look for the real driver.


class _ErrorsAreFaults(logging.Handler):
    def emit(self, record):
        machine.faults.append(f"an error was logged: {record.getMessage()}")


def serve(fake_cuda):
    """Answer calls until the parent closes the pipe. What they print goes to standard error."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    if fake_cuda:
        install()
    logging.getLogger("tensorops").addHandler(_ErrorsAreFaults(logging.ERROR))
    sys.unraisablehook = threading.excepthook = lambda info: machine.faults.append(_described(info.exc_value))
    # Cycles are collected only between calls, so that finalizers run at the same points in every run.
    gc.disable()
    while sys.stdin.buffer.peek(1):
        module, name, arguments, keywords = pickle.load(sys.stdin.buffer)
        faulthandler.dump_traceback_later(_DEADLOCK_SECONDS, exit=True)
        result, failures = None, []
        try:
            result = inspect.unwrap(getattr(importlib.import_module(module), name))(*arguments, **keywords)
        except BaseException as error:  # pytest's own failures are not Exceptions.
            failures.append(_described(error))
        machine.finish()
        gc.collect()
        gc.freeze()  # Or each collection would walk all the imported modules again.
        faulthandler.cancel_dump_traceback_later()
        pickle.dump((result, failures + machine.faults), answers)
        answers.flush()
        machine.faults.clear()
        machine.launches.clear()


def _described(error):
    """pytest does not rewrite assertions here, so the local variables of a failed one are shown instead."""
    text = "".join(traceback.format_exception(error))
    if isinstance(error, AssertionError):
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        text += "".join(f"  {name} = {value!r:.300}\n" for name, value in frame.f_locals.items())
    return text
