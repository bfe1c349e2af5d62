# SPDX-License-Identifier: Apache-2.0
"""A model over several ranks computes what one process and `transformers` do. matrix.py has every layout."""

import pytest

from tests.support.layouts import PP2, TP2, TP4, TP4_DCP4, check_family, layout_name

pytestmark = pytest.mark.slow

ONE_FOR_EACH_FAMILY = [
    ("llama", TP4),
    ("mistral", {"pipeline": 3}),
    ("qwen2", PP2 | TP2),
    ("qwen3", TP2),
    ("qwen3_moe", TP2),
    ("granitemoe", TP2),
    ("glm_moe_dsa", TP4_DCP4),
    ("glm_moe_dsa", PP2 | TP2 | {"decodeContext": 2}),
    ("qwen4_exp_text", PP2 | TP2),
    ("deepseek_v4", PP2 | TP2),
]


@pytest.mark.parametrize(
    ("family", "layout"),
    ONE_FOR_EACH_FAMILY,
    ids=[f"{each}-{layout_name(own)}" for each, own in ONE_FOR_EACH_FAMILY],
)
def test_logits_tokens_and_drafts_match(family, layout, tmp_path):
    check_family(family, layout, tmp_path)
