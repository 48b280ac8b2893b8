"""Six PyTorch layers in which einsums alternate with elementwise work.

`LAYERS[name].inputs(scale, device)` makes the tensors, and `LAYERS[name].forward(einsum, *tensors)` gives the output.
Scale 1 suits a CPU core, and scale 8 a GPU. PyTorch is imported late, so that the names can be listed without it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from torch import Tensor


class Sampler:
    """Seeded float32 values for a layer's inputs."""

    def __init__(self, scale: float) -> None:
        self.scale, self._rng = scale, np.random.default_rng(0)

    def scaled(self, extent: int) -> int:
        return max(round(extent * self.scale), 1)

    def normal(self, *shape: int) -> np.ndarray:
        return self._rng.standard_normal(shape, "float32")

    def weights(self, *shape: int, summed: int | slice = 0) -> np.ndarray:
        """Scaled so that a sum over the axes `summed` keeps the variance."""
        return self.normal(*shape) / float(np.sqrt(np.prod(shape[summed])))

    def mask(self, *shape: int) -> np.ndarray:
        return (self._rng.random(shape) < 0.93).astype("float32")


@dataclass(frozen=True)
class Layer:
    forward: Callable[..., Tensor]
    sample: Callable[[Sampler], list[np.ndarray]]

    def inputs(self, scale: float, device: str, dtype: str = "float32") -> list[Tensor]:
        """The activations and then the parameters. None requires a gradient yet."""
        import torch

        return [torch.from_numpy(x).to(device, getattr(torch, dtype)) for x in self.sample(Sampler(scale))]


def _normalised(x: Tensor) -> Tensor:
    deviation = x - x.mean(dim=-1, keepdim=True)
    variance = deviation.square().mean(dim=-1, keepdim=True)
    return deviation * (variance + 1e-5).rsqrt()


def _swish(x: Tensor) -> Tensor:
    return x.sigmoid() * x


def tensor_train(einsum: Callable, x: Tensor, bias: Tensor, *cores: Tensor) -> Tensor:
    """A residual block whose 4096 x 4096 matrix is stored as a train of four cores."""
    product = einsum("bijkl,imp,pjnq,qkor,rls->bmnos", x.unflatten(1, (8, 8, 8, 8)), *cores)
    return _swish(product.flatten(1) + bias) + x


def _tensor_train_inputs(new: Sampler) -> list[np.ndarray]:
    later_cores = [new.weights(*[8] * axes, summed=slice(2)) for axes in (4, 4, 3)]
    return [new.normal(new.scaled(32), 4096), new.normal(4096), new.weights(8, 8, 8), *later_cores]


def triangle_update(einsum: Callable, pairs: Tensor, mask: Tensor, *weights: Tensor) -> Tensor:
    """Each edge ij of a graph is updated from the edges ik and jk, through gates."""
    left, left_gate, right, right_gate, output_gate, output = weights
    features = _normalised(pairs)

    def edges(expression: str, value: Tensor, gate: Tensor) -> Tensor:
        return einsum(expression, features, value) * einsum(expression, features, gate).sigmoid() * mask.unsqueeze(-1)

    sides = edges("bikc,ch->bikh", left, left_gate), edges("bjkc,ch->bjkh", right, right_gate)
    triangles = _normalised(einsum("bikh,bjkh->bijh", *sides))
    opening = einsum("bijc,cd->bijd", features, output_gate).sigmoid()
    return opening * einsum("bijh,hd->bijd", triangles, output) + pairs


def _triangle_update_inputs(new: Sampler) -> list[np.ndarray]:
    nodes, channels = new.scaled(48), 128 if new.scale >= 4 else 32
    weights = [new.weights(channels, channels) for _ in range(6)]
    return [new.normal(1, nodes, nodes, channels), new.mask(1, nodes, nodes), *weights]


def equivariant_product(
    einsum: Callable, features: Tensor, offsets: Tensor, coupling: Tensor, radial: Tensor, mixing: Tensor
) -> Tensor:
    """Messages along edges that rotate with the input. An axis of extent 4 holds a scalar and then a vector."""
    distance = offsets.square().sum(dim=1, keepdim=True).sqrt()
    shells = 0.4 * radial.new_ones(len(radial)).cumsum(dim=0)
    path_weights = einsum("er,rpu->epu", (distance - shells).square().neg().exp(), radial)
    identity = features.new_ones(4).diag()
    directions = einsum("ex,xj->ej", offsets / distance, identity[1:]) + identity[0]
    messages = einsum("eui,ej,pijk,epu->euk", features, directions, coupling, path_weights)
    mixed = einsum("euk,uv->evk", messages, mixing)
    return mixed[:, :, :1].sigmoid() * mixed


