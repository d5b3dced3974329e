"""The vision encoders: transformers' image processors and towers. Only the core imports this."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModel

from engine.errors import EngineError
from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig
from engine.models.transformers_backend.empty_weights import load_tensor, replace, without_weights
from engine.models.weight_loader import WeightLoader
from engine.multimodal.decoding import decode
from engine.multimodal.layouts import (
    Gemma3Layout,
    Gemma4Layout,
    Idefics3Layout,
    ImageLayout,
    QwenLayout,
    layout_of,
)
from engine.multimodal.placement import TowerPlacement
from engine.multimodal.quantized import QuantizedWeight, linears_in_layers
from engine.protocol.core_request import Media


class Encoder(ABC):
    """Its modules compute in the type of the activations, and have no weights until `load`."""

    modules: tuple[nn.Module, ...]
    deepstack_layers = 0
    """How many of the decoder's layers get features too. Those follow a token's embedding."""
    bidirectional_span = 0
    """The most tokens of an image that attend to each other in the decoder."""

    def __init__(self, placement: TowerPlacement) -> None:
        self.placement, ops = placement, placement.ops
        self._where: dict[str, Any] = {"device": ops.device, "dtype": ops.activation_dtype}

    @property
    def size(self) -> int:
        """The least bytes that `load` will take from the decoder's device."""
        count = sum(weight.numel() for module in self.modules for weight in module.parameters())
        size = count // 2 if self.placement.quantization else count * self._where["dtype"].itemsize
        return size * self.placement.shares_device

    def check_stored(self, checkpoint: Checkpoint, prefixes: tuple[str, ...]) -> None:
        """Refuse, before anything is loaded, a tower that is incomplete or quantized."""
        needed = {
            prefix + name
            for module, prefix in self._with_prefixes(checkpoint, prefixes)
            for name in module.state_dict()
        }
        stored = {name for name in checkpoint.files if name.startswith(prefixes)}
        if odd := sorted(needed ^ stored):
            state = "missing" if odd[0] in needed else "unexpected"
            raise EngineError(f"the tensor {odd[0]!r} is {state}")

    def load(self, loader: WeightLoader, prefixes: tuple[str, ...]) -> None:
        if not self.placement.on_this_rank:
            return
        loader = loader.on(self.placement.ops)
        with self.placement.as_current_device():
            for module, prefix in self._with_prefixes(loader.checkpoint, prefixes):
                if method := self.placement.quantization:
                    _quantize(loader, method, module, prefix)
                for name in module.state_dict():
                    load_tensor(loader, module, name, prefix + name, self._where["dtype"])
                module.to(self._where["device"]).eval()

    def _with_prefixes(
        self, checkpoint: Checkpoint, prefixes: tuple[str, ...]
    ) -> Iterator[tuple[nn.Module, str]]:
        """Published checkpoints keep SigLIP one level further down than transformers now does."""
        for module, prefix in zip(self.modules, prefixes, strict=True):
            nested = f"{prefix}vision_model."
            yield module, nested if any(n.startswith(nested) for n in checkpoint.files) else prefix

    @abstractmethod
    def encode(self, image: Media, runs: list[int]) -> Iterator[Tensor]:
        """The embeddings of the spans `runs`. Each is the same whichever others are asked for."""

    @abstractmethod
    def profile_run(self, tokens: int) -> None:
        """Encode a dummy image of at most `tokens` tokens, to measure peak memory."""


def _quantize(loader: WeightLoader, method: str, module: nn.Module, prefix: str) -> None:
    by_shape = {}
    for name, linear in linears_in_layers(module):
        weight = QuantizedWeight(loader, method, prefix + name, linear.weight.shape)
        replace(module, f"{name}.weight", weight)
        by_shape[weight.shape] = weight
    for weight in by_shape.values():
        weight.warm_up()


class Idefics3Encoder(Encoder):
    """It also serves SmolVLM, whose classes are copies of Idefics3's."""

    def __init__(self, config: Any, layout: Idefics3Layout, placement: TowerPlacement) -> None:
        # Each family is slow to import.
        from transformers.models.idefics3 import image_processing_pil_idefics3 as processing
        from transformers.models.idefics3 import modeling_idefics3 as modeling

        super().__init__(placement)
        self._tile = layout.tile
        self._processor = processing.Idefics3ImageProcessorPil(**copy.deepcopy(layout.settings))
        tower = modeling.Idefics3VisionTransformer._from_config(config.vision_config)
        self.modules = tower, modeling.Idefics3Connector(config)

    def encode(self, image: Media, runs: list[int]) -> Iterator[Tensor]:
        split = len(image.spans) > 1
        batch = self._processor([[decode(image.data)]], do_image_splitting=split, do_pad=False)
        (tiles,) = batch["pixel_values"]
        if len(tiles) != len(image.spans):
            raise ValueError(f"the processor made {len(tiles)} tiles, and not {len(image.spans)}")
        return (self._embed(torch.tensor(tiles[run])) for run in runs)

    def profile_run(self, tokens: int) -> None:
        self._embed(torch.zeros(3, self._tile, self._tile))

    def _embed(self, tile: Tensor) -> Tensor:
        tower, connector = self.modules
        return connector(tower(tile[None].to(**self._where)).last_hidden_state)[0]


