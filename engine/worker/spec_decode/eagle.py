"""EAGLE-3 heads, in the layouts of SafeAILab, SpecForge, ModelOpt and speculators."""

from collections.abc import Callable

import msgspec
import torch
from torch import Tensor

from engine.errors import EngineError
from engine.models import identity
from engine.models.architecture import Architecture, Positive
from engine.models.attention import Attention
from engine.models.checkpoint import Checkpoint
from engine.models.config import ModelConfig
from engine.models.decoder_layer import DecoderLayer
from engine.models.families import parse_config
from engine.models.layout import PageLayout
from engine.models.mixer import RopeTable
from engine.models.mlp import Mlp
from engine.models.model import Regions
from engine.models.weight_loader import WeightLoader
from engine.validation import checked
from engine.worker.spec_decode.head import DraftHead
from engine_kernels.weights import Matrix

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


class EagleConfig(msgspec.Struct, frozen=True):
    arch: Architecture
    aux_layers: list[int]
    """The served model's layers whose inputs it reads. One past the last is that layer's output."""
    target_hidden_size: Positive
    draft_vocab_size: Positive
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    """It drafts on from its normalized output."""


def is_eagle(config: ModelConfig) -> bool:
    fields = config.fields
    named = "eagle" in str(fields.get("architectures")).lower()
    return named or bool(fields.keys() & {"draft_vocab_size", "speculators_model_type"})


def parse_eagle_config(config: ModelConfig, target: Architecture, length: int) -> EagleConfig:
    try:
        eagle = _parse(config, target.num_hidden_layers, length)
    except (ValueError, TypeError, AttributeError) as error:
        raise config.refusal(error) from None
    layers = target.num_hidden_layers
    if not all(0 <= layer <= layers for layer in eagle.aux_layers):
        raise EngineError(f"it reads layers {eagle.aux_layers}, and the model has {layers}")
    for name, own, theirs in (
        ("hidden_size", eagle.target_hidden_size, target.hidden_size),
        ("vocab_size", eagle.arch.vocab_size, target.vocab_size),
    ):
        if own != theirs:
            raise EngineError(f"it is for a model with a {name} of {own}, and this has {theirs}")
    return eagle


