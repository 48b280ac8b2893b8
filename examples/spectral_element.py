"""Conjugate gradients on spectral elements, with each iteration compiled into one program.

Each element solves its own Helmholtz problem, (mass + stiffness) u = mass f, with natural boundary conditions. Pass
--gpu to run on CuPy arrays.
"""

import sys

import numpy as np
from numpy.polynomial import legendre

import tensorops as to

if "--gpu" in sys.argv:
    import cupy as xp
else:
    xp = np

ELEMENTS, DEGREE = 20, 11


def helmholtz(u, mesh):
    d, mass = mesh["derivative"], to.einsum("i,j,k->ijk", *[mesh["weights"]] * 3)
    stiffness = to.einsum("li,ljk,lm,emjk->eijk", d, mass, d, u) + to.einsum("lj,ilk,lm,eimk->eijk", d, mass, d, u)
    stiffness += to.einsum("lk,ijl,lm,eijm->eijk", d, mass, d, u)
    return mass * u + mesh["diffusion"][:, None, None, None] * stiffness


@to.compile
def iterate(u, residual, direction, mesh):
    """The residual is kept divided by the mass, which serves as the preconditioner."""
    mass = to.einsum("i,j,k->ijk", *[mesh["weights"]] * 3)
    image, norm = helmholtz(direction, mesh), (mass * residual**2).sum()
    step = norm / (direction * image).sum()
    residual = residual - step * image / mass
    new_norm = (mass * residual**2).sum()
    return u + step * direction, residual, residual + new_norm / norm * direction, new_norm


# The Gauss-Lobatto points and weights, and the derivative of the polynomial through values at those points.
highest = legendre.Legendre.basis(DEGREE)
points = np.array([-1, *highest.deriv().roots().real, 1])
derivative = legendre.legval(points, legendre.legder(np.eye(DEGREE + 1))).T @ np.linalg.inv(
    legendre.legvander(points, DEGREE)
)
weights, diffusion = 2 / (DEGREE * (DEGREE + 1) * highest(points) ** 2), np.linspace(0.01, 0.1, ELEMENTS)
mesh = {"derivative": xp.asarray(derivative), "weights": xp.asarray(weights), "diffusion": xp.asarray(diffusion)}

# This wave has no flux through the faces, so each element only damps it.
wave = np.einsum("i,j,k->ijk", *[np.cos(np.pi * points)] * 3)
source = xp.asarray(np.repeat(wave[None], ELEMENTS, axis=0))
u, residual, direction, norm, iterations = xp.zeros_like(source), source, source, 1.0, 0
while float(norm) > 1e-20:
    u, residual, direction, norm = iterate(u, residual, direction, mesh)
    iterations += 1

error = float(abs(u - xp.asarray(np.multiply.outer(1 / (1 + 3 * np.pi**2 * diffusion), wave))).max())
print(f"{iterations} iterations leave an error of {error:.1e}")
assert error < 1e-6
print("The results agree.")
