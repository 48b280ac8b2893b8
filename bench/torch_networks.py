"""The suite's networks in PyTorch, on either device: their data, their tolerance, and opt_einsum as a peer."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial

import opt_einsum
import torch

from bench.compare import TOLERANCES
from bench.suites import Network


def tensors(network: Network, device: str) -> list[torch.Tensor]:
    """Random signs or phases, with magnitudes that keep the result near 1."""
    torch.manual_seed(0)
    uses, made = Counter(mode for term in network.inputs for mode in term), []
    for term in network.inputs:
        scale = math.prod(network.sizes[mode] ** (-0.5 / uses[mode]) for mode in term if mode not in network.output)
        signs = torch.randn(network.shape_of(term), dtype=getattr(torch, network.dtype), device=device).sgn()
        made.append(signs.mul_(scale * (0.75 + torch.rand(signs.shape, device=device) / 2)))
    return made


def tolerance(network: Network) -> float:
    """Errors add up over the steps, and a single number may be a small one by chance."""
    return TOLERANCES[network.dtype] * math.sqrt(len(network.inputs)) * (1 if network.output else 10)


def on_known_path(network: Network) -> Callable:
    *inputs, output = ("".join(map(opt_einsum.get_symbol, term)) for term in (*network.inputs, network.output))
    expression = opt_einsum.contract_expression(
        f"{','.join(inputs)}->{output}",
        *map(network.shape_of, network.inputs),
        optimize=list(map(tuple, network.known_path)),
    )
    return partial(expression, backend="torch")
