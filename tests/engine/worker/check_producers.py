# SPDX-License-Identifier: Apache-2.0
"""What the real tools quantize loads here as the matrices that they decode themselves. It is not part of CI.

    make test-producers

HOSTLER_PRODUCERS_PYTHON names a Python that has the tools. HOSTLER_CHECK_LAYERS cuts each model to its first
layers; granite is always cut, to two by default.
"""

import shutil

import pytest
import torch
from transformers import AutoTokenizer

from hostler_engine.quantize.prose import PROSE
from tests.support.driving import logits_at_chunk_ends, worker_for
from tests.support.produced import CASES, compare_matrices, cut_model, oracle, quantize, take_decoded

pytestmark = pytest.mark.timeout(7200)


@pytest.mark.parametrize(("model", "recipe"), CASES)
def test_it_matches_the_tools_own_decoding(model, recipe, tmp_path):
    source = cut_model(model, tmp_path / "source")
    folder = quantize(source, recipe, tmp_path / recipe)
    theirs = take_decoded(folder)
    equal = compare_matrices(folder, theirs)

    tokens = AutoTokenizer.from_pretrained(source).encode(PROSE[:600])[:48]
    expected = oracle(source, theirs)(torch.tensor([tokens])).logits[0].log_softmax(-1)
    (ours,) = logits_at_chunk_ends(worker_for(folder), [tokens], [[32, 8, 4, 2, 1, 1]])
    worst = max(float(expected[at].exp() @ (expected[at] - own.log_softmax(-1))) for at, own in ours.items())
    print(f"\n{model} {recipe}: {len(theirs)} matrices, {equal:.2%} of weights equal, KL at most {worst:.1e}")
    assert worst < 2e-3  # The tools round each decoded weight to 16 bits, and a CPU keeps 32.
    shutil.rmtree(tmp_path)
