"""Calls that a framework can transform, each beside the same in that framework's own operations.

A reference takes `xp`, which is `torch` or `jax.numpy`, and uses only what those two share.
"""

from typing import Any, NamedTuple

import numpy as np

import tensorops as to


class Transformed(NamedTuple):
    shapes: list
    ours: Any
    theirs: Any
    takes_complex: bool = True

    def inputs(self, is_complex=False, seed=0):
        rng = np.random.default_rng(seed)
        parts = [rng.standard_normal((2, *shape)) for shape in self.shapes]
        return [np.array(real + 1j * imaginary if is_complex else real) for real, imaginary in parts]


def chain(a, b, c):
    return a[:, :, None, None] + b[None, :, :, None] + c[None, None]


@to.compile
def program(x, weights, scale):
    y = np.tanh(scale * x @ weights["w"])[1:, ::-1].reshape(-1)
    return {"total": (y * y.conj()).sum() + to.einsum("ii->", weights["w"][:2]), "y": y, "sign": x.real > 0}


def their_program(xp, x, w):
    y = xp.flip(xp.tanh(0.5 * x @ w)[1:], (1,)).reshape(-1)
    return y * ((y * y.conj()).sum() + w[0, 0] + w[1, 1])


def our_program(x, w):
    found = program(x, {"w": w}, 0.5)
    return found["y"] * found["total"]


def reassembled(u, s, v):
    return (u * s**2) @ v


def scattered(values, target):
    return to.indexing.scatter("nj,n->ji", values, [2, 0, 2], out=target * 1)


CALLS = {
    "einsum": Transformed(
        [(2, 3), (3, 3, 4), (1, 2)],
        lambda a, b, c: to.einsum("ij,jjk,kl->li", a, b, c),
        lambda xp, a, b, c: xp.einsum("ij,jjk,l->li", a, b, c[0]),
    ),
    "batch last": Transformed(
        [(2, 3, 5), (3, 4, 5)],
        lambda a, b: to.einsum("ijb,jkb->ikb", a, b),
        lambda xp, a, b: xp.einsum("ijb,jkb->ikb", a, b),
    ),
    "scalars": Transformed(
        [(2, 3), (3, 2), (1, 2), (), ()],
        lambda a, b, c, alpha, beta: to.contract("ij,jk", a, b, conj=0, alpha=alpha, beta=beta, c=c),
        lambda xp, a, b, c, alpha, beta: alpha * a.conj() @ b + beta * c,
    ),
    "permute": Transformed(
        [(2, 3)], lambda a: to.permute("ij->ji", a, op_a="sin", alpha=3), lambda xp, a: 3 * xp.sin(a).T
    ),
    "reduce": Transformed(
        [(2, 3), (3,)],
        lambda a, c: to.reduce("ij->j", a, op="mul", op_c="exp", beta=0.5, c=c),
        lambda xp, a, c: a[0] * a[1] + 0.5 * xp.exp(c),
    ),
    "binary": Transformed(
        [(2,), (3,)],
        lambda a, c: to.elementwise_binary("i,j->ji", a, c, op_ac=lambda x, y: x / (3 + y * y), gamma=2),
        lambda xp, a, c: a / (3 + 4 * c[:, None] ** 2),
    ),
    "trinary": Transformed(
        [(2, 3), (3,)],
        lambda a, b: to.elementwise_trinary("ij,j,->ij", a, b, 0.25, op_ab="max", op_abc="mul"),
        lambda xp, a, b: 0.25 * xp.maximum(a, b),
        takes_complex=False,
    ),
    "map": Transformed(
        [(2, 3), (3,)],
        lambda a, b: to.map("ij,j->i", lambda x, y, s: np.exp(s * x) * y.conj(), a, b, 0.5, reduce="add"),
        lambda xp, a, b: (xp.exp(0.5 * a) * b.conj()).sum(1),
    ),
    "log": Transformed(
        [(2, 3), (3, 4), (4, 2)],
        lambda a, b, c: to.contract("ij,jk,kl->il", a, b, c, semiring="log"),
        lambda xp, a, b, c: xp.log(xp.exp(chain(a, b, c)).sum((1, 2))),
        takes_complex=False,
    ),
    "min_plus": Transformed(
        [(2, 3), (3, 4), (4, 2)],
        lambda a, b, c: to.contract("ij,jk,kl->il", a, b, c, semiring="min_plus"),
        lambda xp, a, b, c: xp.amin(chain(a, b, c), (1, 2)),
        takes_complex=False,
    ),
    "program": Transformed([(3, 3), (3, 2)], our_program, their_program),
    "gather": Transformed(
        [(3, 2)], lambda a: to.indexing.gather("ij,n->jn", a, [2, 2]), lambda xp, a: xp.stack([a[2], a[2]], 1)
    ),
    "scatter": Transformed(
        [(3, 2), (2, 3)], scattered, lambda xp, x, out: out + xp.stack([x[1], 0 * x[1], x[0] + x[2]], 1)
    ),
    "svd": Transformed(
        [(3, 2)],
        lambda a: reassembled(*to.linalg.svd("ij->jx,xi", a)),
        lambda xp, a: reassembled(*xp.linalg.svd(a.T, full_matrices=False)),
        takes_complex=False,
    ),
    "inv": Transformed([(2, 2)], lambda a: to.linalg.inv("ij->ji", a), lambda xp, a: xp.linalg.inv(a)),
}
