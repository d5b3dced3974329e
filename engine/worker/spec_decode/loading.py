"""Building the proposer that the `speculate` setting names."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import msgspec

from engine.config import EngineConfig
from engine.errors import EngineError
from engine.models.config import ModelConfig, read_config
from engine.models.decoder import Decoder
from engine.models.families import FAMILIES
from engine.models.files import is_gguf, locate, read_json
from engine.models.model import Model
from engine.models.quantization import Quantizer
from engine.models.shard import UNSHARDED
from engine.models.weight_loader import WeightLoader
from engine.worker.cache_layout import CacheLayout, choose_layout
from engine.worker.devices.device import Device
from engine.worker.input_batch import BatchLimits
from engine.worker.model_loader import ModelBundle, ModelLoader
from engine.worker.model_runner import RunnerConfig
from engine.worker.spec_decode import gemma4_assistant
from engine.worker.spec_decode.assistant_proposer import AssistantFollower, AssistantProposer
from engine.worker.spec_decode.draft_model import DraftModelProposer
from engine.worker.spec_decode.eagle import EagleHead, is_eagle, parse_eagle_config
from engine.worker.spec_decode.head import DraftHead
from engine.worker.spec_decode.head_proposer import HeadProposer
from engine.worker.spec_decode.hidden_states import HiddenStateTap
from engine.worker.spec_decode.mtp import MtpHead, count_modules
from engine.worker.spec_decode.ngram import NgramProposer
from engine.worker.spec_decode.proposer import MAX_DRAFT_TOKENS, Proposer
from engine.worker.spec_decode.ranks import OnAnotherRank, is_drafting_rank
from engine.worker.spec_decode.recurrent_draft_model import SNAPSHOTS, RecurrentDraftProposer
from engine.worker.spec_decode.torch_file import open_torch_file
from engine.worker.state_slots import MAX_STATE_DRAFTS
from engine_kernels.weights import Matrix

_MAX_MEMORY_SHARE = 1 / 16

Loaded = tuple[Proposer, ModelBundle]


def load_proposer(
    settings: EngineConfig, main: ModelBundle, device: Device, limits: BatchLimits
) -> tuple[Proposer | None, ModelBundle]:
    """The proposer, and the target model, which a head wraps. Its checkpoint must still be open.

    Every rank must call this.
    """
    generates = main.config.task == "generate"
    if settings.speculate == "off":
        return None, main
    if settings.speculate == "auto":  # only where it changes no bit, and is known to cost little
        exact = device.ops.batch_invariant and main.model.batch_invariant
        suits = exact and generates and settings.devices_per_replica == 1
        return NgramProposer() if suits else None, main
    if not generates:
        raise EngineError("speculate must be off for a model that does not generate")
    proposer, problem = None, None
    try:
        proposer, main = _ProposerLoader(settings, main, device, limits).load()
    except EngineError as error:
        problem = f"speculate {settings.speculate!r}: {error}"
    if problems := list(filter(None, main.loader.shard.all_gather_object(problem, str | None))):
        raise EngineError(problems[0])
    return proposer, main


def with_room_for_drafts(limits: BatchLimits, device: Device, has_state: bool) -> BatchLimits:
    """Raise a small `max_num_seqs`, since each draft token takes a sequence's row."""
    if has_state:
        return replace(limits, max_sequences=limits.max_sequences + MAX_STATE_DRAFTS)
    wanted = limits.max_sequences * (1 + MAX_DRAFT_TOKENS)
    rows = min(wanted, device.default_max_sequences, limits.max_tokens)
    return replace(limits, max_sequences=max(limits.max_sequences, rows))


