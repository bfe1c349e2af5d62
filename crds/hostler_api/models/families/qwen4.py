# SPDX-License-Identifier: Apache-2.0
"""Qwen4 and Qwen3.8-Flash-Next: Gated DeltaNet between layers of QSA, hyper-connections and MTP.

Those with experts may also have n-gram embeddings. Only the text model runs.
"""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hostler_api.models.bounds import MAX_NGRAM_HEADS, Dimension
from hostler_api.models.components.base import IndexerSpec
from hostler_api.models.components.delta_net import GatedDeltaNetSpec
from hostler_api.models.components.ngram_embedding import NGramEmbeddingSpec, hash_multipliers, primes_from
from hostler_api.models.components.qsa import QSASpec
from hostler_api.models.components.residual import GatedHCSpec
from hostler_api.models.config import text_config
from hostler_api.models.families.qwen3_5 import MTP_MODULES, DenseKeys, ExpertKeys, HybridConfig
from hostler_api.models.spec import LayerSpec, ModelSpec, MTPSpec


class _Config(HybridConfig):
    default_partial_rotary_factor: ClassVar[float | None] = 1.0
    draft_stream_norms: ClassVar[Literal["separate", "one"]] = "separate"

    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: Dimension = 256
    indexer_budget: int = Field(default=2048, ge=1, le=2**14)
    indexer_compress_ratio: Literal[2, 4, 8, 16] = 4
    hc_count: int = Field(default=4, ge=2, le=16)
    hc_lowrank: Dimension = 320

    def ngram_embeddings(self) -> dict[int, NGramEmbeddingSpec]:
        return {}

    @model_validator(mode="after")
    def _check_indexer(self) -> Self:
        factor = self.rope_parameters.partial_rotary_factor
        if int(self.head_dim * factor) > self.indexer_head_dim:
            raise ValueError(f"partial_rotary_factor is {factor}, which rotates more than indexer_head_dim")
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError(
                f"indexer_budget is {self.indexer_budget}, but indexer_compress_ratio must divide it"
            )
        return self


class _DenseConfig(DenseKeys, _Config):
    num_key_value_heads: Dimension = 2
    indexer_n_heads: Dimension = 16


class _MoEConfig(ExpertKeys, _Config):
    indexer_n_heads: Dimension = 4
    num_experts: Dimension = 512
    num_experts_per_tok: Dimension = 10

    ple_layer_ids: list[Dimension] | None = Field(default=None, max_length=8)  # They count from 1.
    ple_embed_dim: Dimension | None = None
    ple_embedding_dtype: Literal["bfloat16", "float16", "float32", "float8_e4m3fn"] | None = None
    ple_conv_kernel_size: int = Field(default=4, ge=1, le=16)
    ngram_size: int = Field(default=3, ge=2, le=8)
    heads_per_ngram: int = Field(default=8, ge=1, le=64)
    ngram_vocab_size_base: int = Field(default=20_000_000, ge=2, le=2**31)
    make_ngram_vocab_size_divisible_by: Dimension = 128
    split_ngram_parts: int = Field(default=512, ge=1, le=4096)
    seed: int = 1234
    eos_token_id: int | list[int] | None = None

    @property
    def num_ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @model_validator(mode="after")
    def _check_ngrams(self) -> Self:
        if not self.ple_layer_ids:
            return self
        if self.num_ngram_heads * len(self.ple_layer_ids) > MAX_NGRAM_HEADS:
            raise ValueError(
                f"ngram_size, heads_per_ngram and ple_layer_ids give over {MAX_NGRAM_HEADS} n-gram heads"
            )
        if self.eos_token_id in (None, []):
            raise ValueError("ple_layer_ids needs eos_token_id")
        if (self.ple_embed_dim or self.hidden_size) % self.num_ngram_heads:
            raise ValueError(
                f"the {self.num_ngram_heads} n-gram heads must divide ple_embed_dim or hidden_size"
            )
        if any(table.num_rows % table.num_table_parts for table in self.ngram_embeddings().values()):
            raise ValueError("split_ngram_parts must divide the n-gram table")
        return self

    def ngram_embeddings(self) -> dict[int, NGramEmbeddingSpec]:
        """Returns them by layer. Each head's number of rows is the next prime."""
        primes = primes_from(self.ngram_vocab_size_base)
        eos_token_ids = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        layer_ids = sorted(
            {number for number in self.ple_layer_ids or () if number <= self.num_hidden_layers}
        )
        embeddings = {}
        for index, layer_id in enumerate(layer_ids):
            head_rows = tuple(itertools.islice(primes, self.num_ngram_heads))
            embeddings[layer_id - 1] = NGramEmbeddingSpec(
                max_ngram=self.ngram_size,
                head_dim=(self.ple_embed_dim or self.hidden_size) // self.num_ngram_heads,
                num_streams=self.hc_count,
                conv_kernel_size=self.ple_conv_kernel_size,
                norm_eps=self.rms_norm_eps,
                eos_token_id=eos_token_ids[0] or 0,
                multipliers=hash_multipliers(self.seed + 10007 * index, self.ngram_size, self.vocab_size),
                head_rows=head_rows,
                num_rows=sum(head_rows) + -sum(head_rows) % self.make_ngram_vocab_size_divisible_by,
                num_table_parts=self.split_ngram_parts,
                in_fp8=self.ple_embedding_dtype == "float8_e4m3fn",
            )
        return embeddings