def _equivariant_product_inputs(new: Sampler) -> list[np.ndarray]:
    coupling = np.zeros((5, 4, 4, 4), "float32")
    scalars, dot, scalar_vector, vector_scalar, cross = coupling
    scalars[0, 0, 0] = 1
    dot[1:, 1:, 0] = np.eye(3) / np.sqrt(3)
    scalar_vector[0, 1:, 1:] = vector_scalar[1:, 0, 1:] = np.eye(3)
    for i, j, k in permutations((1, 2, 3)):
        cross[i, j, k] = np.sign((j - i) * (k - i) * (k - j)) / np.sqrt(2)
    edges = new.scaled(1024)
    return [new.normal(edges, 32, 4), new.normal(edges, 3), coupling, new.weights(8, 5, 32), new.weights(32, 32)]


def linear_attention(einsum: Callable, x: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> Tensor:
    """Attention without a softmax, so that a good path never forms the scores. Queries and keys go through elu + 1."""

    def heads(weights: Tensor) -> Tensor:
        return einsum("btm,mhd->bthd", x, weights)

    def positive(y: Tensor) -> Tensor:
        return y.relu() + y.clamp(max=0).exp()

    q, k = positive(heads(query)), positive(heads(key))
    attended = einsum("bthd,bshd,bshe->bthe", q, k, heads(value))
    totals = einsum("bthd,bshd->bth", q, k).unsqueeze(-1) + 1e-6
    return einsum("bthe,hem->btm", attended / totals, output) + x


def _linear_attention_inputs(new: Sampler) -> list[np.ndarray]:
    projections = [new.weights(128, 4, 32) for _ in range(3)]
    return [new.normal(4, new.scaled(256), 128), *projections, new.weights(4, 32, 128, summed=slice(2))]


def outer_product_mean(
    einsum: Callable, alignment: Tensor, mask: Tensor, left: Tensor, right: Tensor, output: Tensor
) -> Tensor:
    """Features for each pair of positions, averaged over the aligned sequences that have both."""
    features = _normalised(alignment)
    rows = einsum("sim,mc,si->sic", features, left, mask)
    columns = einsum("sjm,md,sj->sjd", features, right, mask)
    counts = einsum("si,sj->ij", mask, mask).unsqueeze(-1) + 1e-3
    return einsum("sic,sjd,cdz->ijz", rows, columns, output) / counts


def _outer_product_mean_inputs(new: Sampler) -> list[np.ndarray]:
    grid = new.scaled(16), new.scaled(32)
    weights = [new.weights(64, 16), new.weights(64, 16), new.weights(16, 16, 64, summed=slice(2))]
    return [new.normal(*grid, 64), new.mask(*grid), *weights]


def soft_experts(einsum: Callable, x: Tensor, router: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Eight gated feed-forward experts. Each has four slots, and each slot takes a weighted mean of the tokens."""
    affinity = einsum("btd,dep->btep", _normalised(x), router)
    dispatch, combine = affinity.softmax(dim=1), affinity.flatten(2).softmax(dim=2).view_as(affinity)
    slots = einsum("btep,btd->bepd", dispatch, x)
    gates, values = (einsum("bepd,edf->bepf", slots, weights) for weights in (gate, up))
    return einsum("btep,bepf,efd->btd", combine, _swish(gates) * values, down) + x


def _soft_experts_inputs(new: Sampler) -> list[np.ndarray]:
    tokens, hidden, model = new.scaled(128), new.scaled(128), 512 if new.scale >= 4 else 64
    experts = [new.weights(8, *matrix, summed=1) for matrix in [(model, hidden), (model, hidden), (hidden, model)]]
    return [new.normal(8, tokens, model), new.weights(model, 8, 4), *experts]


LAYERS = {
    "tensor-train": Layer(tensor_train, _tensor_train_inputs),
    "triangle-update": Layer(triangle_update, _triangle_update_inputs),
    "equivariant-product": Layer(equivariant_product, _equivariant_product_inputs),
    "linear-attention": Layer(linear_attention, _linear_attention_inputs),
    "outer-product-mean": Layer(outer_product_mean, _outer_product_mean_inputs),
    "soft-experts": Layer(soft_experts, _soft_experts_inputs),
}
