# SPDX-License-Identifier: Apache-2.0
"""The chat template of DeepSeek V3.2, which like V4 publishes a Python encoder in place of one."""

import logging
from pathlib import Path
from typing import Any

from hostler_api.checkpoints.headers import DEEPSEEK_V32_ENCODER
from hostler_engine.model_files import read_text
from hostler_engine.server.chat_formats.deepseek_v4 import ENCODER_ERRORS, encoder_constants, with_tokens
from hostler_engine.server.chat_formats.syntaxes.base import Call
from hostler_engine.server.chat_formats.syntaxes.registry import DEEPSEEK_V32

logger = logging.getLogger(__name__)


def template_source() -> str:
    return Path(__file__).with_suffix(".jinja").read_text("utf-8")


def template_variables(model_dir: Path) -> dict[str, Any]:
    """Returns the texts before and after the tools' schemas, and those around the answer's."""
    source = read_text(model_dir / DEEPSEEK_V32_ENCODER) or ""
    try:
        constants = encoder_constants(source)
        before, after = with_tokens(constants["TOOLS_SYSTEM_TEMPLATE"], constants).split("{tool_schemas}")
        before_schema, after_schema = str(constants["response_format_template"]).split("{schema}")
    except ENCODER_ERRORS:
        logger.warning(
            "The model has no usable %s, so tools are described in other words", DEEPSEEK_V32_ENCODER
        )
        example = DEEPSEEK_V32.write([Call("the function's name", {"a parameter": "its value"})])
        how_to_call = f"\n\nTo call one, write its name and its arguments like this:\n{example}\n"
        return {"tools_prompt": ("You can call these functions:\n", how_to_call), "schema_prompt": None}
    return {"tools_prompt": (before, after), "schema_prompt": (before_schema, after_schema)}
