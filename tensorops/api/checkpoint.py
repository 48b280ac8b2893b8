"""What a call with `checkpoint=` saves and when, and how it checks a file before it goes on from it."""

import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path as FilePath
from typing import Any, NamedTuple

import numpy as np

from tensorops.api.operand_hashes import hashes_of
from tensorops.base.errors import InvalidTypeError, InvalidValueError, TensorOpsError
from tensorops.base.printing import printable_logger
from tensorops.base.sizes import format_size
from tensorops.base.spec import RawTensor
from tensorops.compiler.target import ResultForm
from tensorops.distributed import checkpoint_file
from tensorops.distributed.parts import Collector, Part, RunningSum
from tensorops.distributed.workers import RemoteSpec
from tensorops.paths.slicing import Slicing
from tensorops.paths.tree import Network, Path
from tensorops.plans import plan_file
from tensorops.plans.cache import PlanCache
from tensorops.plans.operation_spec import OperationSpec
from tensorops.runtime.files import remove_leftovers
from tensorops.tuning import store

logger = printable_logger(__name__)

SAVING_SECONDS = 10.0
_WORK_PER_SAVE = 10
"""A large sum is saved less often, so that this many times as long goes into computing as into saving."""


class CheckpointFileError(TensorOpsError, OSError):
    """A checkpoint cannot be read or written."""


class SavedRun(NamedTuple):
    remote: RemoteSpec
    collector: Collector
    rate: float | None
    """In slices a second."""


def _slicing_fields(slicing: Slicing) -> dict[str, Any]:
    """The lengths are a list, because their order is that of the loops."""
    most_kept = None if slicing.most_kept == math.inf else slicing.most_kept
    return {"lengths": list(slicing.lengths.items()), "most_kept": most_kept}


def _slicing_from(fields: Mapping[str, Any], network: Network) -> Slicing:
    lengths = {mode: _within(n, 1, network.extents[mode]) for mode, n in fields["lengths"]}
    return Slicing(network, lengths, math.inf if fields["most_kept"] is None else float(fields["most_kept"]))


def _within(number: Any, least: int, most: float) -> int:
    if type(number) is not int or not least <= number <= most:
        raise ValueError(f"it holds {number!r:.50} in place of an integer from {least} to {most}")
    return number


