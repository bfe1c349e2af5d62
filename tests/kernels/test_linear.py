# SPDX-License-Identifier: Apache-2.0
"""The CPU's large products: float32 goes to oneDNN, and float16 is widened."""

import pytest
import torch

from hostler_kernels.ops.linear.reference import plain_linear


@pytest.mark.parametrize("tokens", [0, 1, 3, 32, 37, 259])
@pytest.mark.parametrize("has_bias", [False, True])
def test_a_large_product_of_views_agrees_with_float64(tokens, has_bias):
    torch.manual_seed(0)
    x = torch.randn(tokens, 700)[:, 3:579]
    matrix = torch.randn(601, 640)[1:, 64:]
    bias = torch.randn(600) if has_bias else None
    expected = x.double() @ matrix.double().T + (bias if has_bias else 0)
    torch.testing.assert_close(plain_linear(x, matrix, bias), expected.float(), rtol=1e-5, atol=1e-4)


def test_onednn_sees_few_shapes_whatever_the_token_counts(monkeypatch):
    """It keeps memory for each shape, which would otherwise grow to most of a gigabyte."""
    seen = set()

    def note(x, matrix, *_):
        seen.add((len(x), len(matrix)))
        return x.new_empty(len(x), len(matrix))

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", note)
    matrix = torch.empty(512, 512)
    for tokens in range(1, 600):
        assert len(plain_linear(torch.empty(tokens, 512), matrix)) == tokens
    assert len(seen) == 13


def test_a_large_float16_product_is_rounded_once(monkeypatch):
    monkeypatch.setattr("hostler_kernels.ops.linear.reference._WIDENED_WEIGHTS", 100_000)
    rng = torch.Generator().manual_seed(0)
    x, matrix = (torch.randint(-16, 17, (rows, 512), generator=rng).half() for rows in (17, 600))
    assert plain_linear(x, matrix).equal((x.double() @ matrix.double().T).half())
