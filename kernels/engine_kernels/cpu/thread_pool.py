"""Running a list of kernel launches on several threads, without returning to Python.

A launch is a row of integers: a function, a number of items and the operands. Threads take items
from a shared counter, and none starts on a launch before all items of the last are done. Nothing
waits for a thread that holds no item, so one that the system has displaced costs little.
"""

import ctypes
import functools
import platform
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from engine_kernels.cpu.compiler import Pointer, compile_function, compile_kernel, inline
from engine_kernels.cpu.simd import F32, I32, I64, Typed

Operand = Tensor | int | float

_NUMBERS = {int, float}
_INTEGERS, _FLOATS = 27, 2
_WORDS = 2 + _INTEGERS + _FLOATS // 2
_LINK = bytes(8 * _WORDS)
"""A row with no function. Its second word will give the address of the rows that follow it."""
_END = 1  # in place of such an address

_TAKEN, _DONE = 0, 16  # the two counters lie in different cache lines
_SPINS_BEFORE_YIELD = 2000
_SUBMIT_BATCH = 8
_WAKE_TIMEOUT = 0.0005


def encode(kernel: Callable[..., None], items: int, operands: tuple[Any, ...]) -> bytes:
    """The launch that calls `kernel(item, *operands)` for each item. Floats come last."""
    kinds: Any = tuple([kind if (kind := type(o)) in _NUMBERS else o.dtype for o in operands])
    values = [o if type(o) in _NUMBERS else o.data_ptr() for o in operands]
    return _encoder(kernel, kinds)(items, *values)


@functools.cache
def _encoder(kernel: Any, kinds: tuple[Any, ...]) -> Callable[..., bytes]:
    floats = kinds.count(float)
    integers = len(kinds) - floats
    row = f"qq {integers}q {8 * (_INTEGERS - integers)}x {floats}f {4 * (_FLOATS - floats)}x"
    return functools.partial(struct.Struct(row).pack, compile_kernel(kernel, kinds).address)


class KernelThreadPool:
    """The calling thread and `threads - 1` others."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.others = ThreadPoolExecutor(max(threads - 1, 1), "kvtier-kernels")

    def run(self, launches: bytes) -> None:
        job = Job(self)
        job.add(launches)
        job.finish()


class Job:
    """Launches that the other threads start on while the caller is still writing later ones.

    Each thread keeps the job alive, so one that starts late finds nothing left to do.
    """

    def __init__(self, pool: KernelThreadPool) -> None:
        self._pool, self._work = pool, _native(_work, ctypes.CFUNCTYPE)
        self._counters = np.zeros(2 * _DONE, np.int64)
        self._parts: list[np.ndarray] = []
        self._latest: list[bytes] = []

    def add(self, launches: bytes) -> None:
        self._latest.append(launches)
        if len(self._latest) == _SUBMIT_BATCH:
            # A thread needs the GIL to start, and would not get it while the caller writes on.
            for started in self._submit():
                started.acquire(timeout=_WAKE_TIMEOUT)

    def finish(self) -> None:
        """Work on the calling thread too, until all launches are done."""
        self._submit()
        self._link_to(_END)
        self._join()

    def _submit(self) -> "list[threading.Lock]":
        """The first call wakes the other threads, and returns locks that they release on start."""
        part = np.frombuffer(bytearray().join([*self._latest, _LINK]), np.int64)
        self._latest.clear()
        if self._parts:
            self._link_to(part.ctypes.data)
        self._parts.append(part)
        locks = [threading.Lock() for _ in range(self._pool.threads - 1) if len(self._parts) == 1]
        for lock in locks:
            lock.acquire()
            self._pool.others.submit(self._join, lock.release)
        return locks

    def _link_to(self, address: int) -> None:
        _native(_publish, ctypes.PYFUNCTYPE)(self._parts[-1][1 - _WORDS :].ctypes.data, address)

    def _join(self, starting: Callable[[], None] = lambda: None) -> None:
        addresses = self._parts[0].ctypes.data, self._counters.ctypes.data
        starting()
        self._work(*addresses)


@functools.cache
def _native(function: Callable[[int, int], None], convention: Any) -> Any:
    """A CFUNCTYPE releases the GIL for the call, and a PYFUNCTYPE keeps it."""
    compiled = compile_function(function, types.void(types.int64, types.int64))
    call: Any = convention(None, ctypes.c_int64, ctypes.c_int64)(compiled.address)
    call.owner = compiled
    return call


def _publish(address: int, value: int) -> None:
    """Set a word that was zero. Whoever observes that also sees all that was written before."""
    _add(_words_at(address), value)


def _work(first_launch: int, first_counter: int) -> None:
    launch, counters = _words_at(first_launch), _words_at(first_counter)
    first, item = 0, _add(counters + _TAKEN, 1)
    while True:
        if not launch[0]:
            _wait_for(launch + 1, _END)
            if launch[1] == _END:
                return
            launch = _words_at(launch[1])
            continue
        while item < first + launch[1]:
            _call(launch, item - first)
            _add(counters + _DONE, 1)
            item = _add(counters + _TAKEN, 1)
        first += launch[1]
        _wait_for(counters + _DONE, first)
        launch = launch + _WORDS


@inline
def _wait_for(word: Pointer, least: int) -> None:
    spins = 0
    while _observe(word) < least:
        spins += 1
        if spins < _SPINS_BEFORE_YIELD:
            _pause()
        else:
            _yield_core()


@intrinsic
def _call(_: Any, launch: Any, item: Any) -> Typed:
    """Call a launch's function.

    On x86-64 and AArch64, integers and floats are passed apart and spare arguments are ignored,
    so one shape of call fits every kernel.
    """

    def emit(_context: Any, b: ir.IRBuilder, _signature: Any, args: Any) -> None:
        words = [b.gep(args[0], [I64(index)]) for index in range(_WORDS)]
        floats = b.bitcast(words[2 + _INTEGERS], F32.as_pointer())
        values = [args[1], *(b.load(word) for word in words[2 : 2 + _INTEGERS])]
        values += [b.load(b.gep(floats, [I64(index)])) for index in range(_FLOATS)]
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        b.call(b.inttoptr(b.load(words[0]), signature.as_pointer()), values)

    return types.void(launch, types.int64), emit


@intrinsic
def _words_at(_: Any, address: Any) -> Typed:
    words = types.CPointer(types.int64)
    return words(types.int64), lambda _c, b, _s, args: b.inttoptr(args[0], I64.as_pointer())


@intrinsic
def _add(_: Any, word: Any, amount: Any) -> Typed:
    """Atomically. Returns what was there before."""
    signature = types.int64(word, types.int64)
    return signature, lambda _c, b, _s, args: b.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _observe(_: Any, counter: Any) -> Typed:
    return types.int64(counter), lambda _c, b, _s, args: b.load_atomic(args[0], "acquire", 8)


def _procedure(name: str, *constants: ir.Constant) -> Any:
    def emit(_context: Any, b: ir.IRBuilder, *_rest: Any) -> None:
        signature = ir.FunctionType(ir.VoidType(), [constant.type for constant in constants])
        b.call(cgutils.get_or_insert_function(b.module, signature, name), constants)

    return intrinsic(lambda _: (types.void(), emit))


_ON_X86 = platform.machine() == "x86_64"
_pause = _procedure("llvm.x86.sse2.pause") if _ON_X86 else _procedure("llvm.aarch64.hint", I32(1))
_yield_core = _procedure("sched_yield")
