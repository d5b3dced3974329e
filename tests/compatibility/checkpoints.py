"""A tiny checkpoint of each kind, with an adapter, drafters and prompts that suit it."""

import io
import wave
from functools import cached_property

import numpy as np

from tests.gguf.converted import file_of, model_of
from tests.models.test_block_diffusion import save_sdar
from tests.multimodal.vision_models import Seer, asks, noise
from tests.spec_decode.heads import Eagle
from tests.support.adapters import save_lora
from tests.support.audio_models import Hearer, hears
from tests.support.families import edit_config, make_model, save

QUESTION = "What would you say that this is about? "
_ADAPTED = r"(?!.*(visual|tower)).*\.(o_proj|q_proj|in_proj_qkv)"


class Checkpoint:
    def __init__(self, name, folder):
        kind, family = name.split()
        self._folder, self.path, self.vocabulary = folder, folder / "model", 259
        match kind:
            case "text":
                save(model := make_model(family), self.path)
            case "gguf":
                model, self.path = model_of(family), file_of(family, folder)
            case "vision":
                model, self.vocabulary = Seer(family, self.path).model, 272
            case "audio":
                model, self.vocabulary = Hearer(family, self.path).model, 272
            case "diffusion":
                model, _ = save_sdar(self.path, family)
        self._model = model

    @cached_property
    def adapter(self):
        self._model.prepare_inputs_for_generation = None  # PEFT looks for it
        save_lora(self._model, self._folder / "adapter", target_modules=_ADAPTED)
        return self._folder / "adapter"

    @cached_property
    def draft_model(self):
        return save(make_model("llama", vocab_size=self.vocabulary), self._folder / "draft")

    @cached_property
    def head(self):
        """Its folder, and the only token that it drafts."""
        head = Eagle(self._model, [1, 1, 2], vocabulary=1)
        folder = edit_config(head.save(self._folder / "head"), vocab_size=self.vocabulary)
        return folder, int(head.tokens[0])


def prompt_with(features, seed=0):
    """The seed changes only the image or the clip."""
    if "image" in features:
        return asks("See ", noise(24, 24, seed), QUESTION)
    return hears(_clip(seed), QUESTION) if "audio" in features else QUESTION


def _clip(seed):
    with wave.open(file := io.BytesIO(), "wb") as clip:
        clip.setparams((1, 2, 16_000, 0, "NONE", ""))
        clip.writeframes(np.random.default_rng(seed).integers(-9999, 9999, 6000, np.int16))
    return file.getvalue()
