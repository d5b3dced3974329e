"""Turning the tokens of each window into segments and words."""

import unicodedata
import zlib
from collections.abc import Iterator
from itertools import pairwise

from engine.frontend.tokenizer import Tokenizer
from engine.protocol.results import DecodedWindow
from engine.protocol.speech import (
    FRAMES_PER_POSITION,
    POSITION_SECONDS,
    Segment,
    SpeechInfo,
    Transcription,
    Word,
)

_WITHOUT_SPACES = "zh", "yue", "ja", "th", "lo", "my"
_UNSURE_LOGPROB, _NO_SPEECH_PROB, _MAX_COMPRESSION_RATIO = -1.0, 0.6, 2.4  # from Whisper's paper


class Transcript:
    """A clip's transcript so far. `seek` is the frame at which the next window starts."""

    def __init__(self, tokenizer: Tokenizer, info: SpeechInfo, duration: float) -> None:
        self.seek = 0
        self._tokenizer, self._info, self._duration = tokenizer, info, duration
        self._segments: list[Segment] = []
        self._words: list[Word] = []

    def repeats_itself(self, window: DecodedWindow) -> bool:
        return self._compression_ratio(window) > _MAX_COMPRESSION_RATIO

    def add(self, window: DecodedWindow, frames: int, language: str, temperature: float) -> None:
        tokens = [token for token in window.token_ids if token != self._info.end]
        spans, used_frames = self._split(tokens, frames)
        mean, ratio = _mean_logprob(window), self._compression_ratio(window)
        for own, start, end in spans:
            segment = Segment(
                id=len(self._segments),
                start=self._seconds(start),
                end=self._seconds(end),
                text=self._text(own),
                tokens=own,
                seek=self.seek,
                temperature=temperature,
                avg_logprob=mean,
                compression_ratio=ratio,
                no_speech_prob=window.findings.no_speech_prob,
            )
            if segment.text:
                self._segments.append(segment)
        if starts := window.findings.token_starts:
            kept = [token for own, _, _ in spans for token in own if token < self._info.end]
            self._words += self._words_of(kept, starts, language)
        self.seek += used_frames

    def result(self, language: str, with_segments: bool) -> Transcription:
        return Transcription(
            text=self._text([token for one in self._segments for token in one.tokens]).strip(),
            language=language,
            duration=self._duration,
            segments=self._segments if with_segments else [],
            words=self._words,
        )

    def _split(
        self, tokens: list[int], frames: int
    ) -> tuple[list[tuple[list[int], float, float]], int]:
        """Each segment's tokens and its first and last position, and the frames that they cover.

        A segment that was opened and not closed is left for the next window to hear whole.
        """
        first = self._info.first_timestamp
        is_time = [token >= first for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not cuts or not is_time[0]:
            last = max(tokens, default=0) - first
            return [(tokens, 0, last if last > 0 else frames / FRAMES_PER_POSITION)], frames
        if is_time[-2:] == [False, True]:  # nothing is spoken after the last one
            cuts.append(len(tokens))
        else:
            frames = min(frames, (tokens[cuts[-1] - 1] - first) * FRAMES_PER_POSITION) or frames
        pieces = (tokens[start:end] for start, end in pairwise([0, *cuts]))
        return [(own, own[0] - first, own[-1] - first) for own in pieces], frames

    def _words_of(self, tokens: list[int], starts: list[int], language: str) -> Iterator[Word]:
        """A word has neither the punctuation around it, nor the pause that this marks."""
        pieces = [self._tokenizer.token_bytes(token) for token in tokens]
        cuts = [
            at
            for at, piece in enumerate(pieces)
            if not at or _opens_word(piece, language in _WITHOUT_SPACES)
        ]
        for start, end in pairwise([*cuts, len(pieces)]):
            if word := _bare(b"".join(pieces[start:end])):
                while end - start > 1 and not _bare(pieces[end - 1]):
                    end -= 1
                yield Word(word, self._seconds(starts[start]), self._seconds(starts[end]))

    def _compression_ratio(self, window: DecodedWindow) -> float:
        text = self._text(window.token_ids).encode()
        return len(text) / len(zlib.compress(text))

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode([token for token in tokens if token < self._info.end])

    def _seconds(self, position: float) -> float:
        seconds = (self.seek / FRAMES_PER_POSITION + position) * POSITION_SECONDS
        return min(round(seconds, 2), self._duration)


def is_unsure(window: DecodedWindow) -> bool:
    return _mean_logprob(window) < _UNSURE_LOGPROB


def is_silence(window: DecodedWindow) -> bool:
    """Whisper invents text where nobody speaks, and is then unsure of it."""
    return is_unsure(window) and window.findings.no_speech_prob > _NO_SPEECH_PROB


def _mean_logprob(window: DecodedWindow) -> float:
    return sum(entry.logprob for entry in window.logprobs) / len(window.logprobs)


def _opens_word(piece: bytes, at_any_character: bool) -> bool:
    continues_character = b"\x80" <= piece[:1] < b"\xc0"
    return piece.startswith(b" ") or (at_any_character and not continues_character)


def _bare(piece: bytes) -> str:
    text = piece.decode(errors="replace")
    marks = (c for c in text if c.isspace() or unicodedata.category(c).startswith("P"))
    return text.strip("".join(c for c in marks if c not in "%#&@"))
