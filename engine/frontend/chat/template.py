"""From a chat to a prompt, a constraint on the reply, and the parser that reads it."""

import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from engine.errors import EngineError, InvalidRequest
from engine.frontend.chat.capabilities import Render, has_unknown_syntax, reasoning_switches
from engine.frontend.chat.control_tokens import ControlTokens
from engine.frontend.chat.images import NO_IMAGES, MediaPart, as_parts, image_indices
from engine.frontend.chat.json_values import check_json, invalid
from engine.frontend.chat.messages import Message, make_message, read_messages
from engine.frontend.chat.parser import HarmonyParser, ReplyParser, ToolCallParser
from engine.frontend.chat.renderer import ConversationRenderer, RenderFailure
from engine.frontend.chat.reply_format import (
    CHANNELS,
    ReasoningTags,
    ReplyFormat,
    reasoning_tags_of,
)
from engine.frontend.chat.reply_grammar import reply_grammar
from engine.frontend.chat.template_source import template_sources
from engine.frontend.chat.token_cache import CacheScope, TokenCache
from engine.frontend.chat.token_edits import TokenEditor
from engine.frontend.chat.tool_formats.base import ToolFormat
from engine.frontend.chat.tool_formats.registry import GENERIC, tool_format
from engine.frontend.chat.tools import Tool, ToolSet, tool_set
from engine.protocol.chat import Chat
from engine.protocol.core_request import Media
from engine.protocol.grammar import StructuredOutputs
from engine.validation import checked

if TYPE_CHECKING:  # Pillow and the image processors are imported only for a vision model
    from engine.frontend.images.reader import MediaReader

log = logging.getLogger("kvtier")

_TEXT = "text~"
_PARTS = as_parts(_TEXT)
_UNSALTED = CacheScope()


@dataclass(frozen=True)
class RenderedChat:
    tokens: list[int]
    text: str
    structured: StructuredOutputs | None
    reply_format: ReplyFormat
    media: list[Media] = field(default_factory=list)
    render_reply: Callable[[Message], tuple[list[int], list[int]]] | None = None
    """Gives the tokens of a short prompt, without and with this reply as its history."""

    @property
    def markers(self) -> tuple[str, ...]:
        """The special tokens that the grammar must allow, and that the parser must be shown."""
        return self.reply_format.markers

    def parser(self) -> ReplyParser:
        """Make a parser for one choice's reply."""
        reply = self.reply_format
        if reply.has_channels:
            return HarmonyParser(reply)
        has_syntax = reply.tools.schemas or reply.reasoning_tags
        return ToolCallParser(reply) if has_syntax else ReplyParser()


