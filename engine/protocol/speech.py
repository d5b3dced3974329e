"""Speech to text: what a caller asks for and gets, and the windows that a core decodes."""

from typing import Annotated, Literal

import msgspec

SAMPLE_RATE = 16_000
HOP = 160
"""Samples from one frame of a spectrogram to the next."""
FRAMES_PER_POSITION = 2
"""The encoder has a position, and the vocabulary a timestamp, for every two frames."""
POSITION_SECONDS = FRAMES_PER_POSITION * HOP / SAMPLE_RATE


class TranscriptionParams(msgspec.Struct, frozen=True, kw_only=True):
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None
    """The language that is spoken, as a code or an English name. By default it is detected."""
    prompt: Annotated[str, msgspec.Meta(max_length=65_536)] = ""
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0.0
    seed: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    timestamps: Literal["segment", "word"] | None = None
    """`word` gives segments too."""


class Word(msgspec.Struct, frozen=True):
    word: str
    start: float
    end: float


class Segment(msgspec.Struct, frozen=True, kw_only=True):
    """The last five fields describe the whole window that it came from."""

    id: int
    start: float
    end: float
    text: str
    tokens: list[int]
    seek: int
    """The window's first frame."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class Transcription(msgspec.Struct, frozen=True, kw_only=True):
    text: str
    language: str
    """The code of the language that was spoken."""
    duration: float
    segments: list[Segment]
    words: list[Word]


class SpeechInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A Whisper model's input size and control tokens. Text tokens are those below `end`."""

    mel_bins: int
    window_frames: int
    start: int
    end: int
    previous: int
    """It opens a prompt, before `start`."""
    no_timestamps: int
    languages: dict[str, int]
    """Empty in a model for English alone, as `tasks` is."""
    default_language: str | None
    """A fine-tuned model may name one."""
    tasks: dict[str, int]
    suppressed: list[int]
    suppressed_first: list[int]
    max_first_timestamp: int | None
    alignment_heads: list[tuple[int, int]]
    """The layer and head of each cross-attention that follows the words in time."""

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1


class SpeechWindow(msgspec.Struct, frozen=True):
    """The sound that one request to the core is about."""

    features: bytes
    """float32 [window_frames, mel_bins]."""
    frames: int
    """How many of them are not padding."""
    detect_language: bool = False
    """The likeliest language is to replace the prompt's token after `start`."""
    align: bool = False


class WindowFindings(msgspec.Struct, frozen=True):
    """What the core learned about a window, besides its tokens."""

    no_speech_prob: float
    language_token: int | None
    token_starts: list[int]
    """With `align`, the position at which each text token starts, and then where the last ends."""
