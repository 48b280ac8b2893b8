"""`nvmath.bindings.cublasLt`. It has as many algorithms as are asked for, and their workspace sizes are made up."""

from enum import IntEnum

import numpy as np

from tests.support.fake_cuda import machine
from tests.support.fake_cuda.bindings import read_values, write_values
from tests.support.fake_cuda.cutensor import DTYPES

MatmulDescAttribute = IntEnum("MatmulDescAttribute", "TRANSA TRANSB")
MatrixLayoutAttribute = IntEnum("MatrixLayoutAttribute", "BATCH_COUNT STRIDED_BATCH_OFFSET")
MatmulPreferenceAttribute = IntEnum(
    "MatmulPreferenceAttribute",
    ["MAX_WORKSPACE_BYTES", "REDUCTION_SCHEME_MASK", *(f"MIN_ALIGNMENT_{name}_BYTES" for name in "ABCD")],
)
ReductionScheme = IntEnum("ReductionScheme", "NONE INPLACE COMPUTE_TYPE", start=0)
matmul_heuristic_result_dtype = np.dtype([("algo", "u8"), ("workspace_size", "u8")])

_WORKSPACE_BYTES = 2**15


class cuBLASLtError(Exception):  # noqa: N801
    pass


def get_version():
    return 130000


def create():
    machine.current_device()
    return machine.new_handle("cuBLASLt")


def matmul_desc_create(compute, scalar_code):
    return machine.new_handle({"compute": compute.name, "scalar": DTYPES[scalar_code].name})


def matrix_layout_create(code, rows, columns, leading):
    return machine.new_handle({"dtype": DTYPES[code].name, "rows": rows, "columns": columns, "leading": leading})


def matmul_preference_create():
    return machine.new_handle({})


def _set_attribute(owner, attribute, address, size):
    machine.lookup(owner)[attribute.name] = read_values(address, f"i{size}").item()


def matmul_algo_get_heuristic(_handle, _operation, _a, _b, _c, _d, preference, count, results, found):
    settings = machine.lookup(preference)
    nbytes = min(_WORKSPACE_BYTES, settings["MAX_WORKSPACE_BYTES"])
    algorithms = [(machine.new_handle({"rank": rank, **settings}), nbytes) for rank in range(count)]
    write_values(results, np.array(algorithms, matmul_heuristic_result_dtype))
    write_values(found, np.int32(count))


def _span(pointer, layout):
    batches = (layout.get("BATCH_COUNT", 1) - 1) * layout.get("STRIDED_BATCH_OFFSET", 0)
    elements = batches + (layout["columns"] - 1) * layout["leading"] + layout["rows"]
    return range(pointer, pointer + elements * np.dtype(layout["dtype"]).itemsize)


def matmul(_handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
    algorithm, workspace, nbytes, stream = rest
    operation, algorithm = machine.lookup(operation), machine.lookup(read_values(algorithm, "u8").item())
    layouts, workspace = [*map(machine.lookup, (a_layout, b_layout, c_layout, d_layout))], workspace if nbytes else 0
    scalars = [read_values(address, operation["scalar"]).item() for address in (alpha, beta)]
    settings = (" ".join(f"{k}={v}" for k, v in sorted(part.items())) for part in (operation, *layouts, algorithm))
    details = f"{'; '.join(settings)}; workspace={nbytes} scalars={scalars}"
    *reads, output = map(_span, (a, b, c, d), layouts)
    writes = (output, range(workspace, workspace + nbytes))
    machine.submit(machine.Work("cublaslt matmul", details, (a, b, c, d, workspace), tuple(reads), writes), stream)


matmul_desc_set_attribute = matrix_layout_set_attribute = matmul_preference_set_attribute = _set_attribute
matmul_desc_destroy = matrix_layout_destroy = matmul_preference_destroy = machine.destroy