class _FlashNextConfig(_MoEConfig):
    """Qwen3.8-Flash-Next came first. Its indexer has no default sizes."""

    draft_stream_norms: ClassVar[Literal["separate", "one"]] = "one"

    indexer_n_heads: Dimension = Field()
    indexer_head_dim: Dimension = Field()

    def delta_net(self) -> GatedDeltaNetSpec:
        """Its kernels were tuned with each quantized projection as a product of its own."""
        return replace(super().delta_net(), pairs_projections=False)


def qwen4(given: Mapping[str, Any]) -> ModelSpec:
    return _model(_DenseConfig.model_validate(text_config(given)))


def qwen4_moe(given: Mapping[str, Any]) -> ModelSpec:
    return _model(_MoEConfig.model_validate(text_config(given)))


def qwen4_exp(given: Mapping[str, Any]) -> ModelSpec:
    return _model(_FlashNextConfig.model_validate(text_config(given)))


def _model(config: _DenseConfig | _MoEConfig) -> ModelSpec:
    qsa = QSASpec(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        rope=config.rope(config.head_dim),
        norm_eps=config.rms_norm_eps,
        bias=config.attention_bias,
        indexer=IndexerSpec(
            num_heads=config.indexer_n_heads,
            head_dim=config.indexer_head_dim,
            topk=config.indexer_budget // config.indexer_compress_ratio,
            compress_ratio=config.indexer_compress_ratio,
        ),
    )
    delta_net = config.delta_net()
    ffn = config.feed_forward()
    residual = GatedHCSpec(
        norm_eps=config.rms_norm_eps, num_streams=config.hc_count, gate_lora_rank=config.hc_lowrank
    )
    ngram_embeddings = config.ngram_embeddings()
    layers = [
        LayerSpec(
            mixer=delta_net if config.is_linear(number) else qsa,
            ffn=ffn,
            residual=residual,
            ngram_embedding=ngram_embeddings.get(number),
        )
        for number in range(config.num_hidden_layers)
    ]
    mtp = MTPSpec(
        layer=LayerSpec(mixer=qsa, ffn=ffn, residual=residual),
        modules=replace(MTP_MODULES, projections=("mtp.fc_embedding", "mtp.fc_hidden")),
        join="sum",
        norm_eps=config.rms_norm_eps,
        zero_centered_norms=True,
        stream_norms=config.draft_stream_norms,
        masks_first_token=False,
    )
    return config.spec(
        layers, mtp=mtp if config.mtp_num_hidden_layers else None, checkpoint=config.checkpoint(ffn)
    )


FAMILIES = {
    "qwen4": qwen4,
    "qwen4_text": qwen4,
    "qwen4_moe": qwen4_moe,
    "qwen4_moe_text": qwen4_moe,
    "qwen4_exp": qwen4_exp,
    "qwen4_exp_text": qwen4_exp,
}
