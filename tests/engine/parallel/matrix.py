# SPDX-License-Identifier: Apache-2.0
"""Every family under every layout, for `make test-layouts`."""

import pytest

from tests.support.layouts import FAMILIES, PP2, TP2, TP4, TP4_DCP4, check_family, layout_name


@pytest.mark.parametrize("layout", [TP2, TP4, PP2, PP2 | TP2, PP2 | TP4], ids=layout_name)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_tokens_and_drafts_match(family, layout, tmp_path):
    check_family(family, layout, tmp_path)


@pytest.mark.parametrize(
    "layout",
    [TP4_DCP4, TP4 | {"decodeContext": 2}, TP2 | {"decodeContext": 2}, PP2 | TP4_DCP4],
    ids=layout_name,
)
def test_a_cache_divided_by_token(layout, tmp_path):
    check_family("glm_moe_dsa", layout, tmp_path)
