"""Which format each module gets when it is quantized at load."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Self

from engine.errors import EngineError
from engine.models.files import read_json
from engine.models.quantization.rounding import METHODS

_FORMATS = (*METHODS, "none")
_TABLES = ("embed_tokens", "lm_head")


class Plan:
    def __init__(self, default: str, modules: dict[str, str]) -> None:
        self._default, self._modules = default, modules
        self._unused = list(modules)

    @classmethod
    def of(cls, setting: str) -> Self:
        """From a format's name, or from the path of a file that mixes them."""
        if setting in _FORMATS:
            return cls(setting, {})
        path = Path(setting).expanduser()
        if not path.is_file():
            raise EngineError(
                f"--quantization {setting!r} is not a file, nor one of {', '.join(METHODS)}"
            )
        content = read_json(path)
        default, modules = content.pop("default", "none"), content.pop("modules", {})
        if content:
            raise EngineError(f"{path} has {min(content)!r}, but takes only default and modules")
        if not isinstance(modules, dict):
            raise EngineError(f"in {path}, modules must map patterns to formats")
        for name in (default, *modules.values()):
            if name not in _FORMATS:
                raise EngineError(f"in {path}, {name!r} is not one of {', '.join(_FORMATS)}")
        return cls(default, modules)

    def __bool__(self) -> bool:
        return self._default != "none" or bool(self._modules)

    @property
    def identity(self) -> str:
        return json.dumps([self._default, self._modules])

    def choose(self, module: str) -> str:
        for pattern, name in self._modules.items():
            if fnmatchcase(module, pattern):
                if pattern in self._unused:
                    self._unused.remove(pattern)
                return name
        if self._default != "none" and module.endswith(_TABLES):
            return "int8-group"  # their rows have outliers, and errors go straight into the logits
        return self._default

    def finish(self) -> None:
        if self._unused:
            raise EngineError(
                f"the quantization pattern {self._unused[0]!r} is the first match for no module"
            )
