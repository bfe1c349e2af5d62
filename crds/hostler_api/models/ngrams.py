# SPDX-License-Identifier: Apache-2.0
"""Embeddings of a token's last few, hashed into a table that is too large for a GPU."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hostler_api.models.weight import Weight, whole

_STRIDE = 0x9E3779B97F4A7C15


@dataclass(frozen=True, kw_only=True)
class NGrams:
    layer: int  # it adds to the streams before this one
    size: int  # the longest n-gram; each length from 2 on has an equal share of the heads
    head_dim: int
    taps: int
    end_token: int  # it also stands for what lies before a text's start
    multipliers: tuple[int, ...]
    head_rows: tuple[int, ...]
    rows: int  # of the table, with its padding
    shards: int
    in_fp8: bool = False  # the table holds E4M3 codes, which share one scale

    @property
    def head_starts(self) -> tuple[int, ...]:
        return tuple(itertools.accumulate(self.head_rows[:-1], initial=0))

    @property
    def stored_scale(self) -> str:
        return f"model.layers.{self.layer}.ple.ple_embedding.ngram_embedding.weight_scale"

    def weights(self, streams: int, hidden: int) -> Iterator[Weight]:
        name, stem, width = (
            f"{self.layer}.ngram",
            f"model.layers.{self.layer}.ple",
            len(self.head_rows) * self.head_dim,
        )
        for part, stored, values in (
            ("multipliers", "layer_multipliers", self.multipliers),
            ("head_rows", "ngram_heads_vocab_sizes", self.head_rows),
            ("head_starts", "ngram_heads_offsets", self.head_starts),
        ):
            weight = whole(f"{name}_{part}", f"{stem}.ple_embedding.{stored}", (len(values),), "integers")
            yield replace(weight, held_as="int64", equals=values)
        for shard in range(self.shards):
            stored = f"{stem}.ple_embedding.ngram_embedding.shard_{shard}.weight"
            weight = whole(
                f"{name}_table.{shard}", stored, (self.rows // self.shards, self.head_dim), "embedding"
            )
            yield replace(weight, held_as="host-fp8" if self.in_fp8 else "host", one_of=(shard, self.shards))
        if self.in_fp8:
            yield replace(whole(f"{name}_scale", self.stored_scale, (1,), "norm"), held_as="float32")
        yield whole(f"{name}_key", f"{stem}.key_proj.weight", (streams * hidden, width), "projection")
        yield whole(f"{name}_value", f"{stem}.value_proj.weight", (hidden, width), "projection")
        for part in ("key", "query", "conv"):
            yield whole(f"{name}_{part}_norm", f"{stem}.norm_{part}.weight", (streams * hidden,), "vector")
        yield whole(
            f"{name}_convolution", f"{stem}.conv1d.weight", (streams * hidden, 1, self.taps), "vector"
        )


def primes_from(start: int) -> Iterator[int]:
    for number in itertools.count(max(2, start)):
        if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
            yield number


def hash_multipliers(seed: int, count: int, vocab_size: int) -> tuple[int, ...]:
    """Odd numbers from SplitMix64, small enough that a token times one fits 63 bits."""
    multipliers = []
    for step in range(2, count + 2):
        bits = (seed + step * _STRIDE) % 2**64
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            bits = (bits ^ bits >> shift) * factor % 2**64
        multipliers.append(bits % ((2**63 - 1) // vocab_size // 2) * 2 + 1)
    return tuple(multipliers)
