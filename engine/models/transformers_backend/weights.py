"""Loading a transformers model's weights, and moving its matrix multiplications to our kernels."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from engine.errors import EngineError
from engine.models.linear import Linear
from engine.models.quantization.plan import TABLES
from engine.models.shard import Part, fused_rows
from engine.models.transformers_backend.empty_weights import load_tensor, replace
from engine.models.transformers_backend.experts import KernelExperts
from engine.models.transformers_backend.opaque import OpaqueCall, as_rows
from engine.models.transformers_backend.paged_attention import CONTEXT
from engine.models.transformers_backend.tensor_parallel import (
    TensorParallel,
    is_projection,
    sizes_of,
)
from engine.models.vision_families import WeightPrefixes
from engine.models.weight_loader import (
    Rows,
    WeightLoader,
    WeightSource,
    shard_weight,
    stack_experts,
)
from engine_kernels.weights import Matrix

_OLD_BUFFERS = r"\.(masked_bias|position_ids)$", r"\.(attn|attention)\.bias$"
_STACKING = ["MergeModulelist"], ["MergeModulelist", "Concatenate"]
_EXPERT = re.compile(r"(?<=\.)\d+(?=\.[^.]+$)")


class KernelLinear(Linear):
    """Replaces a linear module. Adapters call it `name`, and the checkpoint calls it `stored`."""

    def __init__(
        self, loader: WeightLoader, module: Any, name: str, stored: str, split: TensorParallel
    ) -> None:
        self.last_input_rows = 0
        self._stored, self._transposed = stored, isinstance(module, Conv1D)
        self._split, self._cut = split, split.cut_of(module)
        (self._size, width), (style, part) = sizes_of(module), self._cut
        inputs = part if style == "summed" else width
        order = None if style in ("whole", "summed") else fused_rows(part)
        super().__init__(loader, inputs, {name: self._size}, module.bias is not None, order)
        self._call = OpaqueCall(self._multiply)

    def forward(self, x: Tensor) -> Tensor:
        shape = [*x.shape[:-1], self._split.width(self._cut, self._size)]
        return self._call([x], [], shape, self._ops.activation_dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        if x.shape[-1] == self.input_range.total:
            x = x[..., self.input_range.span]
        context, rows = CONTEXT.get(), as_rows(x, self._ops)
        self.last_input_rows = len(rows)
        y = self._split.join(self._cut, self(rows, context.adapters if context else None))
        return y.contiguous().view(*x.shape[:-1], y.shape[-1])

    def _read_weight(self, source: WeightSource) -> Matrix:
        stored, inputs = self._stored, self.input_range
        if self._transposed:
            whole = source.checkpoint.take(f"{stored}.weight", inputs.total, self._size)
            weight = source.quantizer.quantize(stored, whole.T.contiguous())
        else:
            weight = source.weight(stored, self._size, inputs.total)
        if self._cut.style != "whole":
            weight = shard_weight({stored: weight}, inputs, self.output_order)
        return self._ops.pack(weight)

    def _read_bias(self, source: WeightSource) -> Tensor:
        bias = source.checkpoint.take(f"{self._stored}.bias", self._size)[self.output_order]
        bias = bias.to(self._ops.device, self._ops.activation_dtype, copy=True)
        return bias if self._adds_bias else bias.zero_()


class WeightProxy:
    """Replaces a weight, and sends `F.linear` and `F.embedding` on it to our kernels."""

    def __init__(self, loader: WeightLoader, table: tuple[Matrix, Part] | None = None) -> None:
        """`table` is this rank's rows of an embedding or a head, and which rows those are."""
        self.dtype, self.device = loader.ops.activation_dtype, loader.ops.device
        self._ops, self._shard, self._table = loader.ops, loader.shard, table

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Tensor:
        x, weight, *rest = args
        if function not in (F.embedding, F.linear) or weight._table is None:
            raise TypeError(f"{function.__name__} is given a weight outside its own module")
        ops, shard, (matrix, vocab) = weight._ops, weight._shard, weight._table
        if function is F.embedding:
            y = shard.embed(ops, matrix, vocab, x.flatten().int())
            return y.contiguous().view(*x.shape, matrix.inputs)
        bias = rest[0][vocab.span] if rest and rest[0] is not None else None
        y = shard.gather_logits(ops.linear(as_rows(x, ops), matrix, bias), vocab)
        return y.unflatten(0, x.shape[:-1])


