"""What `import tensorops` leaves for later, and that it all loads when needed. Each test has a fresh interpreter."""

import subprocess
import sys
from pathlib import Path

import pytest

NEEDED_BY_NO_PLAIN_CALL = {
    *("asyncio", "cotengra", "decimal", "filelock", "ml_dtypes", "multiprocessing", "opt_einsum", "psutil", "socket"),
    *("cuda", "cupy", "jax", "matplotlib", "scipy", "torch", "tqdm", "uuid"),
    *(f"tensorops.{name}" for name in ("api.mapping", "compare", "distributed", "fill", "indexing", "linalg")),
}
NEEDED_BY_A_FIRST_CALL = {"hashlib", "json", "platformdirs", "random", "shutil", "threadpoolctl"}


def printed_by(code):
    """The words that `code` prints. An error on any thread fails the test."""
    command = [sys.executable, "-c", f"import sys\nimport numpy as np\n{code}"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def loaded_by(code):
    return set(printed_by(f"before = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before)"))


def test_the_import_loads_little():
    assert not loaded_by("import tensorops") & {*NEEDED_BY_NO_PLAIN_CALL, *NEEDED_BY_A_FIRST_CALL}


def test_a_plain_call_loads_little():
    loaded = loaded_by("import tensorops as to; a = np.ones((2, 2), 'float16'); to.einsum('ij,jk', a, a)")
    assert not loaded & NEEDED_BY_NO_PLAIN_CALL


def test_looking_up_a_dtype_for_a_gpu_does_not_load_ml_dtypes():
    code = "from tensorops.engines.cuda_types import TYPE_CODES as codes; assert np.dtype('i4') not in codes.keys()"
    assert "ml_dtypes" not in loaded_by(code)


def test_bfloat16_works_by_its_name_alone():
    assert printed_by("import tensorops as to; print(to.contract('i,i', [1.0], [2.0], dtype='bf16').dtype)") == [
        "bfloat16"
    ]


def test_late_names_behave_as_the_others_do():
    printed_by("""
import pickle
import tensorops as to
assert set(to.__all__) <= set(dir(to)) and not hasattr(to, "never_released")
from tensorops import linalg
assert pickle.loads(pickle.dumps(to.fill.constant)) is to.fill.constant and linalg is to.linalg
from tensorops import *
assert set(to.__all__) <= set(globals()) and map is sys.modules["tensorops.api.mapping"].map
""")


def test_late_imports_work_after_the_main_thread_has_ended():
    code = """
import threading
import tensorops as to

def work():
    threading.main_thread().join()
    a = np.eye(2)
    print(to.einsum("ij,jk,kl->", a, a, a), to.linalg.inv("ij->ji", a).sum(), to.map("ij->ij", abs, a).sum())
    print(to.Contraction("ij,jk,kl->", a, a, a).execute_scaled(a, a, a)[0])

threading.Thread(target=work).start()
"""
    assert printed_by(code) == ["2.0"] * 4


def test_torch_compile_can_be_the_first_to_use_a_late_name():
    pytest.importorskip("torch")
    code = """
import warnings
import torch
import tensorops as to
warnings.simplefilter("ignore")
compiled = torch.compile(lambda a: to.linalg.inv("ij->ji", a + a) + a, backend="eager")
print(compiled(torch.eye(2)).sum().item())
"""
    assert printed_by(code) == ["3.0"]
