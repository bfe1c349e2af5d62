# SPDX-License-Identifier: Apache-2.0
"""A model's chat template, rendered in the sandbox of `transformers`."""

import inspect
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from hostler_engine.server.errors import invalid
from hostler_engine.server.model_files import read_json
from hostler_engine.server.text.tokenizer import Tokenizer

_RESERVED = {"messages", *inspect.signature(render_jinja_template).parameters} - {"documents"}


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        file = folder / "chat_template.jinja"
        found = file.read_text("utf-8") if file.exists() else tokenizer.settings.get("chat_template")
        named = {entry["name"]: entry["template"] for entry in found} if isinstance(found, list) else {}
        self._plain: str = named.get("default", "") if named else found or _own_template(folder)
        self._with_tools: str = named.get("tool_use", self._plain)
        self._named_tokens = tokenizer.named_tokens

    def mentions(self, text: str) -> bool:
        return text in self._with_tools

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[Any] | None,
        variables: dict[str, Any],
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
    ) -> str:
        if not self._plain:
            raise invalid("messages", "This model has no chat template. Use /v1/completions.")
        if reserved := _RESERVED & variables.keys():
            raise invalid("chat_template_kwargs", f"chat_template_kwargs may not set {min(reserved)}.")
        variables = self._named_tokens | variables
        try:
            rendered = render_jinja_template(
                conversations=[messages],
                tools=tools,
                chat_template=self._with_tools if tools else self._plain,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **variables,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise invalid("messages", f"The model's chat template refused these messages: {error}") from None
        return rendered[0][0]


def _own_template(folder: Path) -> str:
    """DeepSeek V4 publishes its format as a Python program, which the engine never runs."""
    if read_json(folder / "config.json").get("model_type") != "deepseek_v4":
        return ""
    return Path(__file__).with_name("deepseek_v4.jinja").read_text("utf-8")
