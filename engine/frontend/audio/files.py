"""An audio file, as Python callers give it."""

import os

from engine.errors import InvalidRequest
from engine.models.files import path_of

Audio = bytes | str | os.PathLike[str]


def read_audio(audio: Audio) -> bytes:
    if isinstance(audio, str | os.PathLike):
        path = path_of(audio)
        try:
            return path.read_bytes()
        except OSError as error:
            raise InvalidRequest(f"cannot read {path}: {error.strerror}", "file") from None
    if not isinstance(audio, bytes):
        kind = type(audio).__name__
        raise InvalidRequest(f"audio must be a file's bytes or its path, not {kind}", "file")
    return audio
