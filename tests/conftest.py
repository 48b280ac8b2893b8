import functools
import os

import pytest
from hypothesis import settings

import tensorops as to
from tensorops.compiler import pipeline
from tests.support.backends import Cpu, Gpu
from tests.support.verifier import verify_plan

settings.register_profile("repeatable", derandomize=True, database=None, deadline=None, max_examples=200)
settings.load_profile("repeatable")
pytest.register_assert_rewrite("tests.support.oracle")


@functools.cache
def why_no_gpu():
    try:
        import cupy

        cupy.cuda.runtime.getDeviceCount()
    except Exception as error:
        return f"no GPU: {type(error).__name__}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        if os.environ.get("TENSOROPS_REQUIRE_GPU") == "1":
            pytest.fail(reason)
        pytest.skip(reason)


@pytest.fixture(autouse=True)
def fresh_caches(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TENSOROPS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    yield
    to.clear_cache()


@pytest.fixture(autouse=True)
def no_logged_errors(caplog):
    """A kernel that fails to compile is logged and passed over, which must not pass for success."""
    yield
    ours = [record for record in caplog.get_records("call") if record.name.startswith("tensorops")]
    assert not [record.getMessage() for record in ours if record.levelname == "ERROR"]


@pytest.fixture(autouse=True)
def verified_plans(monkeypatch):
    link = pipeline.link

    def verified_link(schedule, jobs, *others):
        verify_plan(schedule, jobs)
        return link(schedule, jobs, *others)

    monkeypatch.setattr(pipeline, "link", verified_link)


@pytest.fixture(params=[pytest.param(Cpu, id="cpu"), pytest.param(Gpu, id="gpu", marks=pytest.mark.gpu)])
def backend(request):
    """Runs a test on each device."""
    return request.param()
