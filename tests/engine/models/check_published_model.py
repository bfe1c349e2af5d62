# SPDX-License-Identifier: Apache-2.0
"""A published checkpoint's logits are those of `transformers`. Large models keep this out of CI.

    HOSTLER_CHECK_MODEL=HuggingFaceTB/SmolLM3-3B make test-published

Both run in float32 on the CPU, one after the other, so it needs about six bytes of memory for a parameter.
"""

import os

import pytest

from tests.engine.models.test_against_transformers import check_on_prose
from tests.support.models import GRANITE, from_hub


@pytest.mark.timeout(3600)
def test_its_logits_are_those_of_transformers():
    check_on_prose(from_hub(os.environ.get("HOSTLER_CHECK_MODEL", GRANITE)))
