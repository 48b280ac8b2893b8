"""Forward plus backward through a layer in PyTorch, eager or compiled, with `to.einsum` in place of `torch.einsum`."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import tensorops as to
from bench.programs import common
from bench.programs.layers import LAYERS

SCALE = {"cpu": 1, "cuda": 8}
SECONDS_TO_HEAT = {"cpu": 0.5, "cuda": 9.0}
"""Long enough for the tuning in the background to end, which slows the host while it lasts."""
WARM_UP_STEPS, ROUNDS, STEPS_IN_A_ROUND = 3, 7, 3
TOLERANCE = 1e-4
BACKEND = "inductor"


def run(name: str, device: str, autotunes: list[str], is_compiled: bool = False) -> list[dict]:
    """Time the default options early and once hot, and then each setting in `autotunes`."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = False
    layer, synchronize = LAYERS[name], common.synchronizer(device)
    inputs = [x.requires_grad_() for x in layer.inputs(SCALE[device], device)]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    output = layer.forward(torch.einsum, *wide)
    torch.manual_seed(0)
    upstream = torch.randn(output.shape, device=device)
    expected = [output.detach(), *torch.autograd.grad(output, wide, upstream.double())]

    def step(forward: Callable) -> list:
        output = forward(*inputs)
        return [output.detach(), *torch.autograd.grad(output, inputs, upstream)]

    forwards = {"tensorops": partial(layer.forward, to.einsum), "torch": partial(layer.forward, torch.einsum)}
    if is_compiled:
        torch.compiler.reset()  # Past its limit of compilations, it would run eagerly without a word.
        forwards = {name: torch.compile(one, fullgraph=True, backend=BACKEND) for name, one in forwards.items()}
    steps = {name: partial(step, forward) for name, forward in forwards.items()}
    seconds, errors = {}, []

    def measure(title: str) -> None:
        """Plans can change as a layer gets hot, so every measurement has its own check."""
        seconds[title] = _in_turns(steps, synchronize)
        for result, exact in zip(steps["tensorops"](), expected, strict=True):
            errors.append(float(((result - exact).norm() / exact.norm()).nan_to_num(float("inf"))))

    to.clear_cache()
    measure("early")
    deadline = time.monotonic() + SECONDS_TO_HEAT[device]
    while time.monotonic() < deadline:
        common.timed(synchronize, steps["tensorops"])
    measure("hot")
    for autotune in autotunes:  # These come last, because the default options could use the plans that they store.
        with to.defaults(autotune=autotune):
            measure(autotune)
    speed = {title: common.speed(each) for title, each in seconds.items()}
    report = f"scale {SCALE[device]}{common.table(seconds, 'ms')}"
    return [{"report": report, "seconds": seconds, "speed": speed, **common.verdict(errors, TOLERANCE)}]


def _in_turns(steps: dict[str, Callable], synchronize: Callable) -> dict[str, float]:
    """The median seconds of each contender's step, over alternating rounds."""

    def seconds(step: Callable, count: int) -> float:
        def repeat() -> None:
            for _ in range(count):
                step()

        return common.timed(synchronize, repeat)[1] / count

    for step in steps.values():
        seconds(step, WARM_UP_STEPS)
    rounds = [{name: seconds(step, STEPS_IN_A_ROUND) for name, step in steps.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(each[name] for each in rounds) for name in steps}
