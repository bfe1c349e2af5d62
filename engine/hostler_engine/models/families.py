# SPDX-License-Identifier: Apache-2.0
"""The model that each kind of description builds."""

from hostler_api.models import Decoder
from hostler_api.models.deepseek_v4 import CompressedDecoder
from hostler_api.models.qwen4 import HybridDecoder
from hostler_engine.models.decoder import DecoderModel
from hostler_engine.models.deepseek_v4 import CompressedModel
from hostler_engine.models.model import Model
from hostler_engine.models.qwen4 import HybridModel
from hostler_engine.models.workshop import Workshop


def build_model(shop: Workshop, description: Decoder, layers: range) -> Model:
    if isinstance(description, HybridDecoder):
        return HybridModel(shop, description, layers)
    if isinstance(description, CompressedDecoder):
        return CompressedModel(shop, description, layers)
    return DecoderModel(shop, description, layers)
