"""The Helmholtz operator on deformed hexahedral spectral elements, as one step of conjugate gradients applies it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np


def random_problem(xp: ModuleType, elements: int, points: int) -> dict[str, Any]:
    """`metric` holds the six distinct entries of a symmetric tensor at each point."""
    rng, shape = np.random.default_rng(0), (elements, points, points, points)
    shapes = {"u": shape, "mass": shape, "metric": (6, *shape), "derivative": (points, points)}
    return {name: xp.asarray(rng.random(shape)) for name, shape in shapes.items()}


def helmholtz(einsum: Callable, arrays: dict[str, Any]) -> tuple[Any, Any]:
    """The operator's result, and that result's inner product with its argument."""
    u, d, (xx, yy, zz, xy, xz, yz) = arrays["u"], arrays["derivative"], arrays["metric"]
    ux, uy, uz = (einsum(spelled, d, u) for spelled in ("il,eljk->eijk", "jl,eilk->eijk", "kl,eijl->eijk"))
    result = (
        einsum("li,eljk->eijk", d, xx * ux + xy * uy + xz * uz)
        + einsum("lj,eilk->eijk", d, xy * ux + yy * uy + yz * uz)
        + einsum("lk,eijl->eijk", d, xz * ux + yz * uy + zz * uz)
        + 0.1 * arrays["mass"] * u
    )
    return result, einsum("eijk,eijk->", u, result)
