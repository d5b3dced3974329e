"""Transcribing a clip: it is decoded in a thread, and sent to the core one window at a time."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import cast

import numpy as np

from engine.errors import InvalidRequest, Overloaded
from engine.frontend.audio.files import Audio, read_audio
from engine.frontend.audio.transcript import Transcript, is_silence, is_unsure
from engine.frontend.processed_request import ProcessedRequest
from engine.frontend.tokenizer import Tokenizer
from engine.multimodal.audio.spectrogram import log_mel
from engine.protocol.core_request import CoreRequest
from engine.protocol.messages import Ready
from engine.protocol.params import SamplingParams
from engine.protocol.results import DecodedWindow, Delta
from engine.protocol.speech import (
    HOP,
    SAMPLE_RATE,
    SpeechInfo,
    SpeechWindow,
    Transcription,
    TranscriptionParams,
)
from engine.validation import check_unicode, checked

_DECODING_THREADS = 4
_RETRY_TEMPERATURES = 0.2, 0.4, 0.6, 0.8, 1.0
_MAX_HELD_BYTES = 2 << 30  # of files and spectrograms; an hour's spectrogram takes 115 MB


def language_names() -> dict[str, str]:
    """The English name of each code."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES  # slow to import

    return dict(LANGUAGES)


class Transcriber:
    def __init__(
        self,
        core: Ready,
        tokenizer: Tokenizer,
        generate: Callable[[ProcessedRequest], Awaitable[list[Delta]]],
        seed: int | None,
    ) -> None:
        self._core, self._tokenizer, self._generate = core, tokenizer, generate
        self._seeds = random.Random(seed)
        self._threads = asyncio.Semaphore(_DECODING_THREADS)
        self._held_bytes = 0

    async def transcribe(self, audio: Audio, params: TranscriptionParams | None) -> Transcription:
        params = checked(params or TranscriptionParams(), TranscriptionParams)
        language = self._language(params)
        if params.timestamps == "word" and not self._info.alignment_heads:
            message = "word timestamps need alignment_heads in the model's generation_config.json"
            raise InvalidRequest(message, "timestamps")
        seed = params.seed
        if seed is None:  # a greedy request is repeatable, even if it is retried
            seed = self._seeds.getrandbits(63) if params.temperature else 0
        held = self._hold(len(audio) if isinstance(audio, bytes) else 0)
        try:
            async with self._threads:
                context = await asyncio.to_thread(self._context, params.prompt)
                features, samples = await asyncio.to_thread(self._read, audio)
            held += self._hold(features.nbytes)
            return await self._decode(features, samples, context, language, params, seed)
        finally:
            self._held_bytes -= held

    @property
    def _info(self) -> SpeechInfo:
        if not self._core.model.speech:
            raise InvalidRequest("this model cannot transcribe: that needs Whisper", "model")
        return self._core.model.speech

    def _hold(self, size: int) -> int:
        if self._held_bytes and self._held_bytes + size > _MAX_HELD_BYTES:
            raise Overloaded("too much audio is queued: try again shortly")
        self._held_bytes += size
        return size

    def _language(self, params: TranscriptionParams) -> str | None:
        """Its code, or None if it must be detected."""
        info = self._info
        if params.task == "translate" and "translate" not in info.tasks:
            raise InvalidRequest("this model knows only English, and cannot translate", "model")
        if not (given := params.language or info.default_language):
            return None if info.languages else "en"
        asked = given.lower().replace("_", "-").partition("-")[0]
        code = next((code for code, name in language_names().items() if name == asked), asked)
        if code not in (known := info.languages or ["en"]):
            message = f"language: this model has no {given[:32]!r}, only "
            raise InvalidRequest(message + ", ".join(known), "language")
        return code

    def _context(self, prompt: str) -> list[int]:
        """The tokens before the start token. As in training, they fill at most half the context."""
        check_unicode(prompt, "prompt")
        if not prompt.strip():
            return []
        tokens = self._tokenizer.encode(" " + prompt.strip(), add_special_tokens=False)
        if max(tokens) >= self._info.end:
            control = self._tokenizer.token_text(max(tokens))
            raise InvalidRequest(f"prompt: it may not hold the control token {control}", "prompt")
        return [self._info.previous, *tokens[1 - self._core.max_model_len // 2 :]]

    def _read(self, audio: Audio) -> tuple[np.ndarray, int]:
        """The spectrogram, and the number of samples."""
        from engine.multimodal.audio.decoding import decode_audio  # loads two native libraries

        samples = decode_audio(read_audio(audio))
        return log_mel(samples, self._info.mel_bins, self._info.window_frames), len(samples)

    async def _decode(
        self,
        features: np.ndarray,
        samples: int,
        context: list[int],
        language: str | None,
        params: TranscriptionParams,
        seed: int,
    ) -> Transcription:
        """Each window starts where the last one's final segment ended.

        The language is that of the first window in which somebody speaks.
        """
        info, total = self._info, samples // HOP
        transcript = Transcript(self._tokenizer, info, samples / SAMPLE_RATE)
        codes, spoken = {token: code for code, token in info.languages.items()}, ""
        while (seek := transcript.seek) < total:
            prompt = [*context, info.start]
            if info.languages:
                prompt += [info.languages.get(language or "", info.end), info.tasks[params.task]]
            if not params.timestamps and total <= info.window_frames:
                prompt.append(info.no_timestamps)
            own = features[seek : seek + info.window_frames]
            window = SpeechWindow(
                features=own.tobytes().ljust(info.window_frames * own[0].nbytes, b"\0"),
                frames=min(info.window_frames, total - seek),
                detect_language=language is None,
                align=params.timestamps == "word",
            )
            window_seed = (seed + (seek << 32)) % 2**64
            decode = partial(self._decode_window, prompt, window, window_seed)
            decoded, temperature = await _without_loops(decode, params.temperature, transcript)
            spoken = language or codes[decoded.findings.language_token or 0]
            if np.ptp(own) == 0 or is_silence(decoded):
                transcript.seek += window.frames
                continue
            language, written = spoken, "en" if params.task == "translate" else spoken
            transcript.add(decoded, window.frames, written, temperature)
        return transcript.result(language or spoken, with_segments=bool(params.timestamps))

    async def _decode_window(
        self, prompt: list[int], window: SpeechWindow, seed: int, temperature: float
    ) -> DecodedWindow:
        max_tokens = self._core.max_model_len - len(prompt)
        request = CoreRequest(
            max_tokens=max_tokens, seed=seed, temperature=temperature, speech=window
        )
        processed = ProcessedRequest(prompt, SamplingParams(logprobs=0, stop=[]), request)
        (decoded,) = await self._generate(processed)
        return cast(DecodedWindow, decoded)


async def _without_loops(
    decode: Callable[[float], Awaitable[DecodedWindow]], temperature: float, transcript: Transcript
) -> tuple[DecodedWindow, float]:
    """A retry counts only if the model is sure of it, since invented text is worse than a loop."""
    first = await decode(temperature)
    if transcript.repeats_itself(first) and not is_silence(first):
        for hotter in (each for each in _RETRY_TEMPERATURES if each > temperature):
            retry = await decode(hotter)
            if is_silence(retry):  # the loop had only made the model seem sure
                return retry, hotter
            if is_unsure(retry):  # and it would be more so at the next
                break
            if not transcript.repeats_itself(retry):
                return retry, hotter
    return first, temperature
