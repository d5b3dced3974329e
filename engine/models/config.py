"""A model's config.json, with the operator's overrides."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engine.errors import EngineError
from engine.models.files import read_json

Json = dict[str, Any]
Task = Literal["generate", "embed", "score"]

_INNER = "text_config", "rope_parameters", "rope_scaling", "full_attention"
_OF_THE_WHOLE = "model_type", "architectures", "dtype", "torch_dtype", "tie_word_embeddings"


@dataclass(frozen=True)
class ModelConfig:
    folder: Path
    fields: Json

    @property
    def text(self) -> Json:
        """The language model's fields, which a vision model keeps one level down."""
        return self.fields | (self.fields.get("text_config") or {})

    @property
    def dtype(self) -> str:
        """What the weights were saved as, if the config says."""
        return self.fields.get("dtype") or self.fields.get("torch_dtype") or ""

    @property
    def task(self) -> Task:
        name = str((self.fields.get("architectures") or [""])[0])
        if name.endswith("ForSequenceClassification"):
            return "score"
        return "embed" if name.endswith("Model") and "LMHead" not in name else "generate"

    @property
    def labels(self) -> list[str]:
        """What a scoring head's outputs mean."""
        if self.task != "score":
            return []
        named = self.fields.get("id2label") or {}
        count = len(named) or self.fields.get("num_labels", 2)
        return [str(named.get(str(index), f"LABEL_{index}")) for index in range(count)]

    def for_transformers(self) -> Json:
        """A copy that it may change, with no word of quantization, which is our loader's job."""
        return copy.deepcopy({k: v for k, v in self.fields.items() if k != "quantization_config"})

    def refusal(self, reason: object) -> EngineError:
        return EngineError(f"{self.folder / 'config.json'}: {reason}")


def read_config(folder: Path, overrides: Json | None = None) -> ModelConfig:
    fields = _overridden(read_json(folder / "config.json"), overrides or {})
    _check_heard(fields, overrides or {})
    return ModelConfig(folder, fields)


def _overridden(fields: Json, overrides: Json) -> Json:
    """A mapping is merged into the one that it overrides, and any other value replaces it."""
    merged = dict(fields)
    for name, value in overrides.items():
        both = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _overridden(fields[name], value) if both else value
    return merged


def _check_heard(fields: Json, overrides: Json) -> None:
    """Refuse an override that would count for nothing, since a field elsewhere outranks it."""
    for name, value in overrides.items():
        for place, inner in _inner_parts(fields):
            if name not in _OF_THE_WHOLE and inner.get(name, value) != value:
                raise EngineError(f"hf_overrides: this config has {name} in {place}: set it there")
    if overrides.get("rope_parameters") and fields.get("rope_scaling"):
        raise EngineError("hf_overrides: this config has rope_scaling, and not rope_parameters")
    if isinstance(text := overrides.get("text_config"), dict):
        _check_heard(fields["text_config"], text)


def _inner_parts(fields: Json) -> Iterator[tuple[str, Json]]:
    for name in _INNER:
        if isinstance(inner := fields.get(name), dict):
            yield name, inner
            yield from ((f"{name}.{place}", part) for place, part in _inner_parts(inner))