@dataclass(frozen=True)
class _ProposerLoader:
    """The drafting rank loads the drafter. The others keep hidden states as it does.

    Only the layers of Gemma 4's assistant are split among ranks.
    """

    settings: EngineConfig
    main: ModelBundle
    device: Device
    limits: BatchLimits

    def load(self) -> Loaded:
        settings = self.settings
        if settings.speculate == "ngram":
            return NgramProposer() if self._drafts else OnAnotherRank(), self.main
        if settings.speculate == "mtp":
            return self._mtp()
        needs_weights = self._drafts and settings.load_format != "dummy"
        config = read_config(locate(settings.speculate, needs_weights, None, settings.download_dir))
        if config.fields.get("model_type") == gemma4_assistant.MODEL_TYPE:
            return self._assistant(config)
        if is_eagle(config):
            return self._eagle(config)
        return self._draft_model(config) if self._drafts else OnAnotherRank(), self.main

    @property
    def _drafts(self) -> bool:
        return is_drafting_rank(self.main.loader.shard)

    @property
    def _is_split(self) -> bool:
        return self.main.loader.shard.world_size > 1

    @property
    def _decoder(self) -> Decoder:
        if not isinstance(self.main.model, Decoder):
            has_native = self.main.config.fields.get("model_type") in FAMILIES
            advice = "set model_impl to native" if has_native else "use ngram or a draft model"
            cause = "a head needs a native model, and this runs through transformers"
            raise EngineError(f"{cause}: {advice}")
        return self.main.model

    def _mtp(self) -> Loaded:
        main, arch = self.main, self._decoder.arch
        if arch.gemma4:
            raise EngineError("Gemma 4's head is published apart: name its assistant instead")
        if not (arch.mtp or main.config.text.get("num_nextn_predict_layers")):
            raise EngineError("it needs a model with num_nextn_predict_layers or mtp.* tensors")
        tap = HiddenStateTap(self._decoder, main.loader, self.limits.max_tokens)
        if not self._drafts:
            return OnAnotherRank(), main._replace(model=tap)
        # On one device, the first module's tensors are among the model's, and so in its keys.
        own = self._reopen_target()
        loaders = [own if self._is_split else main.loader] + [own] * (count_modules(arch, own) - 1)
        tables = self._target_embedding(own), self._target_output(own)
        head = MtpHead(self._decoder, loaders, *tables, self.limits.max_tokens)
        own.checkpoint.finish()
        return self._head_proposer(head, own, tap)

    def _eagle(self, config: ModelConfig) -> Loaded:
        main, rows = self.main, self.limits.max_tokens
        eagle = parse_eagle_config(config, self._decoder.arch, main.length)
        tap = HiddenStateTap(self._decoder, main.loader, rows, eagle.aux_layers)
        if not self._drafts:
            return OnAnotherRank(), main._replace(model=tap)
        own = self._open_head(config)
        tables = partial(self._target_embedding, own), partial(self._target_output, own)
        head = EagleHead(eagle, own, *tables, main.length, rows)
        _finish(own)
        return self._head_proposer(head, own, tap)

    def _assistant(self, config: ModelConfig) -> Loaded:
        tap = HiddenStateTap(self._decoder, self.main.loader, self.limits.max_tokens)
        main, shard = self.main._replace(model=tap), self.main.loader.shard
        if not shard.is_last_stage:
            return OnAnotherRank(), main
        own = self._open_head(config)
        layers = gemma4_assistant.AssistantLayers(config, own.sharded(shard), tap, main.length)
        if not self._drafts:
            own.checkpoint.skip("")
            own.checkpoint.finish()
            return AssistantFollower(layers), main
        assistant = gemma4_assistant.Gemma4Assistant(layers, own, self._target_embedding(own))
        _finish(own)
        return AssistantProposer(assistant, tap), main

    def _draft_model(self, config: ModelConfig) -> Proposer:
        if config.task != "generate":
            raise EngineError("it is not a model that generates")
        if not _same_vocabulary(config.folder, self.main.config.folder):
            raise EngineError("its tokenizer's vocabulary is not the model's")
        draft, limits = self._model_loader(config).open(), self.limits
        draft.loader.checkpoint.finish()
        sizes = draft.model.vocab_size, self.main.model.vocab_size
        folders = config.folder, self.main.config.folder
        if sizes[0] != sizes[1] and not all(map(_vocabulary, folders)):  # none were compared
            raise EngineError("its vocabulary has {} tokens, and the model's {}".format(*sizes))
        kind = DraftModelProposer
        if draft.model.state_layout().regions:
            kind, most = RecurrentDraftProposer, RecurrentDraftProposer.max_sequences
            limits = replace(limits, max_sequences=min(limits.max_sequences, most))
        prefill_tokens = self.device.default_max_tokens // 8
        limits = replace(
            limits,
            max_model_len=min(limits.max_model_len, draft.length),
            max_tokens=kind.max_decode_tokens * limits.max_sequences + prefill_tokens,
        )
        return kind(draft, self._runner_config(draft.model, limits), self.main.model.vocab_size)

    def _head_proposer(self, head: DraftHead, loader: WeightLoader, tap: HiddenStateTap) -> Loaded:
        bundle = ModelBundle(self.main.config, head, loader, self.main.length, "")
        config = self._runner_config(head, self.limits)
        return HeadProposer(bundle, tap, config), self.main._replace(model=tap)

    def _model_loader(self, config: ModelConfig) -> ModelLoader:
        """For a drafter that has files of its own."""
        settings = msgspec.structs.replace(
            self.settings,
            max_model_len=None,
            quantization=self.settings.speculate_quantization,
            quantize_activations=False,
            compile=False,
            model_impl="auto",
            language_model_only=True,
            load_format="dummy" if self.settings.load_format == "dummy" else "auto",
        )
        is_stored = bool(settings.has_disk or settings.remote_cache)
        room = self.device.free_memory()
        return ModelLoader(settings, config, self.device.ops, room, hashed=is_stored)

    def _open_head(self, config: ModelConfig) -> WeightLoader:
        settings = self.settings
        if settings.load_format == "dummy" or any(config.folder.glob("model*.safetensors")):
            return self._model_loader(config).weight_loader(0)
        checkpoint = open_torch_file(settings.speculate, config.folder, settings.download_dir)
        published = config.fields.get("quantization_config")
        quantizer = Quantizer(settings.speculate_quantization, published)
        return WeightLoader(self.device.ops, checkpoint, quantizer)

    def _reopen_target(self) -> WeightLoader:
        """What is read through this is whole, and stays out of the model's own keys."""
        loader = ModelLoader(self.settings, self.main.config, self.device.ops, 0).weight_loader(0)
        loader.checkpoint.skip("")
        return loader

    def _target_embedding(self, owner: WeightLoader) -> Matrix:
        if self._is_split and not self.main.loader.shard.has_own_requests:
            return self._copy_table(self._decoder.embedding_module, owner)
        return self._decoder.embedding

    def _target_output(self, owner: WeightLoader) -> Matrix:
        if self.main.loader.shard.tp_size > 1:
            return self._copy_table(self._decoder.head_module, owner)
        return self._decoder.head

    def _copy_table(self, module: str, owner: WeightLoader) -> Matrix:
        """For one that this rank lacks, or has only a part of. It sleeps with `owner`'s weights."""
        source = self._reopen_target()
        table = source.matrix(module, self._decoder.vocab_size, self._decoder.hidden_size)
        source.checkpoint.finish()
        owner.weights += source.weights
        return table

    def _runner_config(self, model: Model, limits: BatchLimits) -> RunnerConfig:
        """Give the drafter pages for as many tokens as the target, within a memory limit."""
        layout = CacheLayout.unsplit(model.layout(limits.page_size))
        if model.state_layout().regions:
            layout = choose_layout(model, UNSHARDED, limits.page_size, limits.max_model_len)
        own, theirs = layout.device_page_bytes, self.main.model.layout(limits.page_size).page_bytes
        room = self.device.free_memory() * min(own / (own + theirs), _MAX_MEMORY_SHARE)
        tokens = self.settings.device_cache_tokens or limits.max_sequences * limits.max_model_len
        snapshots = SNAPSHOTS * layout.snapshot_pages * limits.max_sequences
        page_count = max(1, min(int(room // own), -(-tokens // limits.page_size) + snapshots))
        return RunnerConfig(self.settings, self.device, limits, page_count, layout, is_drafter=True)


def _finish(loader: WeightLoader) -> None:
    loader.finish()
    loader.checkpoint.finish()


def _same_vocabulary(first: Path, second: Path) -> bool:
    """Without added tokens, which a base model and its chat model may name differently."""
    ours, theirs = sorted(map(_vocabulary, (first, second)), key=len)
    if isinstance(ours, dict) and isinstance(theirs, dict) and (is_gguf(first) or is_gguf(second)):
        return ours.items() <= theirs.items()  # a tokenizer.json lists some added tokens there too
    return not ours or ours == theirs


def _vocabulary(folder: Path) -> dict[str, int] | list[object]:
    if is_gguf(folder):
        from engine.models.gguf.header import read_header  # slow to import
        from engine.models.gguf.tokenizer import ordinary_tokens

        return ordinary_tokens(read_header(folder))
    tokenizer = read_json(folder / "tokenizer.json", required=False)
    return tokenizer.get("model", {}).get("vocab") or {}
