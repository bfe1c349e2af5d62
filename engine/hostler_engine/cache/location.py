# SPDX-License-Identifier: Apache-2.0
"""Where compiled kernels, quantized weights and cached blocks outlive the process."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("HOSTLER_CACHE_DIR") or Path.home() / ".cache/hostler")
