# SPDX-License-Identifier: Apache-2.0
"""The model that each kind of description builds."""

from hostler_api.models import Decoder
from hostler_engine.models.decoder import DecoderModel
from hostler_engine.models.model import Model
from hostler_engine.models.workshop import Workshop


def build_model(shop: Workshop, description: Decoder, layers: range) -> Model:
    return DecoderModel(shop, description, layers)
