# SPDX-License-Identifier: Apache-2.0
"""Stages over streams of [tokens, streams, hidden size].

Every norm here is a zero-centered RMSNorm of each stream, whose weight is [streams x hidden size].
"""

from dataclasses import dataclass

from torch import Tensor

from hostler_kernels.ops.add_norm.reference import rms_norm
from hostler_kernels.ops.hyper_connections.reference import HCPostProblem, HCProblem, hc_post
from hostler_kernels.runtime.routes import Problem


@dataclass(frozen=True)
class FeedNormProblem(Problem):
    post: HCPostProblem  # with logits, and no mixing
    epsilon: float


@dataclass(frozen=True)
class NGramGateProblem(HCProblem):
    epsilon: float


def _stream_norm(streams: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return rms_norm(streams, 1 + weight.float().view(streams.shape[1:]), epsilon).to(streams.dtype)


def feed_norm(
    problem: FeedNormProblem, streams: Tensor, update: Tensor, logits: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the streams after `hc_post`, and their norms."""
    streams = hc_post(problem.post, streams, update, logits, None)
    return streams, _stream_norm(streams, weight, problem.epsilon)


def gated_values(keys: Tensor, queries: Tensor, value: Tensor) -> Tensor:
    """Gives each stream as much of `value`, [tokens, hidden size], as its normed key and query agree."""
    scores: Tensor = (keys.float() * queries).sum(-1, keepdim=True) * value.shape[1] ** -0.5
    gates = (scores.abs().clamp(min=1e-6).sqrt() * scores.sign()).sigmoid()
    return value[:, None] * gates.to(value.dtype)


def ngram_gate(
    problem: NGramGateProblem,
    streams: Tensor,
    key_value: Tensor,
    key_weight: Tensor,
    query_weight: Tensor,
    value_weight: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the streams plus their `gated_values`, and the norms of those values.

    `key_value` is [tokens, (streams + 1) x hidden size]: a key for each stream, and then the value.
    """
    vectors = key_value.unflatten(1, (-1, problem.hidden_size))
    keys = _stream_norm(vectors[:, :-1], key_weight, problem.epsilon)
    values = gated_values(keys, _stream_norm(streams, query_weight, problem.epsilon), vectors[:, -1])
    return streams + values, _stream_norm(values, value_weight, problem.epsilon)
