"""The state of one window's decoding, and Whisper's rules for choosing its tokens."""

import math

import numpy as np
from torch import Tensor

from engine.protocol.core_output import NOT_FINITE, ExtraOutput, Output
from engine.protocol.messages import Submit
from engine.protocol.results import FinishReason, Logprob
from engine.protocol.speech import SpeechInfo, WindowFindings


class WindowDecoding:
    """It begins with the start token alone, whose logits give the language and no_speech_prob."""

    def __init__(self, request: Submit, slot: int, info: SpeechInfo) -> None:
        assert request.core_request.speech
        self.request_id, self.slot = request.request_id, slot
        self.window = request.core_request.speech
        self.prompt, self.tokens = request.prompt.copy(), [info.start]
        self.num_computed_tokens = 0
        self.encoded: Tensor | None = None
        """The encoder's output, kept only for aligning."""
        self.reply: list[Logprob] = []
        self.token_starts: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._info, self._params = info, request.core_request
        self._suppressed = np.array(info.suppressed, np.intp)
        self._has_timestamps = self.prompt[-1] != info.no_timestamps
        self._last_timestamp = 0
        self._no_speech_prob: float | None = None
        self._language: int | None = None
        self._error: str | None = None

    def advance(self, logits: np.ndarray) -> None:
        """Take the logits after the last of `tokens`, which may be overwritten."""
        if not math.isfinite(logits.max()):
            self.finish_reason, self._error = "length", NOT_FINITE
        elif self._no_speech_prob is None:
            self._begin(logits)
        else:
            self._append(logits)

    def output(self) -> Output:
        findings = WindowFindings(self._no_speech_prob or 0.0, self._language, self.token_starts)
        extra = ExtraOutput(speech=findings)
        return Output(
            self.request_id, self.reply, self.finish_reason, error=self._error, extra=extra
        )

    def _begin(self, logits: np.ndarray) -> None:
        info = self._info
        self._no_speech_prob = math.exp(logits[info.no_speech] - _logsumexp(logits))
        if self.window.detect_language:
            self._language = max(info.languages.values(), key=logits.item)
            self.prompt[self.prompt.index(info.start) + 1] = self._language
        self.tokens = self.prompt.copy()
        self.num_computed_tokens = int(self.prompt[0] == info.start and len(self.prompt) > 1)

    def _append(self, logits: np.ndarray) -> None:
        info = self._info
        logits[self._suppressed] = -np.inf
        if not self.reply:
            logits[info.suppressed_first] = -np.inf
        if self._has_timestamps:
            self._apply_timestamp_rules(logits)
        token = self._sample(logits)
        self.tokens.append(token)
        self.reply.append(Logprob(token, float(logits[token]) - _logsumexp(logits)))
        if token >= info.first_timestamp:
            self._last_timestamp = token
        if token == info.end:
            self.finish_reason = "stop"
        elif len(self.reply) == self._params.max_tokens:
            self.finish_reason = "length"

    def _apply_timestamp_rules(self, logits: np.ndarray) -> None:
        """A segment is text between two timestamps, and time never runs backwards."""
        info, first = self._info, self._info.first_timestamp
        logits[info.no_timestamps] = -np.inf
        if not self.reply:
            logits[:first] = -np.inf
            if info.max_first_timestamp is not None:
                logits[first + info.max_first_timestamp + 1 :] = -np.inf
        elif self.tokens[-1] < first:  # within a segment
            logits[first : self._last_timestamp + 1] = -np.inf
        elif len(self.reply) == 1 or self.tokens[-2] >= first:  # one has just been opened
            logits[first:] = -np.inf
        else:  # one has just been closed
            logits[: info.end] = logits[first : self._last_timestamp] = -np.inf
        if _logsumexp(logits[first:]) > logits[:first].max():
            logits[:first] = -np.inf

    def _sample(self, logits: np.ndarray) -> int:
        if not (temperature := self._params.temperature):
            return int(logits.argmax())
        noise = np.random.default_rng([self._params.seed, len(self.reply)]).gumbel(size=len(logits))
        return int((logits + temperature * noise).argmax())


def _logsumexp(x: np.ndarray) -> float:
    top = float(x.max())
    return top + math.log(np.exp(x - top).sum()) if top > -math.inf else top