def _parse(config: ModelConfig, num_layers: int, length: int) -> EagleConfig:
    fields = {name: value for name, value in config.fields.items() if value is not None}
    nested, layer = fields.get("eagle_config", {}), fields.get("transformer_layer_config", fields)
    if (kind := fields.get("speculators_model_type", "eagle3")) != "eagle3":
        raise ValueError(f"speculators_model_type {kind!r} is not eagle3")
    if not nested.get("use_aux_hidden_state", True):
        raise ValueError("use_aux_hidden_state is false, so this is not an EAGLE-3 head")
    if layer.get("model_type") not in ("llama", "qwen3"):
        raise ValueError(f"a head's model_type must be llama or qwen3: {layer.get('model_type')!r}")
    arch, _ = parse_config(config, layer, length)
    # speculators names layers by their inputs, and `eagle_config` by their outputs.
    listed = fields.get(_LAYER_IDS) or [index + 1 for index in nested.get(_LAYER_IDS) or ()]
    implied = {"target_hidden_size": arch.hidden_size, "draft_vocab_size": arch.vocab_size}
    implied["norm_before_residual"] = "speculators_model_type" in fields
    found = {"arch": arch, "aux_layers": listed or [2, num_layers // 2, num_layers - 3]}
    return checked(implied | nested | fields | found, EagleConfig)


class EagleHead(DraftHead):
    """If its checkpoint has no embedding or no output, it calls for the served model's."""

    def __init__(
        self,
        config: EagleConfig,
        loader: WeightLoader,
        target_embedding: Callable[[], Matrix],
        target_output: Callable[[], Matrix],
        length: int,
        max_tokens: int,
    ) -> None:
        arch, stored, width = config.arch, loader.checkpoint, config.arch.hidden_size
        super().__init__(loader.ops, width, max_tokens)
        self._config, self.vocab_size = config, config.draft_vocab_size
        self.identity = {"eagle": identity.of_struct(config)}
        self._load_fc(loader)
        first = "midlayer" if "midlayer.hidden_norm.weight" in stored else "layers.0"
        names = "input_layernorm", "hidden_norm", "post_attention_layernorm"
        self._norms = [loader.vector(f"{first}.{name}.weight", width) for name in names]
        self._attention = Attention(arch, loader, f"{first}.self_attn", 0, inputs=2 * width)
        self._mlp = Mlp(arch, loader, f"{first}.mlp", arch.intermediate_size)
        later = range(1, arch.num_hidden_layers)
        self._later_layers = [DecoderLayer(arch, loader, i, f"layers.{i}") for i in later]
        self._last_norm = loader.vector("norm.weight", width)
        # A head's config gives the context that it was trained on, and not a limit.
        self._rope_table = arch.rope.table(length, arch.head_dim).to(self._ops.device)

        is_as_wide = width == config.target_hidden_size
        if _has(stored, "embed_tokens") or not is_as_wide:
            self._embedding = loader.matrix("embed_tokens", arch.vocab_size, width)
        else:
            self._embedding = target_embedding()
        if _has(stored, "lm_head") or not is_as_wide or self.vocab_size != arch.vocab_size:
            self._output = loader.matrix("lm_head", self.vocab_size, width)
        else:
            self._output = target_output()
        self._target_tokens = _target_tokens(stored, self.vocab_size, arch.vocab_size)

    def layout(self, page_size: int) -> PageLayout:
        layers: list[Attention | DecoderLayer] = [self._attention, *self._later_layers]
        return PageLayout(tuple(r for layer in layers for r in layer.page_regions(page_size)))

    def read_states(self, tapped: Tensor) -> Tensor:
        ops, eps = self._ops, self._config.arch.rms_norm_eps
        if self._input_norm is not None:
            tapped = ops.rms_norm(tapped, self._input_norm, eps)
        if self._fc_norms:
            parts = zip(tapped.chunk(len(self._fc_norms), 1), self._fc_norms, strict=True)
            tapped = torch.cat([ops.rms_norm(part, norm, eps) for part, norm in parts], 1)
        return ops.linear(tapped, self._fc)

    def target_token(self, token: int) -> int:
        return self._target_tokens[token]

    def _load_fc(self, loader: WeightLoader) -> None:
        config, self._input_norm = self._config, None
        count, width = len(config.aux_layers), config.target_hidden_size
        self._fc = loader.matrix("fc", self.hidden_size, count * width)
        if config.norm_before_fc:
            self._input_norm = loader.vector("input_norm.weight", count * width)
        normed = range(count * config.fc_norm)
        self._fc_norms = [loader.vector(f"fc_norm.{index}.weight", width) for index in normed]

    def _predict(
        self, tokens: Tensor, states: Tensor, regions: Regions, rope: RopeTable
    ) -> tuple[Tensor, Tensor]:
        ops, config, eps = self._ops, self._config, self._config.arch.rms_norm_eps
        embedding_norm, hidden_norm, mlp_norm = self._norms
        embedded = ops.rms_norm(ops.embed(self._embedding, tokens), embedding_norm, eps)
        normed = ops.rms_norm(states, hidden_norm, eps)
        x = self._attention(self._side_by_side(embedded, normed), regions, rope, None)
        residual = normed if config.norm_before_residual else states
        x = ops.rms_norm(residual, mlp_norm, eps, add=self._attention.out(x, None))
        hidden = self._mlp(x, None)
        for layer in self._later_layers:
            residual, hidden = layer(residual, hidden, regions, rope, None)
        final = ops.rms_norm(residual, self._last_norm, eps, add=hidden)
        return final, final if config.norm_output else residual


def _has(checkpoint: Checkpoint, module: str) -> bool:
    return any(name.startswith(f"{module}.") for name in checkpoint.files)


def _target_tokens(checkpoint: Checkpoint, count: int, vocab_size: int) -> list[int]:
    """`d2t` has each draft token's distance from its id in the model. `t2d` serves training."""
    checkpoint.skip("t2d")
    tokens = torch.arange(count)
    if "d2t" in checkpoint or (checkpoint.files and count != vocab_size):
        tokens += checkpoint.take("d2t", count, dtypes=(torch.int64, torch.int32))
    if tokens.min() < 0 or tokens.max() >= vocab_size:
        raise EngineError("its d2t leads to tokens that are not in the model's vocabulary")
    return tokens.tolist()
