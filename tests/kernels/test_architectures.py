# SPDX-License-Identifier: Apache-2.0
"""Every route compiles for the cards whose contracts admit it, within their shared memory."""

import os
import re
import subprocess
import sys

import pytest

from hostler_api.cards import CARDS
from hostler_kernels.library import ROUTE_NAMES
from tests.kernels.compile_for import CUBLAS_ROUTES


@pytest.mark.slow
@pytest.mark.timeout(4800)  # It needs four minutes of one core, and `make test` gives it only what is left.
def test_routes_compile_and_fit(pytestconfig):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_for"]
    result = subprocess.run(
        command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    routes, cards = zip(*re.findall(r"^(\S+) (sm_\d+):", result.stdout, re.MULTILINE), strict=True)
    assert set(routes) == {*ROUTE_NAMES, "online.exl3"} - CUBLAS_ROUTES
    assert set(cards) == set(CARDS)
