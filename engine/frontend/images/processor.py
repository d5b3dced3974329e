"""The frontend's images and audio. A model with no tower imports none of the heavy parts."""

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.frontend.chat.images import NO_IMAGES, find_links, with_urls
from engine.frontend.prompts import Prompt
from engine.frontend.tokenizer import Tokenizer
from engine.models.config import ModelConfig, read_config
from engine.models.files import is_gguf
from engine.models.vision_families import family_of
from engine.protocol.chat import Chat

if TYPE_CHECKING:  # Pillow and the image processors are imported only for a vision model
    from engine.frontend.images.fetching import Fetcher
    from engine.frontend.images.reader import MediaReader


class MultimodalProcessor:
    def __init__(self, settings: EngineConfig, folder: Path, tokenizer: Tokenizer) -> None:
        self.reader: MediaReader | str = NO_IMAGES
        """The reader of images or of clips, or the error that a request with images gets."""
        self._fetcher: Fetcher | None = None
        config = read_config(folder, settings.hf_overrides)
        if is_gguf(folder):
            self.reader = (
                "a GGUF file takes no images, since its mmproj file is not read: serve the "
                "original checkpoint"
            )
        if not (family := family_of(config)):
            return
        if family.hears:
            self._open_audio(settings, config, tokenizer)
        elif not family.supports_images:
            self.reader = "this model is served without its vision tower, and takes no images"
        elif settings.language_model_only:
            self.reader = "this server takes no images, since language_model_only is set"
        elif settings.model_impl == "transformers":
            self.reader = "this server takes no images, since model_impl is transformers"
        elif tokenizer.folder:
            from engine.frontend.images import fetching, reader

            try:
                self.reader = reader.ImageReader(config, tokenizer)
            except EngineError as error:
                if not family.optional_tower:
                    raise
                self.reader = f"this model takes no images, since {error}"
                return
            self._fetcher = fetching.Fetcher(settings.allowed_media_domains)

    def _open_audio(
        self, settings: EngineConfig, config: ModelConfig, tokenizer: Tokenizer
    ) -> None:
        from engine.frontend.audio.reader import AudioReader
        from engine.frontend.images.fetching import Fetcher
        from engine.multimodal.audio.layouts import audio_layout_of

        if not tokenizer.folder:
            return
        layout, own = audio_layout_of(config), tokenizer.hf_tokenizer
        own.chat_template = own.chat_template or layout.default_template
        if not settings.language_model_only:
            self.reader = AudioReader(layout, tokenizer)
            self._fetcher = Fetcher(settings.allowed_media_domains)

    async def fetch(self, prompt: Prompt) -> Prompt:
        """The prompt, with the files that it links to as data URLs. Raises InvalidRequest."""
        messages = prompt.messages if isinstance(prompt, Chat) else prompt
        if not self._fetcher or not (links := await asyncio.to_thread(find_links, messages)):
            return prompt
        messages = await asyncio.to_thread(with_urls, messages, await self._fetcher.inline(links))
        if isinstance(prompt, Chat):
            return msgspec.structs.replace(prompt, messages=messages)
        return messages