class ChatTemplate:
    """Renders chats, from any thread. `images` is a reader, or the error that images get."""

    def __init__(
        self,
        tokenizer: Any,
        template: str | None,
        parser: str | None,
        images: "MediaReader | str" = NO_IMAGES,
        reasoning_parser: str | None = None,
    ) -> None:
        self._tokenizer, self._images = tokenizer, images
        self._plain, self._for_tools = template_sources(tokenizer, template)
        # A template that is meant for tools may loop over them, and fail on None.
        self._no_tools: dict[str, list[Tool] | None] = {
            source: None if self._shows(source, _TEXT) or self._shows(source, _PARTS) else []
            for source in (self._plain, self._for_tools)
        }
        self._only_parts = not self._shows(self._plain, _TEXT) and self._shows(self._plain, _PARTS)
        if template is not None:
            self._check_override()
        self._format = self._choose_format(parser)
        self._reasoning_tags = reasoning_tags_of(self._plain, self._format, reasoning_parser)
        renders = {source: self._probe_render(source) for source in (self._plain, self._for_tools)}
        self._renderers = {
            source: ConversationRenderer(one, self._format) for source, one in renders.items()
        }
        self._switches = {source: reasoning_switches(one) for source, one in renders.items()}
        self._controls = ControlTokens(tokenizer.backend_tokenizer, self._plain + self._for_tools)
        self.token_cache = TokenCache(self._controls)
        self._editor = TokenEditor(tokenizer.backend_tokenizer)
        syntax = self._format.write([{"name": "", "arguments": {"key": ""}}] * 2)
        syntax += " ".join(self._format.triggers)
        self._call_markers = [token for token in self._controls.added if token in syntax]
        tags = " ".join(self._reasoning_tags or ())
        self._reasoning_markers = [token for token in self._controls.added if token in tags]
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._not_variables = {*arguments, "self", "messages", "conversations"}

    def render(
        self,
        chat: Chat,
        structured: StructuredOutputs | None = None,
        scope: CacheScope = _UNSALTED,
    ) -> RenderedChat:
        chat = self._checked(chat)
        images: list[MediaPart] = []
        reader = None if isinstance(self._images, str) else self._images
        messages = read_messages(chat.messages, images if reader else str(self._images))
        tools = tool_set(chat)
        if chat.continue_final_message and "tool_calls" in messages[-1]:
            raise invalid("continue_final_message", "a message with tool calls cannot be continued")
        if chat.tool_prompt and tools.shown:
            _add_tool_prompt(messages, chat.tool_prompt)
        prompt, order = self._write_prompt(chat, messages, tools)

        begun = messages[-1]["content"] if chat.continue_final_message else ""
        reasoning_tags, in_reasoning = _reasoning_after(self._reasoning_tags, prompt, begun)
        markers = list(self._call_markers) if tools.schemas else []
        markers += (
            self._reasoning_markers if reasoning_tags or self._reasoning_tags is CHANNELS else []
        )
        reply_format = ReplyFormat(
            tool_format=self._format,
            tools=tools,
            reasoning_tags=reasoning_tags,
            in_reasoning=in_reasoning,
            prose=structured is None,
            markers=tuple(dict.fromkeys(markers)),
        )
        structured = reply_grammar(reply_format, structured, forbid_calls=bool(chat.tools))
        if reader and images:
            loaded = reader.read([images[index] for index in order])
            prompt = reader.expand(prompt, loaded)
        tokens = self.token_cache.encode(prompt, scope)
        calls = (call for message in messages for call in message.get("tool_calls", ()))
        self._editor.apply(tokens, (call["id"] for call in calls))
        media = reader.place(tokens, loaded) if reader and images else []
        text = self._controls.reveal(prompt)
        render_reply = partial(self._render_reply, chat.chat_template_kwargs)
        may_call = tools.schemas and not chat.continue_final_message
        return RenderedChat(
            tokens, text, structured, reply_format, media, render_reply if may_call else None
        )

    def _render_reply(
        self, variables: dict[str, Any], reply: Message
    ) -> tuple[list[int], list[int]]:
        question, calls = make_message("user", _TEXT), reply["tool_calls"]
        results = [make_message("tool", _TEXT) | {"tool_call_id": call["id"]} for call in calls]
        tools = [{"function": {"name": calls[0]["function"]["name"]}}]

        def tokens(*messages: Message) -> list[int]:
            chat = Chat(messages=list(messages), tools=tools, chat_template_kwargs=variables)
            return self.render(chat, scope=CacheScope(store=False)).tokens

        return tokens(question), tokens(question, reply, *results)

    def _choose_format(self, parser: str | None) -> ToolFormat:
        source = self._for_tools
        format = tool_format(source, parser)
        if not has_unknown_syntax(self._probe_render(source), source, format):
            return format
        if parser is None or format is GENERIC:
            log.warning(
                "the chat template writes tool calls in a syntax that kvtier cannot parse, so "
                "tools get the generic format and its prompt, which the model was not trained on"
            )
            return GENERIC
        log.warning("the chat template writes tool calls in a syntax that %s cannot parse", parser)
        return format

    def _checked(self, chat: Chat) -> Chat:
        for name, value in msgspec.structs.asdict(chat).items():
            check_json(value, name)
        chat = checked(chat, Chat)
        for name in sorted(chat.chat_template_kwargs.keys() & self._not_variables):
            raise invalid(f"chat_template_kwargs.{name}", "this is not a template's own variable")
        if chat.continue_final_message and chat.add_generation_prompt:
            raise invalid("continue_final_message", "cannot be set with add_generation_prompt")
        return chat

    def _write_prompt(
        self, chat: Chat, messages: list[Message], tools: ToolSet
    ) -> tuple[str, list[int]]:
        """Return the prompt, with typed control tokens still aliased, and its images' order."""
        source = self._for_tools if tools.shown else self._plain
        if not source:
            advice = "send a plain prompt, or start with --chat-template"
            raise InvalidRequest(f"this model has no chat template: {advice}", "messages")
        hide = self._controls.hide
        opens_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        render = partial(
            self._apply,
            source,
            add_generation_prompt=opens_turn,
            continue_final_message=chat.continue_final_message,
            **hide(self._variables(source, chat.chat_template_kwargs)),
        )
        hidden = [self._hidden(message) for message in messages]
        written = self._renderers[source].write(hidden, hide(tools.shown), render)
        if isinstance(written, RenderFailure):
            raise self._refusal(written)
        prompt, messages = written
        return prompt, [index for one in messages for index in image_indices(one["content"])]

    def _variables(self, source: str, given: dict[str, Any]) -> dict[str, Any]:
        """Add the template's own thinking switches for `reasoning_effort`. The caller's win."""
        if not (effort := given.get("reasoning_effort")):
            return given
        return self._switches[source][bool(given.get("enable_thinking", effort != "none"))] | given

    def _refusal(self, fault: RenderFailure) -> InvalidRequest:
        if fault.error is None:
            return invalid(fault.param, "the chat template leaves this out of the prompt")
        cause = _first_line(self._controls.reveal(str(fault.error)))
        return invalid(fault.param, f"the chat template refused them: {cause}")

    def _probe_render(self, source: str) -> Render:
        return partial(self._apply, source, add_generation_prompt=True)

    def _hidden(self, message: Message) -> Message:
        hidden = self._controls.hide(message)
        if self._reasoning_tags and message["role"] == "assistant":
            # Templates look for these to trim old reasoning, and a continued reply may open one.
            content = self._controls.allow(hidden["content"], self._reasoning_tags)
            return hidden | {"content": content}
        return hidden

    def _apply(
        self, source: str, messages: list[Message], tools: list[Tool], /, **options: Any
    ) -> str:
        messages = [
            message | {"content": as_parts(message["content"])}
            if self._only_parts or image_indices(message["content"])
            else message
            for message in messages
        ]
        shown = tools or self._no_tools[source]
        render = self._tokenizer.apply_chat_template
        return render(messages, tools=shown, chat_template=source, tokenize=False, **options)

    def _shows(self, source: str, content: object) -> bool:
        """Whether a user message with this content reaches the prompt. Some need it as parts."""
        messages = [{"role": "user", "content": content}]
        with suppress(Exception):  # a template is a program, and may raise anything
            render = self._tokenizer.apply_chat_template
            return _TEXT in render(messages, chat_template=source, tokenize=False)
        return False

    def _check_override(self) -> None:
        greeting = [{"role": "user", "content": "Hello"}]
        try:
            prompt = self._plain and self._apply(self._plain, greeting, [])
        except Exception as error:
            raise EngineError(f"chat_template does not work: {_first_line(str(error))}") from None
        if "hello" not in prompt.lower():
            raise EngineError("chat_template does not work: it leaves out the user's message")


def _add_tool_prompt(messages: list[Message], text: str) -> None:
    users = [message for message in messages if message["role"] == "user"]
    if not users:
        raise invalid("tool_prompt", "there is no user message to add it to")
    users[-1]["content"] += f"\n\n{text}"


def _reasoning_after(
    tags: ReasoningTags | None, prompt: str, begun: str
) -> tuple[ReasoningTags | None, bool]:
    """The reasoning tags, if the reply may reason, and whether the prompt has opened them."""
    if not tags:
        return None, False
    if begun.strip():
        inside = begun.rfind(tags.start) > begun.rfind(tags.end)
        return (tags, True) if inside else (None, False)
    ending = prompt.rstrip()
    if ending.endswith(tags.end):  # how templates turn reasoning off
        return None, False
    return tags, ending.endswith(tags.start)


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:200]
