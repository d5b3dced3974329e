"""The audio towers, which are transformers' modules. Only the core imports this."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModel

from engine.models.config import ModelConfig
from engine.models.transformers_backend.empty_weights import without_weights
from engine.multimodal.audio.decoding import decode_audio
from engine.multimodal.audio.layouts import AudioLayout, audio_layout_of
from engine.multimodal.encoders import Encoder
from engine.multimodal.placement import TowerPlacement
from engine.protocol.core_request import Media
from engine.protocol.speech import FRAMES_PER_POSITION
from engine_kernels.ops import ceil_div


class AudioEncoder(Encoder):
    projector: str
    """The name of its class in the family's module."""

    def __init__(self, config: Any, layout: AudioLayout, placement: TowerPlacement) -> None:
        super().__init__(placement)
        self._layout, family = layout, config.model_type
        modeling = import_module(f"transformers.models.{family}.modeling_{family}")
        projector = getattr(modeling, self.projector)(config)
        self.modules = AutoModel.from_config(config.audio_config), projector
        self._read = lru_cache(1)(self._windows)  # a long clip's windows take many steps

    def encode(self, image: Media, runs: list[int]) -> Iterator[Tensor]:
        windows = self._read(image.data)
        return (self._embed(*windows[run]) for run in runs)

    def profile_run(self, tokens: int) -> None:
        frames = self._layout.window_frames
        self._embed(torch.zeros(self._layout.tower.num_mel_bins, frames), frames)

    def _windows(self, data: bytes) -> list[tuple[Tensor, int]]:
        samples = decode_audio(data)
        features = torch.from_numpy(self._layout.spectrogram(samples)).T
        parts = features.split(self._layout.window_frames, dim=1)
        return list(zip(parts, self._layout.windows(len(samples)), strict=True))

    def _embed(self, features: Tensor, frames: int) -> Tensor:
        states = self._states(features[None].to(**self._where), frames)
        return self.modules[1](states[: self._layout.tokens(frames)])

    @abstractmethod
    def _states(self, features: Tensor, frames: int) -> Tensor:
        """The projector's input for [1, mel_bins, n], of which the first `frames` are sound."""


class Qwen2AudioEncoder(AudioEncoder):
    projector = "Qwen2AudioMultiModalProjector"

    def _states(self, features: Tensor, frames: int) -> Tensor:
        positions = self._layout.tower.max_source_positions
        mask = features.new_zeros(1, 1, positions, positions)
        mask[..., ceil_div(frames, FRAMES_PER_POSITION) :] = torch.finfo(mask.dtype).min
        return self.modules[0](features, attention_mask=mask).last_hidden_state[0]


class VoxtralEncoder(AudioEncoder):
    projector = "VoxtralMultiModalProjector"

    def _states(self, features: Tensor, frames: int) -> Tensor:
        states = self.modules[0](features).last_hidden_state
        return states.reshape(-1, self._layout.tower.intermediate_size)


class Qwen3AsrEncoder(AudioEncoder):
    projector = "Qwen3ASRMultiModalProjector"

    def _states(self, features: Tensor, frames: int) -> Tensor:
        chunks = F.pad(features, (0, -frames % (2 * self._layout.tower.n_window)))
        mask = torch.arange(chunks.shape[2], device=chunks.device) < frames
        return self.modules[0](chunks.contiguous(), mask[None].long()).last_hidden_state


_ENCODERS: dict[str, type[AudioEncoder]] = {
    "qwen2_audio": Qwen2AudioEncoder,
    "voxtral": VoxtralEncoder,
    "qwen3_asr": Qwen3AsrEncoder,
}


def audio_encoder_of(config: ModelConfig, placement: TowerPlacement) -> Encoder:
    layout, family = audio_layout_of(config), config.fields["model_type"]
    try:
        parsed = CONFIG_MAPPING[family].from_dict(config.for_transformers())
        with without_weights():
            return _ENCODERS[family](parsed, layout, placement)
    except Exception as error:  # transformers checks a config with errors of many kinds
        cause = " ".join(str(error).split())
        raise config.refusal(f"the audio tower cannot be built: {cause}") from None
