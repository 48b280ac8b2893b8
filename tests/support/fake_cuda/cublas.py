"""`nvmath.bindings.cublas`. Its one product checks its leading dimensions, as cuBLAS does."""

from enum import IntEnum

from tests.support.fake_cuda import machine
from tests.support.fake_cuda.bindings import read_values
from tests.support.fake_cuda.cutensor import DTYPES

ComputeType = IntEnum("ComputeType", "COMPUTE_32F COMPUTE_32F_FAST_TF32 COMPUTE_64F")
Operation = IntEnum("Operation", "N T C", start=0)
Math = IntEnum("Math", "DISALLOW_REDUCED_PRECISION_REDUCTION")


class cuBLASError(Exception):  # noqa: N801
    pass


def create():
    machine.check_allowed_during_capture()
    return machine.new_handle({"device": machine.current_device(), "stream": 0})


def set_math_mode(handle, mode):
    machine.lookup(handle)["math"] = mode.name


def set_stream(handle, stream):
    machine.lookup(handle)["stream"] = stream


def _span(rows, columns, batch, pointer, code, leading, stride, operation=Operation.N):
    if operation != Operation.N:
        rows, columns = columns, rows
    if leading < rows:
        raise cuBLASError("CUBLAS_STATUS_INVALID_VALUE")
    elements = (batch - 1) * stride + (columns - 1) * leading + rows
    return range(pointer, pointer + elements * DTYPES[code].itemsize)


def gemm_strided_batched_ex(handle, op_a, op_b, m, n, k, alpha, *rest):
    a, b, beta, d, (batch, compute, _) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    settings, compute = machine.lookup(handle), ComputeType(compute).name
    assert settings["device"] == machine.current_device()
    scalars = [read_values(address, "f8" if "64" in compute else "f4").item() for address in (alpha, beta)]
    reads, writes = (_span(m, k, batch, *a, op_a), _span(k, n, batch, *b, op_b)), (_span(m, n, batch, *d),)
    details = f"{compute} m={m} n={n} k={k} batch={batch} scalars={scalars}"
    machine.submit(machine.Work("cublas gemm", details, (a[0], b[0], d[0]), reads, writes), settings["stream"])
