"""Reading weights that were published quantized, and quantizing others as they are read."""

import copy
from collections.abc import Iterable
from typing import Self

from torch import Tensor

from engine.errors import EngineError
from engine.models.checkpoint import Checkpoint
from engine.models.quantization import rounding
from engine.models.quantization.compressed import CompressedTensors
from engine.models.quantization.plan import Plan
from engine.models.quantization.published import Awq, Fp8, Gptq, Published, parse
from engine_kernels.weights import Weight

_METHODS: dict[str, type[Published]] = {
    "awq": Awq,
    "gptq": Gptq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
}


class Quantizer:
    """`published` is config.json's `quantization_config`, and `setting` is `--quantization`."""

    def __init__(self, checkpoint: Checkpoint, published: dict | None, setting: str | None) -> None:
        self._checkpoint = checkpoint
        self._published = _published(published, setting) if published else None
        self._plan = Plan.of(setting) if setting and not published else None
        self._stored: list[str] = []
        self.modules: list[str] = []
        """Those that a plan has been asked about."""

    @property
    def identity(self) -> str:
        """All that changes the numbers, besides the checkpoint's tensors."""
        if self._published:
            return self._published.identity
        return f"rounding {rounding.VERSION}: {self._plan.identity}" if self._plan else ""

    def over(self, checkpoint: Checkpoint) -> Self:
        """For an update. It keeps the plan, whatever has since become of the plan's file."""
        other = copy.copy(self)
        other._checkpoint, other._stored, other.modules = checkpoint, [], []
        return other

    def read(self, module: str, outputs: int, inputs: int) -> Weight:
        if self._published and self._published.stores(self._checkpoint, module):
            self._stored.append(module)
            return self._published.read(self._checkpoint, module, outputs, inputs)
        return self.shrink(module, self._checkpoint.take(f"{module}.weight", outputs, inputs))

    def shrink(self, module: str, weight: Tensor) -> Weight:
        """Quantize a weight of `module`, if that was asked for."""
        self.modules.append(module)
        name = self._plan.choose(module) if self._plan else "none"
        if name == "none":
            return weight
        quantized = rounding.METHODS[name](weight)
        if not quantized.scales.isfinite().all():
            raise EngineError(f"{module} has weights that are too large for {name}, or not numbers")
        return quantized

    def finish(self, elsewhere: Iterable[str] = ()) -> None:
        """Call this when the model has taken its tensors, and before the checkpoint finishes.

        `elsewhere` are the `modules` of the devices that have the rest of the model.
        """
        if self._plan:
            for module in elsewhere:
                self._plan.choose(module)
            self._plan.finish()
        if self._published:
            self._published.finish(self._checkpoint, self._stored)


def _published(config: dict, setting: str | None) -> Published:
    method = config.get("quant_method") if isinstance(config, dict) else None
    if not isinstance(method, str) or method not in _METHODS:
        raise EngineError(
            f"the checkpoint's quant_method {method!r} is not one of {', '.join(_METHODS)}"
        )
    if setting and setting != method:
        raise EngineError(
            f"--quantization {setting} cannot apply: the checkpoint is already in {method}"
        )
    return parse(config, _METHODS[method])
