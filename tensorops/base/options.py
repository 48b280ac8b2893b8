"""The options that every operation takes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorops.base.choices import NamedChoice
from tensorops.base.errors import InvalidTypeError, InvalidValueError
from tensorops.base.layout import HOST, parse_device
from tensorops.base.limits import check_nesting
from tensorops.base.sizes import Share, parse_size


class Autotune(NamedChoice):
    """The choices of the `autotune` option: how a plan is chosen. See `set_defaults`.

    Examples
    --------
    >>> float(to.einsum("i,i", [1.0, 2.0], [3.0, 4.0], autotune=to.Autotune.MEASURE))
    11.0
    """

    NONE = "none"
    PATIENT = "patient"
    MEASURE = "measure"
    INCREMENTAL = "incremental"


class Workspace(NamedChoice):
    """The choices of the `workspace` option: how much scratch memory engines may use. See `set_defaults`.

    Examples
    --------
    >>> float(to.einsum("i,i", [1.0, 2.0], [3.0, 4.0], workspace=to.Workspace.MIN))
    11.0
    """

    DEFAULT = "default"
    MIN = "min"
    MAX = "max"


class Algorithm(NamedChoice):
    """The choices of the `algorithm` option: which of cuTENSOR's algorithms runs. See `set_defaults`.

    Examples
    --------
    >>> to.Algorithm("ttgt") is to.Algorithm.TTGT
    True
    """

    DEFAULT = "default"
    GETT = "gett"
    TGETT = "tgett"
    TTGT = "ttgt"


class Precision(NamedChoice):
    """The choices of the `precision` option: which arithmetic a step may use. See `set_defaults`.

    Examples
    --------
    >>> float(to.einsum("i,i", [1.0, 2.0], [3.0, 4.0], precision=to.Precision.STRICT))
    11.0
    """

    FULL = "full"
    STRICT = "strict"
    TF32 = "tf32"
    BF16 = "bf16"
    FP16 = "fp16"


class Engine(NamedChoice):
    """The choices of the `engine` option. See `set_defaults`.

    `CPU` runs on the host, and the others on a GPU. Each value names a package in `tensorops.engines`, and the planner
    gives a tie to the earlier one.

    Examples
    --------
    >>> float(to.einsum("i,i", [1.0, 2.0], [3.0, 4.0], engine=to.Engine.CPU))
    11.0
    """

    CUTENSOR = "cutensor"
    GEMM = "gemm"
    KERNELS = "kernels"
    CPU = "cpu"

    def serves(self, device: str) -> bool:
        return (self is Engine.CPU) == (device == HOST)


@dataclass(frozen=True)
class Options:
    autotune: Autotune = Autotune.NONE
    tune_seconds: float = 3.0
    workspace: Workspace | Share | int = Workspace.DEFAULT
    algorithm: Algorithm = Algorithm.DEFAULT
    jit: bool = False
    engine: Engine | None = None
    precision: Precision = Precision.FULL
    deterministic: bool = False
    blocking: bool = False
    device: str | None = None

    def __post_init__(self) -> None:
        if self.steers_cutensor and self.engine not in (None, Engine.CUTENSOR):
            raise InvalidValueError(f"algorithm and jit select cuTENSOR, but engine={self.engine!s} is named")

    @property
    def steers_cutensor(self) -> bool:
        return self.jit or self.algorithm is not Algorithm.DEFAULT

    @property
    def required_engine(self) -> Engine | None:
        return Engine.CUTENSOR if self.steers_cutensor else self.engine

    @property
    def reduced_precision(self) -> bool:
        return self.precision not in (Precision.FULL, Precision.STRICT)


def parse_options(given: Mapping[str, object]) -> dict[str, Any]:
    """Check options by name and turn each into the type that `Options` holds."""
    for name, value in given.items():
        if name not in _PARSERS:
            raise InvalidTypeError(f"unknown argument {name!r}; the options are {', '.join(_PARSERS)}")
        check_nesting(value, name)
    return {name: _PARSERS[name](value, name) for name, value in given.items()}


def parse_flag(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        check_nesting(value, name)
        raise InvalidValueError(f"{name}={value!r} is not True or False")
    return bool(value)


def _is_amount(value: Any) -> bool:
    return (
        isinstance(value, int | float | np.integer | np.floating)
        and not isinstance(value, bool)
        and bool(0 <= value < 2**63)
    )


def _seconds(value: Any, name: str) -> float:
    if not _is_amount(value):
        raise InvalidValueError(f"{name}={value!r} is not a number of seconds, 0 or more")
    return float(value)


def _size(value: Any) -> Share | int | None:
    if isinstance(value, Share):
        return value
    return int(value) if _is_amount(value) else parse_size(value) if isinstance(value, str) else None


def parse_memory_limit(value: Any) -> Share | int | None:
    if value is not None and _size(value) is None:
        check_nesting(value, "memory_limit")
        raise InvalidValueError(f"memory_limit={value!r} is not a limit such as 2**30, '8GiB' or '50%'")
    return _size(value)


def _workspace(value: Any, name: str) -> Workspace | Share | int:
    if (size := _size(value)) is not None:
        return size
    try:
        return Workspace.parse(value, name)
    except InvalidValueError as error:
        raise InvalidValueError(f"{error}, nor a limit such as 2**30, '1GiB' or '50%'") from None


_PARSERS: dict[str, Callable[[Any, str], object]] = {
    "autotune": Autotune.parse,
    "tune_seconds": _seconds,
    "workspace": _workspace,
    "algorithm": Algorithm.parse,
    "jit": parse_flag,
    "engine": lambda value, name: None if value is None else Engine.parse(value, name),
    "precision": Precision.parse,
    "deterministic": parse_flag,
    "blocking": parse_flag,
    "device": lambda value, _: None if value is None else parse_device(value),
}
