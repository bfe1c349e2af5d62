# SPDX-License-Identifier: Apache-2.0
"""The published dimensions of the sparse families."""

from benchmarks.published import DEEPSEEK, GLM, QWEN
from tests.support.exl3 import SLICED

__all__ = ["DEEPSEEK", "GLM", "GLM_EXL3", "QWEN"]
GLM_EXL3 = GLM | {"hybrid_tr3_tail": SLICED | {"experts_per_layer": 256, "moe_layers": [3, 78]}}
