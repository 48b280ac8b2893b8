"""A dense operand, folded into one matrix or a stack of them, and its results unfolded."""

import math
from typing import Any

import numpy as np

from tensorops.api.library_context import ArrayView, LibraryContext, transposed
from tensorops.base.errors import InvalidValueError
from tensorops.linalg.forms import Form
from tensorops.linalg.matrices import FollowedMatrices, Matrices, types_for
from tensorops.linalg.truncation import Truncation, discarded_share


class DenseOperand:
    def __init__(self, context: LibraryContext, data: ArrayView, form: Form) -> None:
        self.context, self._form, self.xp = context, form, context.xp
        self._dtype, self._real_dtype, working = types_for(data.dtype)
        tensor = context.read(data, working)
        if form.axes:
            tensor = transposed(tensor, form.axes) if context.is_followed else tensor.transpose(form.axes)
        self._shape = shape = tensor.shape
        if form.is_folded:
            rows_from = len(form.modes.batch)
            columns_from = rows_from + len(form.modes.rows)
            count = math.prod(shape[:rows_from])
            sides = math.prod(shape[rows_from:columns_from]), math.prod(shape[columns_from:])
            # For a single matrix, cuSOLVER has faster methods than its batched ones.
            tensor = tensor.reshape(sides if count == 1 else (count, *sides))
        kind = FollowedMatrices if context.is_followed else Matrices
        self._matrices = kind(context, tensor, self._dtype, self._describe)

    def svd(self, truncation: Truncation) -> tuple[Any, ...]:
        u, s, v = self._matrices.svd()
        kept = truncation.count(s, self.xp, self.context.as_integer) if truncation.has_limits else s.shape[-1]
        share = [discarded_share(s, kept, self.xp)] if truncation.return_discarded else []
        if kept < s.shape[-1]:
            u, s, v = u[..., :kept], s[..., :kept], v[..., :kept, :]
        if truncation.absorb:
            u, v = truncation.absorbed(u, s, v)
        return self._deliver(kept, u, s, v, *share)

    def qr(self) -> tuple[Any, ...]:
        q, r = self._matrices.qr()
        return self._deliver(q.shape[-1], q, r)

    def eigh(self, lower: bool) -> tuple[Any, ...]:
        self._check_square()
        w, v = self._matrices.eigh(lower)
        return self._deliver(w.shape[-1], w, v)

    def inv(self) -> tuple[Any, ...]:
        self._check_square()
        return self._deliver(0, *self._matrices.inv())

    def _check_square(self) -> None:
        rows, columns = self._matrices.stack.shape[-2:]
        if rows != columns:
            raise InvalidValueError(
                f"the matrix must be square, but its rows {list(self._form.modes.rows)} number {rows} "
                f"and its columns {list(self._form.modes.columns)} {columns}"
            )

    def _describe(self, number: int) -> str:
        batch = self._shape[: len(self._form.modes.batch)]
        if not batch:
            return "the matrix"
        return f"the matrix at batch element {tuple(map(int, np.unravel_index(number, batch)))}"

    def _deliver(self, new_extent: int, *results: Any) -> tuple[Any, ...]:
        """Give each result the modes that it should have, and return the caller's kind of array."""
        extents, unfolded = (*self._shape, new_extent), {}
        for position, (name, shape_from, axes) in enumerate(self._form.results):
            tensor = results[position].reshape(shape_from(extents)) if shape_from else results[position]
            dtype = self._dtype if self._dtype is self._real_dtype or self.xp.iscomplexobj(tensor) else self._real_dtype
            unfolded[name] = (transposed(tensor, axes) if axes else tensor, dtype)
        return self.context.deliver(unfolded)
