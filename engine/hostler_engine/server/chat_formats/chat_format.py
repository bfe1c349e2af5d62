# SPDX-License-Identifier: Apache-2.0
"""A model's chat format: all that probes of its template find, and the way from turns to a prompt."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from hostler_api.server_settings import ServerSettings
from hostler_engine.server.chat_formats.conversation import (
    AcceptedShapes,
    Turn,
    merge_turns,
    paragraphs,
    split_opening,
)
from hostler_engine.server.chat_formats.harmony_parser import HarmonyParser
from hostler_engine.server.chat_formats.json_text import to_json
from hostler_engine.server.chat_formats.output_parser import OutputParser, Thinking
from hostler_engine.server.chat_formats.plain_tools import plain_tool, with_plain_calls, with_real_names
from hostler_engine.server.chat_formats.reasoning import (
    KNOWN_MARKERS,
    Efforts,
    Probe,
    find_reasoning_markers,
)
from hostler_engine.server.chat_formats.syntaxes.harmony import (
    ANALYSIS_END,
    ANALYSIS_START,
    FINAL_START,
    HARMONY,
)
from hostler_engine.server.chat_formats.syntaxes.registry import HERMES, MARKERS, PROBE_CALL, find_syntax
from hostler_engine.server.chat_formats.template import ChatTemplate
from hostler_engine.server.chat_formats.tool_results import bind_tool_results
from hostler_engine.server.chat_formats.tool_style import PROBED_TOOL, ToolStyle, call_probe
from hostler_engine.server.errors import ApiError
from hostler_engine.server.overrides import with_default_variables
from hostler_engine.server.tokenizer import ESCAPE, ESCAPE_LITERAL, Tokenizer

_HELLO = [{"role": "user", "content": "Hello"}]
_TAG = re.compile(r"<[^\s<>]{2,40}>|\[/?[A-Z_]{3,40}\]")
_MAX_TAGS = 256


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """What a request asks to have in its prompt. None of its text is escaped yet."""

    turns: list[Turn]
    tools: list[dict[str, Any]]
    documents: list[dict[str, Any]]
    answer_schema: dict[str, Any] | None
    reasoning_effort: str | None
    variables: dict[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    thinking: Thinking
    answer_start: str = ""
    """The markup that the model must write before its content, after any thinking."""


class ChatFormat:
    """Fits conversations to one template and renders them, and names the syntax of the model's answers."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, settings: ServerSettings) -> None:
        self._template = template
        # A template that never ends would use up its time in each probe.
        probe: Probe = template.probe if template.probe(_HELLO) is not None else lambda *_, **__: None
        with_tools = partial(probe, tools=[PROBED_TOOL])

        self._style = _probe_tool_style(probe, tokenizer, settings.tool_syntax)
        self.syntax = self._style.syntax
        self._is_harmony = self.syntax is HARMONY
        self.parser_class: type[OutputParser] = HarmonyParser if self._is_harmony else OutputParser
        markers = (ANALYSIS_START, ANALYSIS_END) if self._is_harmony else find_reasoning_markers(probe)
        self.thinks = markers is not None
        self.reasoning_markers = markers or KNOWN_MARKERS[0]
        self._efforts = Efforts(probe, settings.reasoning_effort)
        self._default_variables = settings.default_chat_template_kwargs
        document = {"title": "Title", "text": "probed document"}
        self._takes_documents = document["text"] in (probe(_HELLO, documents=[document]) or "")
        with_schema = {"role": "system", "content": "", "response_format": {"title": "probed schema"}}
        self._takes_answer_schema = "probed schema" in (probe([with_schema, *_HELLO]) or "")
        parts = [{"type": "text", "text": text} for text in ("probed", "parts")]
        has_paragraphs = "probed\n\nparts" in (probe([{"role": "user", "content": parts}]) or "")
        self.part_separator = "\n\n" if has_paragraphs else "\n"
        """What stands between two parts of a message's content."""

        self._shapes_with_tools = _probe_shapes(with_tools if self._style.lists_tools else probe, self._style)
        # Earlier calls may come without tools, for which a model may have another template.
        self._style_without_tools = self._style
        self._shapes_without_tools = self._shapes_with_tools
        if self._style.lists_tools:
            self._style_without_tools = ToolStyle.probe(probe, self.syntax, lists_tools=True)
            self._shapes_without_tools = _probe_shapes(probe, self._style_without_tools)

        # Harmony's tokens have names that other vocabularies use for other things.
        others = MARKERS.difference(HARMONY.markers)
        answer_markup = [*self.reasoning_markers, *self.syntax.markers, *others]
        self.non_markup_token_ids = frozenset(
            token
            for token, text in tokenizer.special_tokens.items()
            if not any(text in marker for marker in answer_markup)
        )
        """The ids of the special tokens that the output parser need not see."""

        sample = self._style.adapt([*call_probe(), {"role": "assistant", "content": "Hi"}, *_HELLO])
        shown = [with_tools(sample) or "", probe([{"role": "system", "content": "Hi"}, *_HELLO]) or ""]
        # A syntax of bare JSON has markers that are no markup.
        tags = [
            marker for marker in (*self.syntax.markers, *(markers or ())) if marker.startswith(("<", "["))
        ]
        tags += _TAG.findall(" ".join(shown))
        self._escaper = tokenizer.escaper(list(dict.fromkeys(tags))[:_MAX_TAGS])

    def describe(self) -> str:
        taught = "" if self._style.lists_tools else ", taught in the system prompt"
        return f"Tool syntax: {self.syntax.name}{taught}. Thinking: {'yes' if self.thinks else 'no'}"

    def render(self, conversation: Conversation) -> ChatPrompt:
        """Returns the prompt, or raises 400 if the template refuses even the fitted conversation."""
        continues = conversation.continue_final_message
        tools = self._escaper.escape(conversation.tools)
        style = self._style if tools else self._style_without_tools
        shapes = self._shapes_with_tools if tools else self._shapes_without_tools
        effort = self._escaper.escape(conversation.reasoning_effort)
        given = with_default_variables(conversation.variables, effort, self._default_variables)
        variables = self._efforts.variables(effort, given)

        turns = bind_tool_results(self._escape_turns(conversation.turns, continues=continues))
        if documents := self._escaper.escape(conversation.documents):
            if self._takes_documents and all(isinstance(each.get("text"), str) for each in documents):
                variables["documents"] = documents
            else:
                turns = _with_documents_as_text(turns, documents)
        if conversation.answer_schema and self._takes_answer_schema:
            # The first of the opening system turns lends its fields to the one that they become.
            schema = self._escaper.escape(conversation.answer_schema)
            turns = [{"role": "system", "content": "", "response_format": schema}, *turns]
        if tools and not style.lists_tools:
            turns = style.with_tools_prompt(turns, tools)
            tools = []
        turns = shapes.fit(style.adapt(turns), continues=continues)

        def render(turns: list[Turn], *, opens_answer: bool, continues: bool) -> str:
            flags = {"add_generation_prompt": opens_answer, "continue_final_message": continues}
            return style.render(turns, lambda each: self._render_template(each, tools, variables, flags))

        start = self.reasoning_markers[0]
        begun = turns[-1]["content"] if continues else None
        if begun and begun.lstrip().startswith(start) and self.thinks and len(turns) > 1:
            # Templates rewrite or drop an answer's reasoning, so this follows the opening of a new answer.
            text = render(turns[:-1], opens_answer=True, continues=False)
            if text.rstrip().endswith(start):
                text = text.rstrip().removesuffix(start)
            text += begun
        else:
            text = render(turns, opens_answer=conversation.add_generation_prompt, continues=continues)
        thinking = self._thinking_after(text, begun)
        has_header = self._is_harmony and (thinking == "open" or text.endswith(ANALYSIS_END))
        return ChatPrompt(text, thinking, FINAL_START if has_header else "")

    def _render_template(
        self, turns: list[Turn], tools: list[Any], variables: dict[str, Any], flags: dict[str, bool]
    ) -> str:
        """Gives the template the tools as they are, and if it refuses them, in their plainest spelling."""
        try:
            return self._template.render(turns, tools or None, variables, **flags)
        except ApiError as error:
            plain_turns, plain_tools = list(map(with_plain_calls, turns)), list(map(plain_tool, tools))
            if error.status != 400 or (plain_turns, plain_tools) == (turns, tools):
                raise
        return with_real_names(self._template.render(plain_turns, plain_tools or None, variables, **flags))

    def _escape_turns(self, turns: list[Turn], *, continues: bool) -> list[Turn]:
        """Leaves markup only to the opening system turns, and to reasoning that opens an assistant's turn.

        A file or a web page must not be able to end a turn, even once the model or an agent has quoted it.
        """
        opening, rest = split_opening(turns)
        literal = ESCAPE_LITERAL[0] + ESCAPE + ESCAPE_LITERAL[1:]
        escaped = [
            self._escaper.escape(turn | {"content": ""})
            | {"content": turn["content"].replace(ESCAPE_LITERAL, literal)}
            for turn in opening
        ]
        for turn in rest:
            if turn["role"] == "assistant":
                content = self._escape_answer(turn["content"], is_continued=continues and turn is rest[-1])
                escaped.append(self._escaper.escape(turn | {"content": ""}) | {"content": content})
            else:
                escaped.append(self._escaper.escape(turn))
        return escaped

    def _escape_answer(self, text: str, *, is_continued: bool) -> str:
        if is_continued:  # The client may have begun a call for the model to finish.
            escape = partial(self._escaper.escape, allowed=_Within(self.syntax.markers))
        else:
            escape = partial(self._escaper.escape)
        start, end = self.reasoning_markers
        if not text.lstrip().startswith(start):
            return str(escape(text))
        space, _, rest = text.partition(start)
        reasoning, closed, answer = rest.partition(end)
        return f"{space}{start}{escape(reasoning)}{closed}{escape(answer)}"

    def _thinking_after(self, prompt: str, continued_text: str | None) -> Thinking:
        """Returns whether the output starts inside a reasoning section, may open one, or has none."""
        start, end = self.reasoning_markers
        tail = prompt[-100:].rstrip()
        # In Harmony, all messages end as thinking does.
        if not self.thinks or tail.endswith(start + end if self._is_harmony else end):
            return "off"
        if continued_text is not None:
            return "open" if continued_text.rfind(start) > continued_text.rfind(end) else "off"
        return "open" if tail.endswith(start) else "optional"


