"""Splitting a transformers model into `--pp` stages.

Every stage runs the model's whole forward pass, in which the layers of other stages do nothing.
The layer just before its own returns what the previous stage sends.
"""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from engine.models.shard import Shard
from engine.models.transformers_backend.meta_model import UnsupportedModel
from engine.models.transformers_backend.opaque import OpaqueCall
from engine_kernels.ops import Ops


class _Output(msgspec.Struct):
    """What a module returned on the stage that has it."""

    shape: list[int] = []
    values: bytes = b""
    tuple_length: int = 0
    refusal: str = ""


def find_layers(body: Any) -> nn.ModuleList:
    """The list that `base_model_pp_plan` names, or else the one with a module for each layer."""
    lists = {n: child for n, child in body.named_children() if isinstance(child, nn.ModuleList)}
    count = getattr(body.config, "num_hidden_layers", None)
    planned = [lists[name] for name in body.config.base_model_pp_plan or () if name in lists]
    found = planned or [each for each in lists.values() if len(each) == count]
    if len(found) != 1:
        raise UnsupportedModel("its layers are not in one list, so tp and pp must be 1")
    return found[0]


class Pipeline:
    def __init__(self, root: Any, shard: Shard, ops: Ops) -> None:
        self._shard, self._ops = shard, ops
        self.remote: list[nn.Module] = []
        """The modules whose weights only other stages hold."""
        self.num_layers: int = getattr(root.config, "num_hidden_layers", 1)
        self._as_whole, self._tuple_length = False, 0
        self._send, self._receive = OpaqueCall(self._send_now), OpaqueCall(self._receive_now)
        if not (shard.is_first_stage and shard.is_last_stage):
            self._split(root)

    @contextmanager
    def as_whole(self) -> Iterator[None]:
        """Give all stages every layer's output, so that each sees what one device would.

        The first pass must be such a one, since it learns the form in which layers return.
        """
        self._as_whole = True
        try:
            yield
        finally:
            self._as_whole = False

    def _split(self, root: Any) -> None:
        layers, table = find_layers(root.base_model.get_decoder()), root.get_input_embeddings()
        self._own = self._shard.layers(len(layers))
        self.num_layers = len(self._own)
        for index, layer in enumerate(layers):
            layer.forward = partial(self._layer, index, layer.forward)
        table.forward = partial(self._embed, table.forward, table.weight.shape[1])
        self.remote = [layer for index, layer in enumerate(layers) if index not in self._own]
        if not self._shard.is_first_stage:
            self.remote.append(table)
        if not self._shard.is_last_stage and (head := root.get_output_embeddings()):
            self.remote.append(head)

    def _embed(self, forward: Callable[[Tensor], Tensor], width: int, tokens: Tensor) -> Tensor:
        if self._shard.is_first_stage:
            x = forward(tokens)
        else:
            x = tokens.new_zeros(*tokens.shape, width, dtype=self._ops.activation_dtype)
        if self._as_whole:
            return self._share(_encode(x) if self._shard.is_first_stage else None)
        return x

    def _layer(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else kwargs["hidden_states"]
        if self._as_whole:
            own = _checked(forward, x, args, kwargs) if index in self._own else None
            x = self._share(own)
        elif index in self._own:
            x = forward(*args, **kwargs)
            x = x[0] if self._tuple_length else x
            if index == self._own[-1] and not self._shard.is_last_stage:
                x = self._send([x], [], [*x.shape], x.dtype)
        elif index == self._own.start - 1:
            x = self._receive([x], [], [*x.shape], self._ops.activation_dtype)
        return (x, *[None] * (self._tuple_length - 1)) if self._tuple_length else x

    def _send_now(self, x: Tensor) -> Tensor:
        self._shard.send(x.reshape(-1, x.shape[-1]).to(self._ops.activation_dtype), None)
        return x.clone()

    def _receive_now(self, like: Tensor) -> Tensor:
        return self._shard.receive(like.shape[:-1].numel(), like.shape[-1]).view(like.shape)

    def _share(self, own: _Output | None) -> Tensor:
        output = next(each for each in self._shard.all_gather_object(own, _Output | None) if each)
        if output.refusal:
            raise UnsupportedModel(f"{output.refusal}, so pp must be 1")
        self._tuple_length = output.tuple_length
        values = torch.frombuffer(bytearray(output.values), dtype=torch.float32)
        return values.view(output.shape).to(self._ops.device, self._ops.activation_dtype)


def _checked(forward: Callable[..., Any], x: Tensor, args: Any, kwargs: Any) -> _Output:
    """Run a layer, which may give later layers nothing but its hidden states."""
    arguments = (*args, *kwargs.values())
    containers = [each for each in arguments if isinstance(each, MutableMapping | list)]
    sizes, result = list(map(len, containers)), forward(*args, **kwargs)
    y, *more = result if isinstance(result, tuple) else (result,)
    if sizes != list(map(len, containers)) or any(each is not None for each in more):
        return _Output(refusal="its layers pass on more than their hidden states")
    if y.shape != x.shape:
        return _Output(refusal="its layers change the shape of the hidden states")
    return _encode(y, len(result) if isinstance(result, tuple) else 0)


def _encode(x: Tensor, tuple_length: int = 0) -> _Output:
    return _Output([*x.shape], x.float().cpu().numpy().tobytes(), tuple_length)
