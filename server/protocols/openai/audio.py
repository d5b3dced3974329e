"""OpenAI's routes for transcribing and translating speech."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from aiohttp import web

from engine.errors import InvalidRequest
from engine.frontend.audio.transcriber import language_names
from engine.frontend.frontend import Frontend
from engine.protocol.speech import Segment, Transcription, TranscriptionParams
from server.http.bodies import convert_body
from server.http.forms import Form, read_form, text_of
from server.http.responses import json_response
from server.protocols.model_names import adapter_for

TASKS: dict[str, Literal["transcribe", "translate"]] = {
    "/v1/audio/transcriptions": "transcribe",
    "/v1/audio/translations": "translate",
}
_UNSUPPORTED = "include", "keywords", "languages", "known_speaker_names", "known_speaker_references"


class AudioRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    file: bytes
    model: str | None = None
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = 0.0
    seed: int | None = None
    timestamp_granularities: list[Literal["segment", "word"]] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False

    def params(self, task: Literal["transcribe", "translate"]) -> TranscriptionParams:
        timestamps: Literal["segment", "word"] | None = None
        if self.response_format not in ("json", "text"):
            timestamps = "word" if "word" in self.timestamp_granularities else "segment"
        return TranscriptionParams(
            task=task,
            language=self.language,
            prompt=self.prompt,
            temperature=self.temperature,
            seed=self.seed,
            timestamps=timestamps,
        )


class AudioRoutes:
    def __init__(self, frontend: Frontend, model: str) -> None:
        self._frontend, self._model = frontend, model

    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, self.transcribe) for path in TASKS]

    async def transcribe(self, request: web.Request) -> web.Response:
        body = _parse(await read_form(request))
        adapter_for(self._frontend, body.model, self._model)
        params = body.params(TASKS[request.path])
        result = await self._frontend.transcriber.transcribe(body.file, params)
        usage = {"type": "duration", "seconds": math.ceil(result.duration)}
        match body.response_format:
            case "json":
                return json_response({"text": result.text, "usage": usage})
            case "verbose_json":
                return json_response(_verbose(result, params) | {"usage": usage})
            case "text":
                return web.Response(text=result.text + "\n")
            case "srt":
                cues = enumerate(_cues(result.segments, ","), 1)
                return web.Response(text="".join(f"{number}\n{cue}" for number, cue in cues))
            case "vtt":
                return web.Response(text="WEBVTT\n\n" + "".join(_cues(result.segments, ".")))


def _parse(form: Form) -> AudioRequest:
    if len(form.get("file", ())) != 1:
        raise InvalidRequest("the form must have one file", "file")
    fields: dict[str, Any] = {"file": form["file"][0]}
    for name in form:
        if name in _UNSUPPORTED or name.startswith("chunking_strategy["):
            raise InvalidRequest(f"{name[:64]} is not supported", name[:64])
        if name != "file":
            values = text_of(form, name)
            fields[name] = values if name == "timestamp_granularities" else values[-1] or None
    body = convert_body(fields, AudioRequest)
    if body.stream:
        raise InvalidRequest("stream is not supported for audio", "stream")
    if body.timestamp_granularities and body.response_format != "verbose_json":
        param = "timestamp_granularities"
        raise InvalidRequest(f"{param} needs a response_format of verbose_json", param)
    return body


def _verbose(result: Transcription, params: TranscriptionParams) -> dict[str, Any]:
    language = "en" if params.task == "translate" else result.language
    return {
        "task": params.task,
        "language": language_names().get(language, language),
        "duration": result.duration,
        "text": result.text,
        "segments": result.segments,
    } | ({"words": result.words} if params.timestamps == "word" else {})


def _cues(segments: Sequence[Segment], point: str) -> list[str]:
    """A cue's text may hold neither an empty line nor an arrow."""

    def clock(seconds: float) -> str:
        minutes, millis = divmod(round(seconds * 1000), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{millis // 1000:02}{point}{millis % 1000:03}"

    texts = (" ".join(segment.text.replace("-->", "->").split()) for segment in segments)
    return [
        f"{clock(segment.start)} --> {clock(segment.end)}\n{text}\n\n"
        for segment, text in zip(segments, texts, strict=True)
        if text
    ]