@dataclass(frozen=True)
class _Within:
    """Holds every text that is part of one of the markers."""

    markers: tuple[str, ...]

    def __contains__(self, text: object) -> bool:
        return any(str(text) in marker for marker in self.markers)


def _probe_tool_style(probe: Probe, tokenizer: Tokenizer, setting: str) -> ToolStyle:
    with_tools = partial(probe, tools=[PROBED_TOOL])
    # DeepSeek's templates before V4 show a call only with its arguments as a string, or with no content.
    as_string = partial(call_probe, arguments=to_json(PROBE_CALL.arguments))
    chats = [call_probe(), as_string(), as_string(content=None), _HELLO]
    syntax = find_syntax("\n".join(with_tools(chat) or "" for chat in chats), setting)
    if syntax is None:
        return ToolStyle()
    lists_tools = with_tools(_HELLO) not in (None, probe(_HELLO))
    if lists_tools:
        return ToolStyle.probe(with_tools, syntax, lists_tools=True)
    # A distilled model has its teacher's template, but neither its tokens for calls nor their training.
    if setting == "Auto" and tokenizer.token_to_id(syntax.start) is None:
        return ToolStyle()
    return ToolStyle() if syntax is HERMES else ToolStyle.probe(probe, syntax, lists_tools=False)


def _probe_shapes(probe: Probe, style: ToolStyle) -> AcceptedShapes:
    return AcceptedShapes.probe(
        lambda turns: probe(style.adapt(turns)),
        lambda turns: probe(style.adapt(turns), enable_thinking=True),
        takes_results=style.renders_results,
    )


def _with_documents_as_text(turns: list[Turn], documents: list[dict[str, Any]]) -> list[Turn]:
    """Opens the first user's turn with the documents."""
    texts = []
    for number, document in enumerate(documents, start=1):
        fields = (
            f"{key}: {text if isinstance(text, str) else to_json(text)}" for key, text in document.items()
        )
        texts.append("\n".join([f"Document {number}", *fields]))
    first = {"role": "user", "content": paragraphs(texts)}
    opening, rest = split_opening(turns)
    if rest and rest[0]["role"] == "user":
        return [*opening, merge_turns([first, rest[0]]), *rest[1:]]
    return [*opening, first, *rest]