class QwenEncoder(Encoder):
    def __init__(self, config: Any, layout: QwenLayout, placement: TowerPlacement) -> None:
        # Each family is slow to import.
        from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as processing

        super().__init__(placement)
        self._layout, self._shape = layout, config.vision_config
        if layout.cell != self._shape.patch_size * self._shape.spatial_merge_size:
            raise ValueError("the processor's patch_size and merge_size are not the tower's")
        self._processor = processing.Qwen2VLImageProcessorPil(**copy.deepcopy(layout.settings))
        self.modules = (AutoModel.from_config(self._shape),)
        self.deepstack_layers = len(getattr(self.modules[0], "deepstack_merger_list", ()))
        if self.deepstack_layers >= config.text_config.num_hidden_layers:
            raise ValueError("deepstack_visual_indexes must be fewer than the decoder's layers")

    def encode(self, image: Media, runs: list[int]) -> Iterator[Tensor]:
        assert image.grid
        height, width = (cells * self._layout.cell for cells in image.grid)
        pixels = decode(image.data).resize((width, height), self._processor.resample)
        patches = self._processor([pixels], do_resize=False, return_tensors="pt")["pixel_values"]
        yield self._embed(patches, *image.grid)

    def profile_run(self, tokens: int) -> None:
        shape, side = self._shape, int(min(tokens, self._layout.max_tokens) ** 0.5) + 1
        values = shape.in_channels * shape.temporal_patch_size * shape.patch_size**2
        self._embed(torch.zeros((side * shape.spatial_merge_size) ** 2, values), side, side)

    def _embed(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        merge = self._shape.spatial_merge_size
        grid = torch.tensor([[1, rows * merge, columns * merge]], device=self._where["device"])
        result = self.modules[0](patches.to(**self._where), grid)
        return torch.cat([result.pooler_output, *result.get("deepstack_features", ())], dim=1)


class Gemma3Encoder(Encoder):
    def __init__(self, config: Any, layout: Gemma3Layout, placement: TowerPlacement) -> None:
        # Each family is slow to import.
        from transformers.models.gemma3 import image_processing_pil_gemma3 as processing
        from transformers.models.gemma3 import modeling_gemma3 as modeling

        super().__init__(placement)
        self.bidirectional_span, self._side = layout.max_tokens, config.vision_config.image_size
        self._processor = processing.Gemma3ImageProcessorPil(**copy.deepcopy(layout.settings))
        tower = AutoModel.from_config(config.vision_config)
        self.modules = tower, modeling.Gemma3MultiModalProjector(config)

    def encode(self, image: Media, runs: list[int]) -> Iterator[Tensor]:
        batch = self._processor([decode(image.data)], return_tensors="pt")
        yield self._embed(batch["pixel_values"])

    def profile_run(self, tokens: int) -> None:
        self._embed(torch.zeros(1, 3, self._side, self._side))

    def _embed(self, pixels: Tensor) -> Tensor:
        tower, projector = self.modules
        return projector(tower(pixels.to(**self._where)).last_hidden_state)[0]


class Gemma4Encoder(Encoder):
    def __init__(self, config: Any, layout: Gemma4Layout, placement: TowerPlacement) -> None:
        # Each family is slow to import.
        from transformers.models.gemma4 import image_processing_pil_gemma4 as processing
        from transformers.models.gemma4 import modeling_gemma4 as modeling

        super().__init__(placement)
        self._layout, self._shape = layout, config.vision_config
        if layout.cell != self._shape.patch_size * self._shape.pooling_kernel_size:
            raise ValueError(
                "the processor's patch_size and pooling_kernel_size are not the tower's"
            )
        self.bidirectional_span = layout.max_tokens * layout.bidirectional
        self._processor = processing.Gemma4ImageProcessorPil(**copy.deepcopy(layout.settings))
        tower = modeling.Gemma4VisionModel._from_config(self._shape)
        self.modules = tower, modeling.Gemma4MultimodalEmbedder(self._shape, config.text_config)

    def encode(self, image: Media, runs: list[int]) -> Iterator[Tensor]:
        assert image.grid
        height, width = (cells * self._layout.cell for cells in image.grid)
        yield self._embed(decode(image.data).resize((width, height), self._processor.resample))

    def profile_run(self, tokens: int) -> None:
        cell = self._layout.cell
        self._embed(Image.new("RGB", (min(tokens, self._layout.max_tokens) * cell, cell)))

    def _embed(self, pixels: Image.Image) -> Tensor:
        """The processor pads the patches to the whole budget, and the tower is spared that."""
        batch = self._processor([pixels], do_resize=False, return_tensors="pt")
        count = pixels.width * pixels.height // self._shape.patch_size**2
        patches, places = (
            batch[name][:, :count].to(self._where["device"])
            for name in ("pixel_values", "image_position_ids")
        )
        tower, embedder = self.modules
        return embedder(tower(patches, places).last_hidden_state)


_ENCODERS: dict[type[ImageLayout], Callable[[Any, Any, TowerPlacement], Encoder]] = {
    Idefics3Layout: Idefics3Encoder,
    QwenLayout: QwenEncoder,
    Gemma3Layout: Gemma3Encoder,
    Gemma4Layout: Gemma4Encoder,
}


def encoder_of(config: ModelConfig, placement: TowerPlacement) -> Encoder:
    layout = layout_of(config)
    try:
        parsed = CONFIG_MAPPING[config.fields["model_type"]].from_dict(config.for_transformers())
        with without_weights():
            return _ENCODERS[type(layout)](parsed, layout, placement)
    except Exception as error:  # transformers checks a config with errors of many kinds
        cause = " ".join(str(error).split())
        raise config.refusal(f"the vision tower cannot be built: {cause}") from None
