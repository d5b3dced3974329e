"""Turning the core's outputs for one choice into the deltas that a caller gets."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import msgspec

from engine.frontend.chat.call_ids import CallIdWriter
from engine.frontend.chat.parser import ReplyParser
from engine.frontend.detokenizer import Detokenizer
from engine.frontend.message_spans import message_at
from engine.frontend.processed_request import ProcessedRequest
from engine.frontend.stop_strings import StopFilter
from engine.frontend.tokenizer import Tokenizer
from engine.protocol.chat import ParsedReply
from engine.protocol.core_output import CacheHit, ExtraOutput, Output
from engine.protocol.results import DecodedWindow, Delta, FinishReason, Logprob, Pooled, Usage

_NOTHING = ExtraOutput()


class OutputProcessor:
    """Detokenizes, applies stop strings, and splits a chat's reasoning and tool calls off."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        request: ProcessedRequest,
        index: int,
        messages: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self._request, self._messages = request, messages
        self._params = params = request.params
        self.version = ""
        self._index = index
        hidden = tokenizer.special_tokens if params.skip_special_tokens else frozenset()
        if request.chat and request.chat.markers:
            hidden -= set(tokenizer.hf_tokenizer.convert_tokens_to_ids(list(request.chat.markers)))
        self._tokenizer, self._hidden = tokenizer, hidden
        self._detokenizer = Detokenizer(tokenizer, request.prompt, hidden)
        self._stops = StopFilter(params.stop, params.include_stop_str_in_output)
        self._parser = request.chat.parser() if request.chat else ReplyParser()
        self._call_ids = None
        if request.chat and request.chat.render_reply:
            self._call_ids = CallIdWriter(request.chat, tokenizer, whole=not request.streamed)
        healed = request.healed or []
        self._repeated = Detokenizer(tokenizer, request.prompt).push(*healed) if healed else ""
        self._prompt_tokens = request.virtual_tokens + len(request.prompt) + len(healed)
        self._count = 0
        self._cache_hit = CacheHit({}, None)

    def advance(self, output: Output) -> Delta:
        self._cache_hit = output.cache_hit or self._cache_hit
        # The core always samples, so a request for no tokens drops one here.
        offered = output.tokens if self._params.max_tokens != 0 else []
        end = offered[-1] if offered and output.finish_reason == "stop" else None
        text, taken = "", list[Logprob]()
        for token in offered:
            taken.append(token)
            self._count += 1
            text += "" if token is end else self._push(token.token_id)
            if self._stops.stopped_at:
                break
        if output.finish_reason and not self._stops.stopped_at:
            text += self._filter(self._detokenizer.flush()) + self._stops.flush()
        finish = "stop" if self._stops.stopped_at else output.finish_reason
        if finish and self._params.max_tokens == 0:
            finish = "length"
        parsed, finish = self._parse(text, finish)
        token_ids = [token.token_id for token in taken]
        if self._call_ids:
            calls = self._call_ids.advance(token_ids, parsed, bool(finish))
            parsed = ParsedReply(parsed.content, parsed.reasoning, calls)
        extra = output.extra or _NOTHING
        delta = Delta(
            index=self._index,
            text=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=parsed.tool_calls,
            token_ids=token_ids,
            logprobs=[] if self._params.logprobs is None else taken,
            prompt_logprobs=output.prompt_logprobs,
            finish_reason=finish,
            stop_reason=self._stops.stopped_at or (end.token_id if end else None),
            usage=self._usage() if finish or self._request.running_usage else None,
            weights_version=self.version,
            routed_experts=extra.routed_experts,
        )
        if extra.pooled:
            return Pooled(pooled=extra.pooled, **msgspec.structs.asdict(delta))
        if extra.speech:
            return DecodedWindow(findings=extra.speech, **msgspec.structs.asdict(delta))
        return delta

    def _push(self, token: int) -> str:
        if token in self._hidden and self._count > self._params.min_tokens:
            return self._stops.push(self._stops.placeholder(self._tokenizer.token_text(token)))
        return self._filter(self._detokenizer.push(token))

    def _filter(self, text: str) -> str:
        if text and self._repeated:
            text, self._repeated = text.removeprefix(self._repeated), ""
        return text if self._count <= self._params.min_tokens else self._stops.push(text)

    def _parse(
        self, text: str, finish: FinishReason | None
    ) -> tuple[ParsedReply, FinishReason | None]:
        parsed = self._parser.push(text)
        if not finish:
            return parsed, None
        rest = self._parser.finish()
        if self._parser.cut_off:
            finish = "length"
        elif self._parser.called and finish == "stop":
            finish = "tool_calls"
        content, reasoning = parsed.content + rest.content, parsed.reasoning + rest.reasoning
        return ParsedReply(content, reasoning, parsed.tool_calls + rest.tool_calls), finish

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._prompt_tokens,
            completion_tokens=self._count,
            cached_tokens_by_tier=self._cache_hit.tokens_by_tier,
            cache_miss_reason=self._cache_hit.miss,
            cache_miss_token=self._cache_hit.miss_token,
            cache_miss_message=self._miss_message,
        )

    @cached_property
    def _miss_message(self) -> int | None:
        request, token = self._request, self._cache_hit.miss_token
        if token is None or token < request.virtual_tokens or not (request.chat and self._messages):
            return None
        cut = bool(self._params.truncate_prompt_tokens) and self._params.truncate_from != "center"
        position = token - request.virtual_tokens
        tokens, text = request.prompt, request.chat.text
        return message_at(self._tokenizer, tokens, position, text, self._messages, cut)
