"""A model's config.json, with the operator's overrides."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from engine.errors import EngineError
from engine.models.files import read_json

Json = dict[str, Any]
Task = Literal["generate", "embed", "score"]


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

    def refusal(self, reason: object) -> EngineError:
        return EngineError(f"{self.folder / 'config.json'}: {reason}")


def read_config(folder: Path, overrides: Json | None = None) -> ModelConfig:
    return ModelConfig(folder, _overridden(read_json(folder / "config.json"), overrides or {}))


def _overridden(fields: Json, overrides: Json) -> Json:
    """A mapping is merged into the one that it overrides, and any other value replaces it."""
    merged = dict(fields)
    for name, value in overrides.items():
        both = isinstance(value, dict) and isinstance(fields.get(name), dict)
        merged[name] = _overridden(fields[name], value) if both else value
    return merged
