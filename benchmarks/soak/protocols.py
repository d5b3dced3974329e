"""How to ask in each protocol, and how to read its reply, whole or streamed."""

from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]


class WrongReply(Exception):
    pass


@dataclass
class Answer:
    """A reply, in a form that is the same whether or not it was streamed."""

    texts: dict[int, str] = field(default_factory=dict)
    logprobs: dict[int, list[float]] = field(default_factory=dict)
    endings: dict[int, str | None] = field(default_factory=dict)
    reuse: Json = field(default_factory=dict, compare=False)
    response_id: str = field(default="", compare=False)

    def extend(self, text: str, logprobs: list[float], index: int = 0) -> None:
        self.texts[index] = self.texts.get(index, "") + text
        self.logprobs.setdefault(index, []).extend(logprobs)


class Protocol:
    """Each asks for logprobs if it has them: random weights can pick the same text from a wrong
    page, but would not give it the same scores.
    """

    name: str
    route: str
    last_line: bytes | None = None
    """Without one, a stream that was cut has no ending, and so differs from its reference."""

    def body(self, text: str, max_tokens: int, settings: Json) -> Json:
        raise NotImplementedError

    def request(self, text: str, max_tokens: int, settings: Json, stream: bool) -> tuple[str, Json]:
        return self.route, self.body(text, max_tokens, settings) | {"stream": stream}

    def read_whole(self, reply: Json, answer: Answer) -> None:
        raise NotImplementedError

    def read_event(self, event: Json, answer: Answer) -> None:
        raise NotImplementedError


class Completions(Protocol):
    name, route, last_line = "completions", "/v1/completions", b"data: [DONE]\n"

    def body(self, text: str, max_tokens: int, settings: Json) -> Json:
        return settings | {"prompt": text, "max_tokens": max_tokens, "logprobs": 0}

    def request(self, text: str, max_tokens: int, settings: Json, stream: bool) -> tuple[str, Json]:
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        return super().request(text, max_tokens, settings | usage, stream)

    def read_whole(self, reply: Json, answer: Answer) -> None:
        self.read_event(reply, answer)

    def read_event(self, event: Json, answer: Answer) -> None:
        if usage := event.get("usage"):
            answer.reuse = usage["prompt_tokens_details"]
        for choice in event["choices"]:
            answer.extend(*self._content(choice), choice["index"])
            answer.endings[choice["index"]] = choice["finish_reason"]

    def _content(self, choice: Json) -> tuple[str, list[float]]:
        return choice["text"], choice["logprobs"]["token_logprobs"]


class Chat(Completions):
    name, route = "chat", "/v1/chat/completions"

    def body(self, text: str, max_tokens: int, settings: Json) -> Json:
        return settings | {"messages": _asking(text), "max_tokens": max_tokens, "logprobs": True}

    def _content(self, choice: Json) -> tuple[str, list[float]]:
        message = choice.get("message") or choice["delta"]
        return message["content"], _logprobs(choice["logprobs"]["content"])


class Responses(Protocol):
    name, route = "Responses", "/v1/responses"

    def body(self, text: str, max_tokens: int, settings: Json) -> Json:
        scored = {"include": ["message.output_text.logprobs"]}
        return settings | scored | {"input": text, "max_output_tokens": max_tokens}

    def read_whole(self, reply: Json, answer: Answer) -> None:
        for part in (part for item in reply["output"] for part in item["content"]):
            answer.extend(part["text"], _logprobs(part["logprobs"]))
        self._end(reply, answer)

    def read_event(self, event: Json, answer: Answer) -> None:
        if event["type"] == "response.output_text.delta":
            answer.extend(event["delta"], _logprobs(event["logprobs"]))
        elif event["type"] in ("response.completed", "response.incomplete", "response.failed"):
            self._end(event["response"], answer)

    def _end(self, response: Json, answer: Answer) -> None:
        if response["error"] or not response["store"]:
            raise WrongReply(f"a response failed, or was not stored: {response['error']}")
        answer.endings[0], answer.response_id = response["status"], response["id"]
        answer.reuse = response["usage"]["input_tokens_details"]


class Messages(Protocol):
    name, route = "Messages", "/v1/messages"

    def body(self, text: str, max_tokens: int, settings: Json) -> Json:
        return settings | {"messages": _asking(text), "max_tokens": max_tokens}

    def read_whole(self, reply: Json, answer: Answer) -> None:
        for block in reply["content"]:
            answer.extend(block["text"], [])
        answer.endings[0], answer.reuse = reply["stop_reason"], reply["usage"]

    def read_event(self, event: Json, answer: Answer) -> None:
        if event["type"] == "content_block_delta":
            answer.extend(event["delta"]["text"], [])
        elif event["type"] == "message_delta":
            answer.endings[0], answer.reuse = event["delta"]["stop_reason"], event["usage"]


class Tgi(Protocol):
    name, route = "TGI", "/generate"

    def request(self, text: str, max_tokens: int, settings: Json, stream: bool) -> tuple[str, Json]:
        parameters = settings | {"max_new_tokens": max_tokens, "details": True, "do_sample": True}
        return self.route + "_stream" * stream, {"inputs": text, "parameters": parameters}

    def read_whole(self, reply: Json, answer: Answer) -> None:
        answer.extend(reply["generated_text"], _logprobs(reply["details"]["tokens"]))
        answer.endings[0] = reply["details"]["finish_reason"]

    def read_event(self, event: Json, answer: Answer) -> None:
        answer.extend(event["generated_text"] or "", [event["token"]["logprob"]])
        if event["details"]:
            answer.endings[0] = event["details"]["finish_reason"]


PROTOCOLS = COMPLETIONS, CHAT, RESPONSES, MESSAGES, TGI = (
    Completions(),
    Chat(),
    Responses(),
    Messages(),
    Tgi(),
)


def _asking(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def _logprobs(tokens: list[Json]) -> list[float]:
    return [token["logprob"] for token in tokens]
