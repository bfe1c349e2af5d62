# SPDX-License-Identifier: Apache-2.0
import functools
import os
import shutil

import pytest

# Triton reads this when a kernel's module is imported. With no GPU, its interpreter runs the kernels.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("TRITON_INTERPRET", "1")


@functools.cache
def _has_gpu():
    from hostler_kernels.device import find_gpu

    return find_gpu() is not None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.fail("This test needs a GPU, and torch sees none.", pytrace=False)
