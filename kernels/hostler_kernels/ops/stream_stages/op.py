# SPDX-License-Identifier: Apache-2.0
"""The routes of the streams' stages."""

from typing import Any

from hostler_kernels.ops.hyper_connections.op import HC_POST
from hostler_kernels.ops.stream_stages import reference
from hostler_kernels.ops.stream_stages.reference import FeedNormProblem, NGramGateProblem
from hostler_kernels.runtime.random_inputs import RandomInputs
from hostler_kernels.runtime.routes import Implementation, Operator, Route, needs_gpu


def _feed_example(problem: FeedNormProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    streams, update, logits, _ = HC_POST.example(problem.post, tokens, rng)
    return streams, update, logits, rng.normal(streams[0].numel())


def _gate_example(problem: NGramGateProblem, tokens: int, rng: RandomInputs) -> tuple[Any, ...]:
    streams = rng.normal(tokens, problem.streams, problem.hidden_size)
    key_value = rng.normal(tokens, (problem.streams + 1) * problem.hidden_size, scale=2)
    return streams, key_value, *(rng.normal(streams[0].numel(), scale=0.5) for _ in range(3))


def _load_feed_norm() -> Implementation:
    from hostler_kernels.ops.stream_stages.fused import feed_norm

    return feed_norm


def _load_ngram_gate() -> Implementation:
    from hostler_kernels.ops.stream_stages.fused import ngram_gate

    return ngram_gate


FEED_NORM = Operator(
    "feed_norm",
    reference.feed_norm,
    routes=(Route[FeedNormProblem]("stage.feed-norm", _load_feed_norm, needs_gpu, batch_invariant=True),),
    example=_feed_example,
    is_stage=True,
)
NGRAM_GATE = Operator(
    "ngram_gate",
    reference.ngram_gate,
    routes=(Route[NGramGateProblem]("stage.ngram-gate", _load_ngram_gate, needs_gpu, batch_invariant=True),),
    example=_gate_example,
    is_stage=True,
)
