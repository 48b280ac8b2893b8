"""An adapter checks its framework's version when it loads. Each case needs a process in which none has loaded."""

import subprocess
import sys

import pytest

from tensorops.interop.versions import is_older

PRELUDE = """
import tensorops as to

def attempt(call):
    try:
        print(call())
    except to.TensorOpsError as error:
        print(error)
"""


def lines_of(code):
    return subprocess.check_output([sys.executable, "-c", PRELUDE + code], text=True).splitlines()


def test_versions_compare_as_numbers():
    assert [is_older(found, (2, 8)) for found in ("2.7.1+cu126", "1.13.0", "2.6.0.dev20241112")] == [True] * 3
    assert [is_older(found, (2, 8)) for found in ("2.8.0a0+git1234", "2.11.0", "3.0", "unknown")] == [False] * 4


def test_an_old_jax_is_refused_and_does_not_stop_other_libraries():
    pytest.importorskip("jax")
    refusal, others = lines_of("""
import jax
from tensorops.runtime.arrays import loaded_libraries
jax.__version__ = "0.5.3"
old_array = type("ArrayImpl", (), {"__module__": "jaxlib.xla_extension", "__dlpack__": None})()
attempt(lambda: to.einsum("i", old_array))
print("JAX" in [library.name for library in loaded_libraries()])
""")
    assert "needs jax 0.7 or later for JAX arrays, but 0.5.3 is installed" in refusal
    assert others == "False"


def test_an_old_torch_is_refused_only_what_it_cannot_do():
    pytest.importorskip("torch")
    too_old, gradient, autocast, operator = lines_of("""
import torch
a = torch.ones(2, requires_grad=True)
is_compiling, torch.__version__ = torch.compiler.is_compiling, "2.2.2"
del torch.compiler.is_compiling
attempt(lambda: to.einsum("i,i", a, a))
torch.compiler.is_compiling, torch.__version__ = is_compiling, "2.3.1"
attempt(lambda: torch.autograd.grad(to.einsum("i,i", a, a), a)[0].tolist())
with torch.autocast("cpu"):
    attempt(lambda: to.einsum("i,i", a, a))
torch.__version__ = "2.6.0"
attempt(lambda: __import__("tensorops.interop.torch_operator"))
""")
    assert "needs torch 2.3 or later for PyTorch tensors, but 2.2.2 is installed" in too_old
    assert gradient == "[2.0, 2.0]"
    assert "needs torch 2.4 or later for autocast, but 2.3.1 is installed" in autocast
    assert "needs torch 2.8 or later for its custom operator, but 2.6.0 is installed" in operator