class WeightFiller:
    """Matches the checkpoint's tensors to the model's parameters, and loads them."""

    def __init__(
        self, root: Any, loader: WeightLoader, names: WeightPrefixes | None, split: TensorParallel
    ) -> None:
        """`names` are given if the checkpoint holds a tower beside this model."""
        self._names, self._split = names, split
        self.projections: list[KernelLinear] = []
        self._root, self._loader, self._ops = root, loader, loader.ops
        self._params: dict[str, Tensor] = root.state_dict(keep_vars=True)
        self._stored: dict[str, str] = {}
        self._by_expert: defaultdict[str, dict[str, list[str]]] = defaultdict(dict)
        self._tables: dict[str, Matrix] = {}
        self._match_names()

    def fill(self, remote: list[nn.Module]) -> None:
        """`remote` are the modules of other pipeline stages, which get no weights."""
        root, absent = self._root, {inner for module in remote for inner in module.modules()}
        tables = root.get_input_embeddings(), root.get_output_embeddings()
        for name in self._params:
            if root.get_submodule(name.rpartition(".")[0]) in absent:
                self._source(name)  # Every rank must know what is tied.
                replace(root, name, WeightProxy(self._loader))
        for name, module in list(root.named_modules()):
            if module in absent:
                continue
            if any(module is table for table in tables) and module.weight.shape[1] % 16 == 0:
                self._table(name, module)
            elif is_projection(name, module):
                self._projection(name, module)
            elif _are_plain_experts(module):
                self._experts(name, module)
        exact = getattr(root, "_keep_in_fp32_modules_strict", None) or ()
        for name, old in root.state_dict(keep_vars=True).items():
            wide = old.dtype == torch.float32 or any(part in name for part in exact)
            dtype = torch.float32 if wide else self._ops.activation_dtype
            load_tensor(self._loader, root, name, self._source(name), dtype)
        root.to(self._ops.device)  # the buffers that it computed

    def _match_names(self) -> None:
        """Apply transformers' own rules, which rename old tensors and stack those of experts."""
        root, checkpoint = self._root, self._loader.checkpoint
        changes = get_model_conversion_mapping(root)
        renamings = [change for change in changes if isinstance(change, WeightRenaming)]
        converters = [change for change in changes if isinstance(change, WeightConverter)]
        spare = [*(root._keys_to_ignore_on_load_unexpected or ()), *_OLD_BUFFERS]
        spare += [r"^lm_head\.weight$"] * (root.get_output_embeddings() is None)
        for stored in sorted(checkpoint.files):
            if self._names and stored.startswith(self._names.tower):
                checkpoint.skip(stored)
                continue
            alone = self._names.of_decoder_alone(stored) if self._names else stored
            name, pattern = rename_source_key(
                alone, renamings, converters, root.base_model_prefix, self._params
            )
            if name not in self._params:
                if stored in self._params:
                    self._stored[stored] = stored
                elif any(re.search(ignored, stored) for ignored in spare):
                    checkpoint.skip(stored)
            elif pattern is None:
                self._stored[name] = stored
            elif stored.endswith(".weight"):
                converter = next(c for c in converters if pattern in c.source_patterns)
                if [type(op).__name__ for op in converter.operations] not in _STACKING:
                    raise EngineError(f"tensor {stored!r} needs a conversion that is not supported")
                parts = self._by_expert[name]
                parts |= {part: parts.get(part, []) for part in converter.source_patterns}
                parts[pattern].append(stored.removesuffix(".weight"))

    def _source(self, name: str) -> str:
        """The checkpoint's name for a parameter, or for one that it is tied to."""
        tied = [other for other, weight in self._params.items() if weight is self._params[name]]
        found = (self._stored[other] for other in (name, *tied) if other in self._stored)
        if (stored := next(found, tied[0])) != name and name not in self._stored:
            self._loader.tied[name] = stored
        return stored

    def _module_of(self, name: str) -> str:
        """The checkpoint's name for a module. If it is quantized, it may have no `weight`."""
        if f"{name}.bias" in self._stored:
            return self._stored[f"{name}.bias"].removesuffix(".bias")
        return self._source(f"{name}.weight").removesuffix(".weight")

    def _table(self, name: str, module: Any) -> None:
        stored = self._source(f"{name}.weight").removesuffix(".weight")
        count, width = module.weight.shape
        loader, vocab = self._loader, self._loader.shard.vocab(count)

        def unquantized(source: WeightSource) -> Matrix:
            weight = source.checkpoint.take(f"{stored}.weight", count, width)
            return self._ops.pack(weight[vocab.span])

        if stored not in self._tables:
            # A quantization plan would treat a table with an unusual name as a projection.
            self._tables[stored] = (
                loader.matrix(stored, count, width, fused_rows(vocab))
                if stored.endswith(TABLES)
                else loader.load(unquantized)
            )
        replace(module, "weight", WeightProxy(loader, (self._tables[stored], vocab)))

    def _projection(self, name: str, module: Any) -> None:
        projection = KernelLinear(self._loader, module, name, self._module_of(name), self._split)
        self.projections.append(projection)
        module.forward = projection.forward
        replace(module, "weight", WeightProxy(self._loader))
        replace(module, "bias", None if module.bias is None else WeightProxy(self._loader))

    def _experts(self, name: str, module: Any) -> None:
        experts = KernelExperts(self._loader, module, name, self._stack)
        for part in ("gate_up_proj", "down_proj"):
            replace(module, part, WeightProxy(self._loader))
        module.forward = experts.forward

    def _stack(
        self, name: str, ids: Sequence[int], inputs: Part, rows: Rows, source: WeightSource
    ) -> Matrix:
        count, outputs, _ = shape = self._params[name].shape
        if name not in self._by_expert:
            whole = source.checkpoint.take(stored := self._source(name), count, *shape[1:])
            each = ({stored: source.quantizer.quantize(stored, whole[index])} for index in ids)
            return self._ops.stack([shard_weight(weight, inputs, rows) for weight in each])
        # Ask for each part of every expert by name, so that a missing one is named in the error.
        parts = [_EXPERT.split(found[0]) for found in self._by_expert[name].values() if found]
        if len(parts) < len(self._by_expert[name]):
            raise EngineError(f"the checkpoint has only a part of {name!r}")
        weights = [
            source.joined({str(index).join(p): outputs // len(parts) for p in parts}, inputs, rows)
            for index in ids
        ]
        return stack_experts(self._ops, weights, name)


def _are_plain_experts(module: Any) -> bool:
    """transformers sets these on every module that holds a layer's experts."""
    unusual = "has_bias", "is_transposed", "has_post_expert_norm"
    return (
        getattr(module, "has_gate", False)
        and not any(getattr(module, flag, False) for flag in unusual)
        and not any(size % 16 for size in module.down_proj.shape[1:])
    )
