# SPDX-License-Identifier: Apache-2.0
"""From `config.json` to a model's shapes, tensors and cache, with no torch."""

from hostler_api.models.decoder import Decoder
from hostler_api.models.families import describe

__all__ = ["Decoder", "describe"]
