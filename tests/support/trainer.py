"""The trainer's side of a broadcast. GLOO_SOCKET_IFNAME must be `lo`, in the core too."""

import asyncio
import tempfile

import torch.distributed as dist

from engine import Broadcast


def send(store, tensors, receivers):
    group = dist.ProcessGroupGloo(store, 0, 1 + receivers)
    for tensor in tensors.values():
        group.broadcast(tensor, 0).wait()


def listed(tensors):
    return [(name, str(tensor.dtype), tensor.shape) for name, tensor in tensors.items()]


async def broadcast(engine, tensors, receivers=1):
    """They meet in a file, since a `TCPStore` asks the name server even about loopback."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/store"
        await asyncio.gather(
            engine.update_weights(Broadcast(init_method=f"file://{path}", tensors=listed(tensors))),
            asyncio.to_thread(lambda: send(dist.FileStore(path), tensors, receivers)),
        )
