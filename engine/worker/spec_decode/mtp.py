"""The multi-token-prediction head that a checkpoint brings."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from engine.models.architecture import Architecture
from engine.models.decoder import Decoder
from engine.models.decoder_layer import DecoderLayer
from engine.models.layout import PageLayout
from engine.models.mixer import RopeTable
from engine.models.model import Regions
from engine.models.weight_loader import WeightLoader
from engine.worker.spec_decode.head import DraftHead
from engine_kernels.weights import Matrix


class MtpNames(NamedTuple):
    """The parts of one MTP module in the checkpoint."""

    norms: list[str]
    """Those of the embedding, of the hidden state, and of the result."""
    join: str
    layers: dict[int, str]
    """By their indices, which count on from the model's last."""

    @classmethod
    def of(cls, arch: Architecture, module: int) -> "MtpNames":
        first = arch.num_hidden_layers
        if arch.mtp == "qwen":
            norms = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
            return cls(norms, "mtp.fc", {first + module: f"mtp.layers.{module}"})
        if arch.mtp == "nemotron":
            count = len(arch.mixer_only_layers + arch.mlp_only_layers) - first
            layers, last = [f"mtp.layers.{index}" for index in range(count)], "final_layernorm"
        else:
            layers, last = [f"{arch.prefix}layers.{first + module}"], "shared_head.norm"
        norms = [f"{layers[0]}.enorm", f"{layers[0]}.hnorm", f"{layers[-1]}.{last}"]
        return cls(norms, f"{layers[0]}.eh_proj", dict(enumerate(layers, first + module)))


def count_modules(arch: Architecture, loader: WeightLoader) -> int:
    """Nemotron has one module of several layers. A config may count more than were saved."""
    count = 1
    while arch.mtp != "nemotron":
        (layer,) = MtpNames.of(arch, count).layers.values()
        if f"{layer}.input_layernorm.weight" not in loader.checkpoint:
            break
        count += 1
    return count


class _Module:
    def __init__(self, arch: Architecture, loader: WeightLoader, index: int) -> None:
        width, names = arch.hidden_size, MtpNames.of(arch, index)
        self.norms = [loader.vector(f"{n}.weight", width, arch.norm_offset) for n in names.norms]
        self.join = loader.matrix(names.join, width, 2 * width)
        self.layers = [DecoderLayer(arch, loader, *layer) for layer in names.layers.items()]


class MtpHead(DraftHead):
    """It has a module for each of `loaders`.

    Its `embedding` and `output` are the model's own, of which the checkpoint may hold copies.
    """

    def __init__(
        self,
        decoder: Decoder,
        loaders: Sequence[WeightLoader],
        embedding: Matrix,
        output: Matrix,
        max_tokens: int,
    ) -> None:
        arch = decoder.arch
        super().__init__(loaders[0].ops, arch.hidden_size, max_tokens)
        self.vocab_size, self._eps = arch.vocab_size, arch.rms_norm_eps
        self._embedding, self._output, self._rope_table = embedding, output, decoder.rope_tables[0]
        self._modules = [_Module(arch, loader, index) for index, loader in enumerate(loaders)]
        self.num_modules, self.capturable = len(loaders), len(loaders) == 1

    def layout(self, page_size: int) -> PageLayout:
        layers = (layer for module in self._modules for layer in module.layers)
        return PageLayout(tuple(r for layer in layers for r in layer.page_regions(page_size)))

    def _predict(
        self, tokens: Tensor, states: Tensor, regions: Regions, rope: RopeTable
    ) -> tuple[Tensor, Tensor]:
        ops, eps, module = self._ops, self._eps, self._modules[self.module]
        embedding_norm, hidden_norm, last_norm = module.norms
        embedded = ops.rms_norm(ops.embed(self._embedding, tokens), embedding_norm, eps)
        pairs = self._side_by_side(embedded, ops.rms_norm(states, hidden_norm, eps))
        residual, hidden = ops.linear(pairs, module.join), None
        for layer in module.layers:
            residual, hidden = layer(residual, hidden, regions, rope, None)
        final = ops.rms_norm(residual, last_norm, eps, add=hidden)
        return final, final
