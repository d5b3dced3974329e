"""Which of a machine's GPUs a replica takes. This runs in its core."""

import msgspec
import torch

from engine import messages as m
from engine.errors import EngineError


def with_own_devices(start: m.Start) -> m.Start:
    """Replicas take theirs in order, from the one that `device` names. Ray shows each its own."""
    config, index = start.config, start.replica.index
    wanted = config.device == "auto" and torch.cuda.is_available() and config.kernels != "cpu"
    if start.replica.placement or not index or not (wanted or config.device.startswith("cuda")):
        return start
    first = int(config.device.partition(":")[2] or 0) + index * config.devices_per_replica
    if (needed := first + config.devices_per_replica) > (count := torch.cuda.device_count()):
        raise EngineError(
            f"dp: replica {index} needs {needed} CUDA devices, and torch sees {count}"
        )
    config = msgspec.structs.replace(config, device=f"cuda:{first}")
    return msgspec.structs.replace(start, config=config)
