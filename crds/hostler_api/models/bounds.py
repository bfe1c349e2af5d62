# SPDX-License-Identifier: Apache-2.0
"""Bounds on `config.json`, far beyond any published model. Whoever uploads one chooses its numbers."""

from typing import Annotated

from pydantic import Field

MOST_LAYERS = 1024
MOST_HEAD_DIM = 4096
MOST_EXPERT_SLICES = 2**19  # over all layers
MOST_NGRAM_HEADS = 256  # each takes a search for a prime

Dimension = Annotated[int, Field(ge=1, le=2**24)]
Positions = Annotated[int, Field(ge=1, le=2**48)]
