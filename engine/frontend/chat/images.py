"""Image and audio parts of messages. Until rendering, a sentinel in the text stands for each."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from engine.frontend.chat.json_values import expect, invalid, present

AUDIO_KINDS = "input_audio", "audio_url"
KINDS = "image_url", "input_image", *AUDIO_KINDS
NO_IMAGES = "this model takes no images"
NO_AUDIO = (
    "audio needs a user's message, and a model that is served with its audio tower, from "
    "safetensors and not GGUF"
)
MAX_IMAGES = 32
MAX_BYTES = 20 << 20

_SECRET = secrets.token_hex(12)
_SENTINEL = re.compile(f"\0{_SECRET}(a?[0-9]+)\0")  # an index, after "a" for audio
_LINK = re.compile("https?://", re.IGNORECASE)


class ImagePart(NamedTuple):
    url: str
    low_detail: bool
    param: str

    @property
    def noun(self) -> str:
        return "image"


class AudioPart(NamedTuple):
    url: str
    param: str

    @property
    def noun(self) -> str:
        return "audio file"


MediaPart = ImagePart | AudioPart


def read_media(part: Mapping[str, Any], param: str) -> MediaPart:
    return (_read_audio if part["type"] in AUDIO_KINDS else read_image)(part, param)


def _read_audio(part: Mapping[str, Any], param: str) -> AudioPart:
    """The file itself says what its format is, so `format` is not read."""
    source, at = part.get(part["type"]), f"{param}.{part['type']}"
    if part["type"] == "audio_url":
        url = source.get("url") if isinstance(source, dict) else source
        return AudioPart(expect(url, str, at), at)
    data = expect(expect(source, dict, at).get("data"), str, f"{at}.data")
    return AudioPart(data if data.startswith("data:") else f"data:;base64,{data}", at)


def read_image(part: Mapping[str, Any], param: str) -> ImagePart:
    """Read an image part, in the shape of Chat Completions or the flatter one of Responses."""
    fields, at = present(part), f"{param}.image_url"
    source = fields.pop("image_url", None)
    fields |= present(source) if isinstance(source, dict) else {"url": source}
    if (detail := fields.get("detail", "auto")) not in ("auto", "high", "original", "low"):
        raise invalid(f"{param}.detail", "must be auto, high, original or low")
    return ImagePart(expect(fields.get("url"), str, at), detail == "low", at)


def add_image(image: MediaPart, images: list[MediaPart]) -> str:
    """Add an image or a clip to those of a request, and return the text that stands for it."""
    if len(images) == MAX_IMAGES:
        raise invalid(image.param, f"a request may have {MAX_IMAGES} {image.noun}s at most")
    images.append(image)
    return f"\0{_SECRET}{'a' * isinstance(image, AudioPart)}{len(images) - 1}\0"


def is_only_audio(text: str) -> bool:
    return "\0" in text and all(part["type"] == "audio" for part in as_parts(text))


def image_indices(text: str) -> list[int]:
    """The indices of the images whose sentinels are in a text."""
    return [int(at.lstrip("a")) for at in _SENTINEL.findall(text)] if "\0" in text else []


def as_parts(text: str) -> list[dict[str, str]]:
    """Split a text at its image sentinels, into the content parts that vision templates read."""
    parts = [
        _template_part(piece) if index % 2 else {"type": "text", "text": piece}
        for index, piece in enumerate(_SENTINEL.split(text))
        if piece
    ]
    return parts or [{"type": "text", "text": ""}]


def _template_part(index: str) -> dict[str, str]:
    """Some templates know a clip by its type, and others by its key."""
    return {"type": "audio", "audio": ""} if index.startswith("a") else {"type": "image"}


def find_links(messages: Any) -> list[MediaPart]:
    """The remote images and clips among messages that have not been checked yet."""
    images: list[MediaPart] = []
    for index, number, part in _image_parts(messages):
        add_image(read_media(part, f"messages[{index}].content[{number}]"), images)
    return [image for image in images if _LINK.match(image.url)]


def with_urls(messages: Any, urls: Mapping[str, str]) -> list[Any]:
    """A copy of the messages, with these URLs replaced."""
    copy = list(messages)
    for index, number, part in _image_parts(messages):
        media = read_media(part, "")
        if media.url not in urls:
            continue
        kind, source = "audio_url", {"url": urls[media.url]}
        if isinstance(media, ImagePart):
            kind, source["detail"] = "image_url", "low" if media.low_detail else "auto"
        content = list(copy[index]["content"])
        content[number] = {"type": kind, kind: source}
        copy[index] = {**copy[index], "content": content}
    return copy


def _image_parts(messages: Any) -> Iterator[tuple[int, int, dict[str, Any]]]:
    if not (isinstance(messages, Sequence) and messages and isinstance(messages[0], Mapping)):
        return
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, Mapping) else None
        for number, part in enumerate(content if isinstance(content, list | tuple) else ()):
            if isinstance(part, dict) and part.get("type") in KINDS:
                yield index, number, part
