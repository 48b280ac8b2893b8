"""Write the einsum you mean; get the fastest correct way to run it on this hardware.

The examples in the docstrings assume `import numpy as np` and `import tensorops as to`.
"""

import typing as _typing

from tensorops.api.block_tensor import BlockTensor
from tensorops.api.contraction import Contraction
from tensorops.api.defaults import defaults, set_defaults
from tensorops.api.einsum import einsum, einsum_async
from tensorops.api.elementwise import ElementwiseBinary, ElementwiseTrinary, Nest
from tensorops.api.function_cache import clear_cache
from tensorops.api.functions import (
    contract,
    contract_async,
    elementwise_binary,
    elementwise_trinary,
    permute,
    reduce,
)
from tensorops.api.ncon import ncon
from tensorops.api.permutation import Permutation
from tensorops.api.reduction import Reduction
from tensorops.base import forking as _forking
from tensorops.base.errors import TensorOpsError
from tensorops.base.options import Algorithm, Autotune, Engine, Precision, Workspace
from tensorops.base.spec import TensorSpec
from tensorops.interop.backend import array as array
from tensorops.interop.backend import tensordot, transpose
from tensorops.scalar.operators import BinaryOperator, UnaryOperator
from tensorops.scalar.reductions import Reducer
from tensorops.scalar.semirings import Semiring
from tensorops.version import __version__

if _typing.TYPE_CHECKING:
    from tensorops import compare, fill, indexing, linalg
    from tensorops.api.compiled import compile
    from tensorops.api.map_form import Coordinate
    from tensorops.api.mapping import Map, map
    from tensorops.api.program import Program
else:
    # No contraction needs these names, so each is loaded when it is first used.
    _LATE_MODULES = ("compare", "fill", "indexing", "linalg")
    _LATE_NAMES = {
        "Coordinate": "api.map_form",
        "Map": "api.mapping",
        "map": "api.mapping",
        "Program": "api.program",
        "compile": "api.compiled",
    }

    def __getattr__(name: str) -> object:
        if name in _LATE_MODULES:
            globals()[name] = _forking.import_module(f"{__name__}.{name}")
        elif name in _LATE_NAMES:
            globals()[name] = getattr(_forking.import_module(f"{__name__}.{_LATE_NAMES[name]}"), name)
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Algorithm",
    "Autotune",
    "BinaryOperator",
    "BlockTensor",
    "Contraction",
    "Coordinate",
    "ElementwiseBinary",
    "ElementwiseTrinary",
    "Engine",
    "Map",
    "Nest",
    "Permutation",
    "Precision",
    "Program",
    "Reducer",
    "Reduction",
    "Semiring",
    "TensorOpsError",
    "TensorSpec",
    "UnaryOperator",
    "Workspace",
    "__version__",
    "clear_cache",
    "compare",
    "compile",
    "contract",
    "contract_async",
    "defaults",
    "einsum",
    "einsum_async",
    "elementwise_binary",
    "elementwise_trinary",
    "fill",
    "indexing",
    "linalg",
    "map",
    "ncon",
    "permute",
    "reduce",
    "set_defaults",
    "tensordot",
    "transpose",
]
