"""The codes of cudaDataType_t, which cuTENSOR and cuBLASLt both use."""

from tensorops.base import dtypes

TYPE_CODES = dtypes.DTypeTable(
    {
        dtypes.FLOAT32: 0,
        dtypes.FLOAT64: 1,
        dtypes.FLOAT16: 2,
        dtypes.COMPLEX64: 4,
        dtypes.COMPLEX128: 5,
    },
    bfloat16=14,
)
