"""Reading `pytorch_model.bin`, which is all that the authors of EAGLE-3 publish."""

from pathlib import Path

import torch

from engine.errors import EngineError
from engine.models.checkpoint import Checkpoint, InMemory
from engine.models.files import path_of

_NAME = "pytorch_model.bin"


def open_torch_file(name: str, folder: Path, download_dir: str | None) -> Checkpoint:
    """`folder` has the other files of `name`, a folder or a hub id. No code in the file is run."""
    path = folder / _NAME
    try:
        if not path_of(name).is_dir():
            from huggingface_hub import hf_hub_download  # slow to import

            path = Path(hf_hub_download(name, _NAME, cache_dir=download_dir))
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise EngineError(f"no model.safetensors, and no readable {_NAME}: {cause}") from None
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise EngineError(f"{path} does not map names to tensors")
    checkpoint = InMemory({key: tensor.detach() for key, tensor in tensors.items()})
    checkpoint.files = dict.fromkeys(tensors, path)
    return checkpoint
