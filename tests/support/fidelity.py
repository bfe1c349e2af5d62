# SPDX-License-Identifier: Apache-2.0
"""The mean KL divergence from `transformers` in float32, which may be half again that of its own 16 bits."""

import os
import re
import zlib

import pytest
import torch

from hostler_api.cards import POSE_VARIABLE
from hostler_engine.hardware import posed, posed_gpu
from hostler_engine.quantize.prose import PROSE
from hostler_kernels.library import FP8_ROUTE_NAMES
from tests.support.driving import INTERPRETED_H100, logits_at_chunk_ends, prefilled_logits, worker_for
from tests.support.forked_core import interpret
from tests.support.shapes import dummy_oracle, write_config

TOKENS = 1000
SIZES = {"max_model_len": 1024, "max_batch_tokens": 1024, "kv_cache": {"blocks": 64}}


def interpret_in_16_bits():
    """For a process of its own. A CPU has no product of 16 bits with a wider result, as cuBLAS has."""
    interpret()
    mm = torch.mm

    def widened(a, b, out_dtype=None, out=None):
        return mm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype), out=out)

    torch.mm = widened


def type_on(device):
    return "bfloat16" if device.capability >= 80 and not device.interpreted else "float16"


def mean_kl(exact, logits):
    exact, ours = exact.double().log_softmax(-1), logits.double().log_softmax(-1)
    return float((exact.exp() * (exact - ours)).sum(-1).mean())


def check(worker, tokens, oracle, dtype):
    assert "reference" not in {route.route for route in worker.report.routes}
    assert (worker.report.graph_sizes or worker.device.type == "cpu") and not worker.report.fallbacks
    prefilled = prefilled_logits(worker, tokens, pytest.MonkeyPatch)
    decoded = torch.stack(list(logits_at_chunk_ends(worker, [tokens], [[1] * len(tokens)])[0].values()))
    assert worker.watch.kernels == []
    with torch.no_grad():
        inputs = torch.tensor([tokens], device=worker.device)
        exact, theirs = (oracle(each)(inputs).logits[0] for each in (torch.float32, getattr(torch, dtype)))
    figures = [mean_kl(exact, logits) for logits in (theirs, prefilled, decoded)]
    print("mean KL: transformers {:.3e}, prefilled {:.3e}, decoded {:.3e}".format(*figures))
    assert figures[1] <= 1.5 * figures[0], "the prefill is too far from float32"
    assert figures[2] <= 1.5 * figures[0], "the decodes are too far from float32"


def check_shape(config, folder, card=None, *, tokens_in_miniature=None, layers=4):
    """With a `card` it needs a process of its own, since a pose holds for the whole of one."""
    if card:
        os.environ[POSE_VARIABLE] = card
    if tokens_in_miniature:
        interpret_in_16_bits()
    device = posed(INTERPRETED_H100) if tokens_in_miniature else posed_gpu()
    config = write_config(config, folder, layers)
    dtype = type_on(device)
    kind = "CPU" if tokens_in_miniature else "GPU"
    in_16_bits = {"disable": FP8_ROUTE_NAMES}  # test_fp8_activations.py holds these to their own recipe.
    worker = worker_for(
        folder, device=kind, on=device, load_format="Dummy", dtype=dtype, kernels=in_16_bits, **SIZES
    )
    # These shapes have no tokenizer, so each word of the prose stands for a token.
    words = re.findall(r"\w+|\S", PROSE)[: tokens_in_miniature or TOKENS]
    tokens = [zlib.crc32(word.encode()) % config["vocab_size"] for word in words]
    print(device.name, "ran", ", ".join(sorted({route.route for route in worker.report.routes})))
    check(
        worker, tokens, lambda each: dummy_oracle(config, each, worker.device, getattr(torch, dtype)), dtype
    )
