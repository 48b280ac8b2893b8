"""Write the einsum you mean; get the fastest correct way to run it on this hardware."""

from tensorops import compare, fill, indexing, linalg
from tensorops.interop.backend import array as array
from tensorops.interop.backend import tensordot, transpose
from tensorops.operations.cache import clear_cache
from tensorops.operations.classes import (
    ElementwiseBinary,
    ElementwiseTrinary,
    Nest,
    Permutation,
    Reduction,
)
from tensorops.operations.contraction import Contraction
from tensorops.operations.defaults import defaults, set_defaults
from tensorops.operations.einsum import einsum, einsum_async
from tensorops.operations.functions import (
    contract,
    contract_async,
    elementwise_binary,
    elementwise_trinary,
    permute,
    reduce,
)
from tensorops.operations.map_form import Coordinate
from tensorops.operations.mapping import Map, map
from tensorops.operations.ncon import ncon
from tensorops.problem.errors import TensorOpsError
from tensorops.problem.operators import BinaryOperator, UnaryOperator
from tensorops.problem.options import Algorithm, Autotune, Engine, Precision, Workspace
from tensorops.problem.reductions import Reducer
from tensorops.problem.semirings import Semiring
from tensorops.problem.spec import TensorSpec
from tensorops.version import __version__

__all__ = [
    "Algorithm",
    "Autotune",
    "BinaryOperator",
    "Contraction",
    "Coordinate",
    "ElementwiseBinary",
    "ElementwiseTrinary",
    "Engine",
    "Map",
    "Nest",
    "Permutation",
    "Precision",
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
