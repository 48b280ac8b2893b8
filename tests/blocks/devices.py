"""Block-sparse tensors on either backend."""

import numpy as np

import tensorops as to
from tests.support import block_tensors


def on(backend, *tensors):
    return [x.with_data(backend.put(x.data)) if isinstance(x, to.BlockTensor) else backend.put(x) for x in tensors]


def dense(tensor):
    """The dense form on the host, wherever the data is."""
    if isinstance(tensor, to.BlockTensor):
        return block_tensors.dense(tensor.with_data(dense(tensor.data)))
    if hasattr(tensor, "detach"):
        return tensor.detach().resolve_conj().cpu().numpy()
    return tensor.get() if hasattr(tensor, "get") else np.asarray(tensor)
