# SPDX-License-Identifier: Apache-2.0
import os
import subprocess

import pytest

from tests.support.deployments import CHECKOUT
from tests.support.models import smollm2


@pytest.mark.slow
def test_with_no_cluster_the_demo_says_so_and_serves_the_manifest_here(tmp_path):
    smollm2()
    # No cluster can live under /run, whatever else this machine allows.
    environment = {"HOSTLER_CLUSTER_DIR": "/run/hostler-cluster", "HOSTLER_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [CHECKOUT / "hack/demo"], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    introduction, _, rest = done.stdout.partition("capital of France")
    assert "No cluster here" in introduction
    assert "Paris" in rest and rest.rstrip().endswith("Stopping the server")
