"""Collectives: torch.distributed's process groups, and how their members find each other."""

import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import AllgatherOptions, AllreduceOptions, AllToAllOptions

T = TypeVar("T")

LOOPBACK = "127.0.0.1"

# Long, since a rank may wait for another to load. The core and the supervisor catch real hangs.
_TIMEOUT = timedelta(days=1)


class RankSyncError(Exception):
    """The ranks' collectives no longer match, so the core must end.

    Not an EngineError, which would only fail one command while the ranks kept serving.
    """


class RelayedStore(dist.Store):
    """A rendezvous store copied on each rank. `publish` must reach every other's `set_local`.

    torch's own would open a port, and ask a name server about each address, even loopback.
    """

    def __init__(self, publish: Callable[[str, bytes], None]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False

    def set_local(self, key: str, value: bytes) -> None:
        with self._changed:
            self._entries[key] = value
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        value = value.encode() if isinstance(value, str) else value
        self.set_local(key, value)
        self._publish(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys))
        if not self.check(keys):
            raise RankSyncError("a rank stopped before all had met")

    def clone(self) -> "RelayedStore":
        return self


class Rendezvous(NamedTuple):
    """How one rank finds the others, and the address at which they reach it."""

    store: RelayedStore
    rank: int
    address: str


class ProcessGroup:
    """Some ranks, numbered from 0. Every member must make the same calls in the same order.

    On a GPU, a call is queued on the current stream, and may be captured.
    """

    def __init__(
        self, rendezvous: Rendezvous, purpose: str, members: Sequence[int], device: torch.device
    ) -> None:
        self.rank, self.size = members.index(rendezvous.rank), len(members)
        self._store = rendezvous.store  # torch does not keep the store's Python object alive
        self._on_cpu = device.type == "cpu"
        if self.size > 1:
            prefixed = dist.PrefixStore(f"{purpose} {members[0]}", rendezvous.store)
            connect = _gloo if self._on_cpu else _nccl
            self._backend = connect(prefixed, self.rank, self.size, rendezvous.address)

    def all_reduce(self, x: Tensor) -> None:
        """Sum in place. gloo's own order of addition would depend on a row's place in its batch."""
        if self._on_cpu:
            first, second, *rest = self.all_gather(x)
            torch.add(first, second, out=x)
            for part in rest:
                x += part
        else:
            whole = x.contiguous()
            self._call("allreduce", [whole], _on_current_stream(AllreduceOptions()))
            x.copy_(whole)

    def all_gather(self, x: Tensor) -> Tensor:
        """Every member's `x`, along a new first axis."""
        parts, options = x.new_empty(self.size, *x.shape), _on_current_stream(AllgatherOptions())
        self._call("_allgather_base", parts.view(-1), x.contiguous().view(-1), options)
        return parts

    def all_to_all(self, x: Tensor, sizes: list[int], into: Tensor, expected: list[int]) -> None:
        """Send each member its number of contiguous rows, and receive as many as `expected`."""
        options = _on_current_stream(AllToAllOptions())
        self._call("alltoall_base", into, x, expected, sizes, options)

    def send(self, x: Tensor, member: int) -> None:
        self._call("send", [x.contiguous().view(torch.uint8)], member, 0)

    def recv(self, x: Tensor, member: int) -> None:
        whole = x.contiguous()
        self._call("recv", [whole.view(torch.uint8)], member, 0)
        x.copy_(whole)

    def all_gather_object(self, value: T, kind: Any) -> list[T]:
        """Every member's `value`, in a group on the CPU. Nothing is pickled."""
        own = msgspec.msgpack.encode(value)
        sizes = self.all_gather(torch.tensor([len(own)])).flatten().tolist()
        padded = torch.frombuffer(bytearray(own.ljust(max(sizes))), dtype=torch.uint8)
        parts = zip(self.all_gather(padded).numpy(), sizes, strict=True)
        return [msgspec.msgpack.decode(part[:size].data, type=kind) for part, size in parts]

    def _call(self, operation: str, *arguments: object) -> None:
        try:
            if (work := getattr(self._backend, operation)(*arguments)) is not None:
                work.wait()
        except RuntimeError as error:
            raise RankSyncError(f"a rank could not be reached: {error}") from None


def _on_current_stream(options: Any) -> Any:
    """Or NCCL would use a stream of its own, with an event to get there and one to get back."""
    options.asyncOp = False
    return options


def _gloo(store: dist.Store, rank: int, size: int, address: str) -> Any:
    kind: Any = dist.ProcessGroupGloo
    options = kind._Options()  # the default would listen wherever the machine's name leads
    options._devices = [kind.create_device(hostname=address)]
    options._timeout, options._threads = _TIMEOUT, 1
    return kind(store, rank, size, options)


def _nccl(store: dist.Store, rank: int, size: int, address: str) -> Any:
    if address == LOOPBACK:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _TIMEOUT
    return dist.ProcessGroupNCCL(store, rank, size, options)
