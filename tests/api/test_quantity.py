# SPDX-License-Identifier: Apache-2.0
import pytest
from kubernetes.utils import parse_quantity

from hostler_api.quantity import to_bytes, to_number


@pytest.mark.parametrize("number", ["0", "7", "1.5", ".25", "2048."])
@pytest.mark.parametrize("unit", ["", "m", "k", "M", "G", "T", "E", "Ki", "Mi", "Gi", "Pi", "e3", "E12"])
def test_values_agree_with_the_kubernetes_client(number, unit):
    assert to_number(number + unit) == parse_quantity(number + unit)


def test_bytes_round_up():
    assert [to_bytes(value) for value in ("1500m", "1Ki", 3)] == [2, 1024, 3]


@pytest.mark.parametrize(
    "text", ["", "Gi", "16GB", "16gi", "1K", "-1", "1 Gi", "1Gi\n", "1e999", "9" * 40, -1]
)
def test_what_is_no_quantity_is_refused(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        to_number(text)
