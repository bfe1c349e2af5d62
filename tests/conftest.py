# SPDX-License-Identifier: Apache-2.0
import functools
import gc
import os
import shutil
import sys
from collections import Counter

import pytest

from hostler_api.garbage import lasting_imports

# Triton reads this when a kernel's module is imported. With no GPU, its interpreter runs the kernels.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Each worker of pytest-xdist has a test cluster of its own. Number 0 is left for one that is started by hand.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.environ["HOSTLER_CLUSTER_NUMBER"] = str(int(worker.removeprefix("gw")) + 1)


@functools.cache
def _has_gpu():
    from hostler_kernels.runtime.device import find_gpu

    return find_gpu() is not None


@pytest.fixture(autouse=True)
def _emulated_cuda(monkeypatch):
    """The CUDA kernels' counterpart of the interpreter."""
    if os.environ.get("TRITON_INTERPRET") and "hostler_kernels.runtime.cuda.launcher" in sys.modules:
        from tests.support import emulator, scaled_mm

        monkeypatch.setattr("torch._scaled_mm", scaled_mm.as_on_sm_90)
        monkeypatch.setattr("hostler_kernels.runtime.cuda.launcher.launcher_for", emulator.launcher_for)


@pytest.fixture(autouse=True)
def _quicker_interpreter():
    if os.environ.get("TRITON_INTERPRET") and "hostler_kernels" in sys.modules:
        from tests.support import interpreter

        interpreter.hasten()


@pytest.fixture(autouse=True)
def _small_heap():
    """Each start of a worker collects garbage several times, which would walk all that was imported.

    What is frozen may never be freed, which a GPU could not afford.
    """
    if os.environ.get("TRITON_INTERPRET"):
        gc.collect()
        gc.freeze()


@pytest.fixture(autouse=True)
def _usual_umask():
    """An NVMe tier makes every later file of its process private."""
    usual = os.umask(0o022)
    yield
    os.umask(usual)


@pytest.fixture
def unscreened(monkeypatch):
    """For a whole model in the interpreter, where the screen takes minutes. test_routes.py runs it."""
    if os.environ.get("TRITON_INTERPRET"):
        monkeypatch.setattr("hostler_kernels.runtime.kernel.screen", lambda *_: None)


@pytest.fixture(params=["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def exactly(request):
    """Settings for float32: with the references in `make test`, and through the graphs in `make test-gpu`."""
    return {"device": request.param, "dtype": "float32"}


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOSTLER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_imports():
        return (yield)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Under `make test-local`, files with more tests start first, as is usual with pytest-xdist.

    But the demo's one test takes a minute, and at the end it would leave the other workers idle.
    """
    has_cluster_tests = any(item.get_closest_marker("cluster") for item in items)
    if config.getoption("loadscopereorder", True) or has_cluster_tests:
        return
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != "test_demo.py", -counts[item.path]))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.fail("This test needs a GPU, and torch sees none.", pytrace=False)