class Checkpoint:
    """One call's use of a checkpoint. It reads the file when it is made, and writes nothing before `saving`."""

    def __init__(self, file: plan_file.File, spec: OperationSpec, plans: PlanCache, form: ResultForm) -> None:
        if not isinstance(file, str | os.PathLike) or not isinstance(name := os.fspath(file), str):
            raise InvalidTypeError(f"checkpoint must be the path of a file, not {type(file).__name__}")
        if spec.optimize is None:
            raise InvalidValueError("a checkpoint holds slices, and this semiring has none")
        self._name, self._spec, self._plans = f"the checkpoint {name}", spec, plans
        self._problem = plan_file.identify("Contraction", spec) | {
            "method": "execute" if form is ResultForm.PARTIAL_SUMS else "execute_scaled",
            "precision": spec.options.precision.value,
        }
        self._rate: float | None = None
        self._saved: plan_file.SavedPlan | None = None
        try:
            self._path = FilePath(name).expanduser().resolve()
        except (ValueError, RuntimeError) as error:
            raise InvalidValueError(f"checkpoint={name!r} is not a usable path: {error}") from error
        with self._reading():
            if name.endswith(os.sep) or (self._path.exists() and not self._path.is_file()):
                raise InvalidValueError(f"{self._name} is a folder, a pipe or a device, and must be a file")
            if self._path.exists():
                self._fields, self._arrays = checkpoint_file.read(self._path)
                text = json.dumps(self._fields["plan"])
                self._saved = plan_file.from_text(text, self._name, self._problem, plans.checked_path)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except TensorOpsError:
            raise
        except OSError as error:
            raise CheckpointFileError(f"{self._name} cannot be read: {error.strerror}") from error
        except checkpoint_file.NewerFormatError as error:
            raise InvalidValueError(f"{self._name} {error}") from None
        except (ValueError, TypeError, LookupError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
            raise InvalidValueError(f"{self._name} is damaged: {cause}") from error

    def load(self, operands: Sequence[RawTensor], uncut: Callable[[Path, float], RemoteSpec]) -> SavedRun | None:
        """Return the saved run, or None if there is no file yet. `uncut` takes a path and a memory limit."""
        self._hashes = hashes_of(operands, self._spec.device)
        self._environment = store.environment(self._plans.request)
        if (saved := self._saved) is None:
            return None
        with self._reading():
            fields, limit = self._fields, self._fields["memory_limit"]
            for position, (theirs, ours) in enumerate(zip(fields["operands"], self._hashes, strict=True)):
                if theirs != ours:
                    raise InvalidValueError(f"{self._name} is for other operands: operand {position} has other values")
            remote = uncut(saved.path, math.inf if limit is None else _within(limit, 0, math.inf))
            slicing = _slicing_from(fields["slicing"], remote.slicing.network)
            remote = replace(remote, slicing=slicing, range_length=_within(fields["range_length"], 1, slicing.count))
            if remote.form.is_scaled and fields.get("lean"):
                remote = replace(remote, form=ResultForm.LEAN_SCALED_PARTIAL_SUMS)
            collector = Collector(remote.contraction, slicing)
            collector.sum = self._saved_sum(collector.sum, slicing)
            self._rate = fields["rate"] and float(fields["rate"])
        logger.info("%s has %d of %d slices", self._name, collector.sum.done, slicing.count)
        if collector.sum.done < slicing.count:
            remote = self._with_decisions(remote, saved)
        return SavedRun(remote, collector, self._rate)

    def _saved_sum(self, empty: RunningSum, slicing: Slicing) -> RunningSum:
        arrays, done = self._arrays, _within(self._fields["done"], 0, slicing.count)
        values, exponents = (arrays.pop("result"), arrays.pop("exponents")) if done >= slicing.terms else empty[1:3]
        if (values.shape, exponents.shape) != (empty.values.shape, empty.exponents.shape):
            raise ValueError("its arrays do not have the shapes that its slices give")
        unfinished = Part(arrays.pop("unfinished"), float(arrays["exponent"])) if done % slicing.terms else None
        return RunningSum(done, values, exponents, unfinished)

    def _with_decisions(self, remote: RemoteSpec, saved: plan_file.SavedPlan) -> RemoteSpec:
        if isinstance(given := self._spec.memory_limit, int) and given < remote.memory_limit < math.inf:
            size = format_size(int(remote.memory_limit))
            logger.warning("%s keeps its slices, and so its memory limit of %s", self._name, size)
        if changes := saved.changes_from(self._environment):
            logger.warning("%s was made for %s, so the result's last bits may differ", self._name, "; ".join(changes))
            return remote
        return replace(remote, decisions=saved.decisions)

    @contextmanager
    def saving(self, remote: RemoteSpec, collector: Collector) -> Iterator[None]:
        """Save before the block, which proves that the place can be written, and again however the block ends."""
        self._start = time.monotonic(), collector.sum.done
        try:
            remove_leftovers(self._path)
            self._write(remote, collector.sum)
        except OSError as error:
            raise CheckpointFileError(f"{self._name} cannot be written: {error.strerror}") from error
        try:
            yield
        finally:
            self._save(remote, collector.sum)

    def save_if_due(self, remote: RemoteSpec, total: RunningSum) -> None:
        if time.monotonic() >= self._due:
            self._save(remote, total)

    def _save(self, remote: RemoteSpec, total: RunningSum) -> None:
        """A disk that fails now must not end a run that may still finish."""
        if total.done == self._done:
            return
        (started, done_then), now = self._start, time.monotonic()
        self._rate = (total.done - done_then) / (now - started) if now > started else None
        try:
            self._write(remote, total)
        except OSError as error:
            self._due = time.monotonic() + SAVING_SECONDS
            logger.warning("%s cannot be written, and stays at %d slices: %s", self._name, self._done, error.strerror)

    def _write(self, remote: RemoteSpec, total: RunningSum) -> None:
        start, plan = time.monotonic(), plan_file.SavedPlan(self._environment, remote.path, list(remote.decisions))
        fields = {
            "plan": json.loads(plan_file.as_text(self._spec.expression, self._problem, plan)),
            "operands": self._hashes,
            "memory_limit": None if remote.memory_limit == math.inf else int(remote.memory_limit),
            "slicing": _slicing_fields(remote.slicing),
            "range_length": remote.range_length,
            "lean": remote.form is ResultForm.LEAN_SCALED_PARTIAL_SUMS,
            "done": total.done,
            "rate": self._rate,
        }
        arrays = {"result": total.values, "exponents": total.exponents} if total.done >= remote.slicing.terms else {}
        if part := total.unfinished:
            arrays |= {"unfinished": np.asarray(part.values), "exponent": np.array(part.exponent, float)}
        checkpoint_file.write(self._path, fields, arrays)
        end = time.monotonic()
        self._done, self._due = total.done, end + max(SAVING_SECONDS, _WORK_PER_SAVE * (end - start))
