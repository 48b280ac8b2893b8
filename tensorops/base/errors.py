"""Every error derives from `TensorOpsError` and from the built-in that NumPy would raise."""

from numpy.linalg import LinAlgError

from tensorops.base.printing import printable


class TensorOpsError(Exception):
    """The base of every error that tensorops raises.

    Each error also derives from the built-in that fits it, such as `ValueError`, `TypeError` or `MemoryError`. One that
    is raised before the launch leaves `out` untouched.

    Attributes
    ----------
    expression : str or None
        The expression of the call that failed, cut to 120 characters. The message starts with it.

    Examples
    --------
    >>> try:
    ...     to.einsum("ij,jk", np.ones((2, 3)), np.ones((4, 5)))
    ... except to.TensorOpsError as error:
    ...     print(error.expression, isinstance(error, ValueError))
    ij,jk True
    """

    expression: str | None = None

    def __str__(self) -> str:
        message = super().__str__()
        return printable(message if self.expression is None else f"{self.expression!r}: {message}")

    def concerning(self, expression: str) -> None:
        """Name the expression in the message. Done once, at the public boundary."""
        self.expression = expression if len(expression) <= 120 else f"{expression[:117]}..."


class concerning:  # noqa: N801 - it is used as a function would be. A generator would cost several times as much.
    """A block whose errors name `expression`."""

    def __init__(self, expression: str) -> None:
        self._expression = expression

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if isinstance(error, TensorOpsError):
            error.concerning(self._expression)
        # Quoting a deeply nested argument in a message overflows in `repr`. Any other overflow is not the user's.
        elif isinstance(error, RecursionError) and "while getting the repr" in str(error):
            refusal = InvalidValueError("an argument has too many levels of nesting")
            refusal.concerning(self._expression)
            raise refusal from None


class InvalidValueError(TensorOpsError, ValueError):
    """An expression, shape or option is wrong."""


class InvalidTypeError(TensorOpsError, TypeError):
    """An argument is of the wrong kind, or a dtype does not suit the operation."""


class ScalarOverflowError(InvalidValueError, OverflowError):
    """A Python integer does not fit the type that it must take."""


class InvalidIndexError(TensorOpsError, IndexError):
    """An index is out of range."""


class DecompositionError(TensorOpsError, LinAlgError):
    """A matrix is singular, or its decomposition failed."""


class InvalidPathError(InvalidValueError, RuntimeError):
    """A contraction path does not fit its expression. NumPy raises RuntimeError for these."""


class OutOfMemoryError(TensorOpsError, MemoryError):
    """A result or workspace does not fit."""


class ClosedError(TensorOpsError, RuntimeError, ValueError):
    """An operation was used after `close`. Also a ValueError, as for a closed file."""


class DeviceError(TensorOpsError, RuntimeError):
    """A GPU or one of its libraries is missing, or failed."""


class MissingExtraError(TensorOpsError, ImportError):
    """An optional library is not installed."""


class PlanFileError(TensorOpsError, OSError):
    """A plan file, or the picture of a plan, cannot be read or written."""


class MissingPlanFileError(PlanFileError, FileNotFoundError):
    """There is no plan file at the path."""
